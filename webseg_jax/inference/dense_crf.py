"""`webseg_jax.dense_crf`: the dense CRF on one image and its class probabilities."""

import functools
import math
from collections.abc import Callable
from typing import Any

import cv2
import jax
import jax.numpy as jnp
import numpy as np

from data_prep.errors import UserError
from data_prep.imaging import images
from webseg_jax.engine.devices import initialize_runtime
from webseg_jax.inference.crf import round_class_count, select_bucket_shape
from webseg_jax.ops import crf
from webseg_jax.ops.fusion import materialize
from webseg_jax.ops.platform import get_compiler_options
from webseg_jax.settings import CrfSettings

_MIN_PROBABILITY = 1e-5
# Limit on pixel_count * (class_count + 4), which keeps the lattice's memory near 1 GB.
_MAX_ELEMENT_COUNT = 12_000_000
# A downscaled image's result is upsampled in blocks of rows, so that only the output has the full size.
_BLOCK_ROW_COUNT = 32
_MEAN_SAMPLE_ROW_COUNT = 16


def select_candidate_classes(peaks: np.ndarray, mean_probability: float) -> np.ndarray:
    """Returns the class indices to refine, best first, from each class's highest probability `peaks` [C].

    A class whose probability nowhere reaches 0.05, nor the mean over classes, cannot win a pixel.
    """
    candidate_count = np.count_nonzero(peaks >= mean_probability * min(0.05 * len(peaks), 0.99))
    return np.argsort(-peaks, kind="stable")[: round_class_count(int(candidate_count))]


def dense_crf(image: np.ndarray, probs: np.ndarray, **settings: Any) -> np.ndarray:
    """Refines class probabilities [H, W, C] with a uint8 image [H, W, 3]. Returns float32 [H, W, C].

    Settings: smooth_weight=3, smooth_sigma=2, weight=4, sigma_xy=55, sigma_rgb=3, iterations=10.
    Above about 1.3 megapixels, the pairwise term is computed at a lower resolution and upsampled.
    """
    image = images.check_image(image)
    probs = np.asarray(probs)
    crf_settings = CrfSettings(**settings)
    shape = image.shape[0], image.shape[1]
    if probs.ndim != 3 or probs.shape[:2] != shape or not probs.size:
        raise UserError(f"probs has shape {list(probs.shape)}, but image has {list(shape)}; pass [H, W, C]")
    peaks = probs.max(0).max(0)
    if not (probs.min() >= 0 and np.isfinite(peaks).all()):
        raise UserError("probs has negative or non-finite values; pass probabilities, such as a softmax's")
    if len(peaks) == 1:
        return np.ones(probs.shape, np.float32)

    sampled_rows = probs[:: math.ceil(shape[0] / _MEAN_SAMPLE_ROW_COUNT)]
    classes = select_candidate_classes(peaks, sampled_rows.mean(dtype=np.float64))
    factor = math.ceil(math.sqrt(shape[0] * shape[1] * (len(classes) + 4) / _MAX_ELEMENT_COUNT))
    if factor > 1:
        return _refine_downscaled(image, probs, classes, factor, crf_settings)
    if len(classes) == len(peaks):
        return _refine_padded(image, probs, crf_settings).copy()
    refined = np.zeros(probs.shape, np.float32)
    refined[..., classes] = _refine_padded(image, probs.take(classes, -1), crf_settings)
    return refined


def _refine_padded(image: np.ndarray, probs: np.ndarray, settings: CrfSettings) -> np.ndarray:
    """Returns a read-only view [H, W, C], computed in a landscape bucket so that few shapes are compiled."""
    height, width = image.shape[:2]
    if height > width:
        return _refine_padded(image.swapaxes(0, 1), probs.swapaxes(0, 1), settings).swapaxes(0, 1)
    bucket_shape = select_bucket_shape(height, width)

    def pad_to_bucket(array: np.ndarray, dtype: type) -> np.ndarray:
        padded: np.ndarray = np.zeros((*bucket_shape, array.shape[2]), dtype)
        padded[:height, :width] = array
        return padded

    shape = np.array([height, width], np.int32)
    refined = _get_compiled_solver()(
        pad_to_bucket(image, np.uint8), pad_to_bucket(probs, np.float32), shape, settings
    )
    return np.asarray(refined)[:height, :width]


