import jax
import numpy as np

from webseg_jax.models import efficientnet


def test_compute_spectrum_matches_numpy_fft():
    images = np.random.default_rng(0).normal(size=(1, 8, 12, 3)).astype(np.float32)
    amplitude = np.abs(np.fft.fftshift(np.fft.fft2(images, axes=(1, 2)), (1, 2))) / 96**0.5
    expected = (np.log(amplitude + 0.004) + 2).reshape(1, 2, 4, 3, 4, 3).mean((2, 4))
    actual = jax.jit(efficientnet.compute_spectrum, static_argnums=1)(images, "amplitude")
    np.testing.assert_allclose(actual, expected, atol=1e-3)
