import jax
import numpy as np
import pytest
import scipy.ndimage

from tests.support.kernel_targets import use_kernels
from webseg_jax.ops.upsampling import resize_bilinear


@pytest.mark.parametrize(
    ("target", "shape"), [("cpu", (6, 8)), ("tpu", (12, 16)), ("tpu", (9, 5)), ("tpu", (7, 8))]
)
def test_resize_bilinear_matches_scipy(target, shape):
    x = np.float32(np.random.default_rng(0).normal(size=(2, 3, 4, 5)))
    with use_kernels(target):
        actual = jax.jit(resize_bilinear, static_argnums=1)(x, shape)
    expected = scipy.ndimage.zoom(
        x, (1, shape[0] / 3, shape[1] / 4, 1), order=1, grid_mode=True, mode="nearest"
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)
