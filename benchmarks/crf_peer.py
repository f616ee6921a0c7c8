"""pydensecrf (the `pydensecrf2` package): the baseline of the benchmarks and an oracle of the tests."""

import numpy as np
from pydensecrf import densecrf

from webseg_jax.settings import CrfSettings


def run_pydensecrf(image: np.ndarray, energy: np.ndarray, settings: CrfSettings) -> np.ndarray:
    """Maps a uint8 `image` [H, W, 3] and unary energies [H, W, C] to probabilities [C, H, W]."""
    height, width, class_count = energy.shape
    crf = densecrf.DenseCRF2D(width, height, class_count)
    crf.setUnaryEnergy(np.ascontiguousarray(energy.reshape(-1, class_count).T, np.float32))
    crf.addPairwiseGaussian(settings.smooth_sigma, settings.smooth_weight)
    crf.addPairwiseBilateral(
        settings.sigma_xy, settings.sigma_rgb, np.array(image, order="C"), settings.weight
    )
    return np.array(crf.inference(settings.iterations)).reshape(class_count, height, width)


def predict_pydensecrf_mask(image: np.ndarray, probs: np.ndarray, settings: CrfSettings) -> np.ndarray:
    """Returns uint8 [H, W]: the most probable class after refining `probs` [H, W, C]."""
    return run_pydensecrf(image, -np.log(np.maximum(probs, 1e-5)), settings).argmax(0).astype(np.uint8)
