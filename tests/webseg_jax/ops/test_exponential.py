import jax
import numpy as np
import pytest

from webseg_jax.ops.exponential import exp_clipped
from webseg_jax.ops.platform import override_target_platform


@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_exp_clipped_matches_numpy(platform):
    x = np.float32([*np.random.default_rng(0).uniform(-90, 90, 10_000), 0, -1e4, 1e4, -np.inf, np.inf])
    with override_target_platform(platform):
        actual = jax.jit(exp_clipped)(x)
    np.testing.assert_allclose(actual, np.exp(np.float64(x).clip(-75, 75)), rtol=1e-5)
