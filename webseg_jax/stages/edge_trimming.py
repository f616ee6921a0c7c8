"""Trims class maps to the colour edges of the image.

A patch next to an object also encodes that object, so a map from patch features is about one patch too wide.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from data_prep.datasets.dataset import Record
from data_prep.imaging import images
from webseg_jax.ops import crf
from webseg_jax.settings import CrfSettings
from webseg_jax.stages.map_thresholding import Thresholds

PIXELS_PER_CELL = 5  # The side of one cell of a map, in the guide image.

# The range is about one cell. A longer one, or a smoothness kernel, would erase small objects.
_CRF_SETTINGS = CrfSettings(smooth_weight=0, smooth_sigma=0.1, sigma_xy=6, sigma_rgb=5, iterations=5)
_PROBABILITY_RANGE = (0.15, 0.85)
# A cell is background if the CRF keeps less of it than the first fraction, and void up to the second.
_COVERAGE_THRESHOLDS = (0.15, 0.6)


def read_guide_image(record: Record, map_shape: tuple[int, ...]) -> np.ndarray:
    shape = map_shape[0] * PIXELS_PER_CELL, map_shape[1] * PIXELS_PER_CELL
    return images.resize_image(images.read_image(record.image, at_least=shape), shape)


def compute_coverage(foreground: Array, guides: Array) -> Array:
    """Returns [B, h, w]: the fraction of each cell that a CRF on `guides` assigns to `foreground`."""
    batch_size, height, width = foreground.shape
    probabilities = jax.image.resize(foreground.clip(*_PROBABILITY_RANGE), guides.shape[:3], "bilinear")
    shapes = jnp.tile(jnp.array(guides.shape[1:3]), (batch_size, 1))
    log_odds = crf.run_mean_field(
        guides, jax.scipy.special.logit(probabilities)[:, None], shapes, _CRF_SETTINGS
    )
    cells = log_odds.reshape(batch_size, height, PIXELS_PER_CELL, width, PIXELS_PER_CELL)
    return jax.nn.sigmoid(cells).mean((2, 4))


def trim_maps(maps: Array, guides: Array, thresholds: Thresholds) -> Array:
    """Scales down the cells of `maps` [B, h, w, C] with little coverage, to below the `thresholds`."""
    foreground = maps[..., 1:].max(-1)
    slope = (thresholds[1] - thresholds[0]) / (_COVERAGE_THRESHOLDS[1] - _COVERAGE_THRESHOLDS[0])
    coverage = compute_coverage(foreground, guides)
    limits = thresholds[0] + slope * (coverage - _COVERAGE_THRESHOLDS[0])
    limits = jnp.where(coverage > _COVERAGE_THRESHOLDS[1], 1, limits)
    return maps * jnp.clip(limits / jnp.maximum(foreground, 1e-9), 0, 1)[..., None]
