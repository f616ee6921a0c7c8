import jax
import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

from tests.support.fake_network import FakeNetwork
from webseg_jax.objectives.segmentation import cross_entropy, sigmoid_objective


@given(st.integers(0, 999))
def test_cross_entropy_matches_sum_over_non_void_pixels(seed):
    rng = np.random.default_rng(seed)
    logits = np.float32(rng.normal(size=(2, 3, 4, 5)))
    mask = rng.choice(np.uint8([0, 1, 4, 255]), (2, 3, 4))
    loss_sums, pixel_counts = jax.jit(cross_entropy)(logits, mask)
    for index in range(2):
        pixels = zip(logits[index].reshape(-1, 5), mask[index].ravel(), strict=True)
        terms = [scipy.special.logsumexp(z) - z[label] for z, label in pixels if label != 255]
        assert loss_sums[index] == pytest.approx(sum(terms), rel=1e-5)
        assert pixel_counts[index] == len(terms)


def test_sigmoid_objective_counts_void_as_background():
    logits = np.random.default_rng(0).normal(size=(1, 1, 3, 4))
    batch = {"mask": np.uint8([[[2, 255, 0]]]), "weight": 1}
    result = jax.jit(lambda z: sigmoid_objective(FakeNetwork(), {"params": {"logits": z}}, batch, None))(
        logits
    )
    signs = 2 * np.eye(4)[[2, 0, 0]] - 1
    expected = -np.log(scipy.special.expit(signs * logits[0, 0])).sum() / 3
    assert result.losses["pixel"][0][0] == pytest.approx(expected, rel=1e-5)