@functools.cache
def _get_compiled_solver() -> Callable[..., jax.Array]:
    initialize_runtime()
    return jax.jit(_solve_crf, static_argnames="settings", compiler_options=get_compiler_options())


def _solve_crf(image: jax.Array, probs: jax.Array, shape: jax.Array, settings: CrfSettings) -> jax.Array:
    """Maps padded probabilities [H, W, C] to the CRF's marginals, with class 0 as the reference class."""
    logits = materialize(lambda: jnp.log(jnp.maximum(probs, _MIN_PROBABILITY)))
    unary = jnp.moveaxis(logits[..., 1:] - logits[..., :1], -1, 0)
    log_odds = crf.run_mean_field(image[None], unary[None], shape[None], settings)[0]
    # On a CPU, `jax.nn.softmax` over so short an axis takes several times as long as these passes.
    scores = jnp.moveaxis(log_odds, 0, -1)
    maxima = materialize(lambda: functools.reduce(jnp.maximum, jnp.unstack(scores, axis=-1), jnp.zeros(())))
    weights = jnp.exp(jnp.pad(scores, [(0, 0), (0, 0), (1, 0)]) - maxima[..., None])
    totals = materialize(lambda: functools.reduce(jnp.add, jnp.unstack(weights, axis=-1)))
    return weights / totals[..., None]


def _refine_downscaled(
    image: np.ndarray, probs: np.ndarray, classes: np.ndarray, factor: int, settings: CrfSettings
) -> np.ndarray:
    """Computes the pairwise term at 1 / `factor` of the size, and adds it to the full-size unary term."""
    shape = image.shape[0], image.shape[1]
    reduced_shape = math.ceil(shape[0] / factor), math.ceil(shape[1] / factor)
    reduced_probs = np.dstack(
        [images.resize_image(probs[..., c].astype(np.float32), reduced_shape) for c in classes]
    )
    marginals = _refine_padded(
        images.resize_image(image, reduced_shape), reduced_probs, settings.scale_spatial_sigmas(factor)
    )
    # This is the pairwise term up to a constant per pixel, which the softmax cancels.
    pairwise = np.log(np.maximum(marginals, np.finfo(np.float32).tiny)) - _compute_unary(reduced_probs)
    pairwise_planes = np.ascontiguousarray(np.moveaxis(pairwise, -1, 0))
    refined = np.zeros(probs.shape, np.float32)
    for top in range(0, shape[0], _BLOCK_ROW_COUNT):
        rows = slice(top, top + _BLOCK_ROW_COUNT)
        logits = np.stack([_upsample_rows(plane, shape, top) for plane in pairwise_planes])
        logits += np.moveaxis(_compute_unary(probs[rows][..., classes]), -1, 0)
        weights = np.exp(logits - logits.max(0))
        refined[rows][..., classes] = np.moveaxis(weights / weights.sum(0), 0, -1)
    return refined


def _compute_unary(probs: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probs, _MIN_PROBABILITY, dtype=np.float32))


def _upsample_rows(plane: np.ndarray, shape: tuple[int, int], top: int) -> np.ndarray:
    """Returns the block of rows from `top` of `plane` resized bilinearly to `shape`."""
    y_step, x_step = np.divide(plane.shape, shape)
    block_shape = min(_BLOCK_ROW_COUNT, shape[0] - top), shape[1]
    return images.resample_region(
        plane,
        (y_step * top, 0),
        (y_step, x_step),
        block_shape,
        cv2.INTER_LINEAR,
        borderMode=cv2.BORDER_REPLICATE,
    )
