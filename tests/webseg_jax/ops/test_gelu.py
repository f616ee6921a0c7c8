import jax
import numpy as np
import pytest
import scipy.stats

from webseg_jax.ops.gelu import gelu
from webseg_jax.ops.platform import override_target_platform


@pytest.mark.parametrize(
    ("platform", "dtype", "tolerance"),
    [("cpu", "float32", 1e-5), ("cuda", "float32", 1e-5), ("cuda", "float16", 2e-3)],
)
def test_gelu_matches_normal_distribution_function(platform, dtype, tolerance):
    x = np.append(np.linspace(-8, 8, 257), [-1000, 1000])
    with override_target_platform(platform):
        actual = jax.jit(gelu)(x.astype(dtype))
    np.testing.assert_allclose(actual, x * scipy.stats.norm.cdf(x), atol=tolerance, rtol=tolerance)
