"""Images with coarse, noisy logits, as inputs for the dense CRF."""

import cv2
import numpy as np

from data_prep.datasets import synthetic
from data_prep.imaging import images
from webseg_jax.settings import CrfSettings

SEC_SETTINGS = CrfSettings(smooth_sigma=3, weight=10, sigma_xy=80, sigma_rgb=13)
SEC_LOSS_SETTINGS = SEC_SETTINGS.scale_spatial_sigmas(12)


def make_coarse_logits(mask, class_count, rng):
    """Returns float32 [H, W, class_count]: the one-hot `mask` at 7 x 7 cells, with noise, upsampled again."""
    planes = []
    for class_index in range(class_count):
        cells = images.resize_image(np.float32(mask == class_index), (7, 7)) + rng.normal(0, 0.15, (7, 7))
        planes.append(5 * cv2.resize(cells, mask.shape[::-1]))
    return np.float32(np.dstack(planes))


def make_crf_input(seed, shape, class_count=5):
    """Returns a synthetic image [H, W, 3] and its coarse logits [H, W, class_count]."""
    rng = np.random.default_rng(seed)
    image, mask = synthetic.render_scene(rng, ["fish", "house"], shape)
    return image, make_coarse_logits(mask, class_count, rng)


def compute_total_variation(actual, expected):
    """Returns the total variation distance between two [H, W, C] distributions, averaged over pixels."""
    return np.abs(actual - expected).sum(-1).mean() / 2
