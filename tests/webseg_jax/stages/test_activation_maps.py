import numpy as np
import sklearn.linear_model
from hypothesis import given, settings
from hypothesis import strategies as st

from webseg_jax.stages import activation_maps


@settings(max_examples=15, derandomize=True, deadline=None)
@given(seed=st.integers(0, 1000), region_count=st.integers(2, 3), penalty=st.floats(0.01, 2))
def test_fit_ridge_equals_scikit_learn(seed, region_count, penalty):
    rng = np.random.default_rng(seed)
    tags = rng.random((90, 3)) < 0.4
    vectors = rng.normal(size=(90, region_count, 6))
    vectors[:, 0, :3] += tags
    row_weights = np.c_[np.ones(90), rng.random((90, region_count - 1))]
    targets = np.zeros((90, region_count, 3))
    targets[:, 0] = tags
    rows = vectors.reshape(-1, 6)
    ridge = sklearn.linear_model.Ridge(penalty * row_weights.sum())
    ridge.fit(rows, targets.reshape(-1, 3), row_weights.ravel())
    centred = vectors[:, 0] - np.average(rows, 0, row_weights.ravel())
    expected = [w / (centred[is_tagged] @ w).mean() for w, is_tagged in zip(ridge.coef_, tags.T, strict=True)]

    statistics = activation_maps.compute_ridge_statistics(vectors, row_weights, tags)
    actual = activation_maps.fit_ridge(statistics, tags.sum(0), penalty)
    np.testing.assert_allclose(actual.T, expected, rtol=1e-6, atol=1e-9)


def test_rescale_maps_does_not_stretch_range_below_minimum():
    maps = np.float32([[[[1, 0.0], [3, 0.1]]]])
    np.testing.assert_allclose(activation_maps.rescale_maps(maps, 0.4)[0, 0], [[0, 0], [1, 0.25]])
