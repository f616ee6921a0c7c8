import numpy as np
import scipy.spatial
import scipy.special

from webseg_jax.ops.affinity import propagate_by_affinity


def test_propagate_by_affinity_equals_matrix_power():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(12, 8)).astype(np.float32)
    values = rng.normal(size=(12, 3)).astype(np.float32)
    affinity = scipy.special.softmax(
        (1 - scipy.spatial.distance.cdist(features, features, "cosine")) / 0.2, 1
    )
    actual = propagate_by_affinity(
        features.reshape(1, 3, 4, 8), values.reshape(1, 3, 4, 3), 0.2, step_count=2
    )
    np.testing.assert_allclose(actual.reshape(12, 3), affinity @ affinity @ values, atol=1e-5)
