"""A model's prediction as traceable functions of an image with symbolic height and width."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from data_prep.imaging.transforms import View
from webseg_jax.inference.scores import compute_class_scores
from webseg_jax.inference.upsample import average_views
from webseg_jax.inference.views import ASPECT_STEP, MAX_ASPECT_INDEX
from webseg_jax.ops.platform import use_reference_kernels
from webseg_jax.segmenter import Segmenter

Dimension = Any  # An int, or a symbolic dimension of `jax.export`.

_WEIGHT_LEVELS = 2**11  # OpenCV's INTER_RESIZE_COEF_SCALE.


def predict_mask(model: Segmenter, image: Array) -> Array:
    """`model.predict` without the CRF or tiling: uint8 [H, W, 3] -> uint8 [H, W]."""
    return _decode_views(model, image, _upsample_argmax)


def predict_probabilities(model: Segmenter, image: Array) -> Array:
    """Maps uint8 [H, W, 3] to the float32 [H, W, C] whose argmax is `predict_mask`."""
    return _decode_views(model, image, _upsample_mean)


def use_float32(model: Segmenter) -> Segmenter:
    """Returns the model with float32 as its compute dtype."""
    return dataclasses.replace(model, backbone=dataclasses.replace(model.backbone, dtype="float32"))


def _decode_views(
    model: Segmenter, image: Array, decode: Callable[[list[Array], tuple[Dimension, ...]], Array]
) -> Array:
    """Returns `decode` of the scores [h, w, C] of each of the image's views, and of the image's (H, W).

    The weights are constants of the trace. It uses reference kernels and float32, which every platform
    supports, so it does not depend on the machine that traces it.
    """
    model = use_float32(model)
    max_aspect_index = MAX_ASPECT_INDEX if model.inference.keep_aspect else 0

    def predict_from_views(views: list[View]) -> Array:
        score_maps = []
        for view in views:
            column_step = -1 if view.flip else 1
            inputs = {"image": resize_image(image, view.shape)[None, :, ::column_step]}
            scores = compute_class_scores(model.network, model.variables, inputs, model.activation)
            score_maps.append(scores[0, :, ::column_step])
        return decode(score_maps, image.shape[:2])

    def select_views(aspect_index: int) -> Array:
        """Nests two-way conditionals, because ONNX has no operator for `jax.lax.switch`."""
        predict = functools.partial(predict_from_views, model.build_inference_views(aspect_index))
        if aspect_index == max_aspect_index:
            return predict()
        height, width = map(jnp.array, image.shape[:2])
        is_nearest = width / height < math.exp((aspect_index + 0.5) * ASPECT_STEP)
        return jax.lax.cond(is_nearest, predict, functools.partial(select_views, aspect_index + 1))

    with use_reference_kernels():
        return select_views(-max_aspect_index)


def resize_image(image: Array, shape: tuple[int, int]) -> Array:
    """Reproduces `data_prep.imaging.images.resize_image`, which calls OpenCV, with its rounding."""
    scales = jnp.array(image.shape[:2]) / jnp.array(shape)
    is_area_mean = (scales >= 1).all()

    def compute_axis_weights(axis: int) -> tuple[Array, Array]:
        """Returns two terms [target length, source length]: the weights of the lower and the upper tap."""
        source_length = image.shape[axis]
        scale = scales[axis]
        source_indices = jnp.arange(source_length)
        target_indices = jnp.arange(shape[axis])
        # If neither axis grows, INTER_AREA averages the source pixels that each target pixel covers.
        starts = (target_indices * scale)[:, None]
        overlaps = jnp.minimum(starts + scale, source_indices + 1) - jnp.maximum(starts, source_indices)
        area_weights = jax.nn.relu(overlaps) / scale
        # If one axis grows and the other shrinks, INTER_AREA interpolates between two source pixels.
        lower_indices = target_indices * jnp.array(source_length) // shape[axis]
        fractions = jax.nn.relu(target_indices + 1 - (lower_indices + 1) / scale) % 1
        # If neither axis shrinks, the method is INTER_LINEAR.
        coordinates = jnp.where(
            (scales > 1).any(), lower_indices + fractions, (target_indices + 0.5) * scale - 0.5
        )[:, None]
        lower = jnp.floor(coordinates)
        upper_weights = jnp.round((coordinates - lower) * _WEIGHT_LEVELS) / _WEIGHT_LEVELS
        is_lower, is_upper = (
            (lower + offset).clip(0, jnp.array(source_length) - 1) == source_indices for offset in (0, 1)
        )
        return (
            jnp.where(is_area_mean, area_weights, is_lower * (1 - upper_weights)),
            jnp.where(is_area_mean, 0, is_upper * upper_weights),
        )

    def truncate(x: Array, resolution: float) -> Array:
        """OpenCV interpolates in fixed point. Exact arithmetic would differ in every eighth value."""
        return jnp.where(is_area_mean, x, jnp.floor(x / resolution) * resolution)

    pixels = image.astype(jnp.float32)
    columns = jnp.einsum("xw,hwc->hxc", jnp.add(*compute_axis_weights(1)), pixels, precision="highest")
    lower_term, upper_term = (
        truncate(jnp.tensordot(weights, truncate(columns, 2**-7), 1, precision="highest"), 2**-2)
        for weights in compute_axis_weights(0)
    )
    return jnp.floor(lower_term + upper_term + 0.5).astype(jnp.uint8)


def _compute_linear_weights(source_length: Dimension, coordinates: Array) -> Array:
    """Returns [len(coordinates), source_length]: the weights of linear interpolation at `coordinates`."""
    coordinates = coordinates.clip(0, jnp.array(source_length) - 1)
    return jax.nn.relu(1 - jnp.abs(coordinates[:, None] - jnp.arange(source_length)))


def _upsample_mean(score_maps: list[Array], shape: tuple[Dimension, ...]) -> Array:
    """Returns [*shape, C]: the mean of `score_maps` [h, w, C], each resized bilinearly."""

    def compute_axis_weights(source_length: int, target_length: Dimension) -> Array:
        centres = (jnp.arange(target_length) + 0.5) * (source_length / jnp.array(target_length))
        return _compute_linear_weights(source_length, centres - 0.5)

    def resize_scores(scores: Array) -> Array:
        row_weights, column_weights = map(compute_axis_weights, scores.shape[:2], shape)
        columns = jnp.einsum("xw,hwc->hxc", column_weights, scores / len(score_maps), precision="highest")
        return jnp.tensordot(row_weights, columns, 1, precision="highest")

    return functools.reduce(jnp.add, map(resize_scores, score_maps))


def _upsample_argmax(score_maps: list[Array], shape: tuple[Dimension, ...]) -> Array:
    """Returns uint8 `shape`: the argmax of the mean of `score_maps` [h, w, C], each resized bilinearly.

    It visits one class at a time, so that memory does not grow with C.
    """
    views = [scores.transpose(2, 0, 1) for scores in score_maps]
    source_shapes = jnp.array([scores.shape[:2] for scores in score_maps])

    def update_argmax(class_index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        best_scores, mask = state
        planes = [view[class_index][None] for view in views]
        (scores,) = average_views(planes, source_shapes, jnp.array(shape), jnp.zeros(2, int), shape)
        return jnp.maximum(best_scores, scores), jnp.where(
            scores > best_scores, class_index.astype(jnp.uint8), mask
        )

    initial_state = jnp.zeros(shape), jnp.zeros(shape, jnp.uint8)
    return jax.lax.fori_loop(0, len(views[0]), update_argmax, initial_state)[1]
