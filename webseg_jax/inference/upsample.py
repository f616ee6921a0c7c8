"""Bilinear upsampling of class scores and their argmax, on the device.

Array shapes are static and padded. Each image's true shapes are data, so one program serves every size.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array


def resize_planes(
    planes: Array, source_shape: Array, target_shape: Array, offset: Array, tile_shape: tuple[int, int]
) -> Array:
    """Returns one tile [K, *tile_shape] of `planes` [K, h, w], resized bilinearly as by OpenCV.

    The top-left `source_shape` of `planes` is resized to `target_shape`, and the tile starts at `offset`.
    All three are int [2]. Positions outside `target_shape` repeat its edge.
    """
    for axis in (1, 0):  # Columns first, while the array is small; rows are then contiguous copies.
        source_length = source_shape[axis]
        centres = offset[axis] + jnp.arange(tile_shape[axis]) + 0.5
        coordinates = jnp.clip(centres * (source_length / target_shape[axis]) - 0.5, 0, source_length - 1)
        lower_indices = coordinates.astype(jnp.int32)
        upper_indices = jnp.minimum(lower_indices + 1, source_length - 1)
        upper_weights = jnp.expand_dims(coordinates - lower_indices, range(1, 2 - axis))
        lower = jnp.take(planes, lower_indices, axis + 1, mode="clip")
        upper = jnp.take(planes, upper_indices, axis + 1, mode="clip")
        planes = lower + upper_weights * (upper - lower)
    return planes


def average_views(
    views: Sequence[Array],
    source_shapes: Array,
    target_shape: Array,
    offset: Array,
    tile_shape: tuple[int, int],
) -> Array:
    """Returns the mean of `resize_planes` over views [K, h, w] with the true `source_shapes` [V, 2]."""
    resized_views = [
        resize_planes(view, source_shapes[index], target_shape, offset, tile_shape)
        for index, view in enumerate(views)
    ]
    return sum(resized_views[1:], resized_views[0]) / len(views)


def select_best_label(planes: Array, labels: Array) -> Array:
    """Returns uint8 [H, W]: the entry of `labels` [K] whose plane [K, H, W] is highest (first in a tie)."""
    # One elementwise pass. The variadic reduction of `argmax` is several times slower on a CPU.
    best_scores = planes[0]
    mask = jnp.full(best_scores.shape, labels[0], jnp.uint8)
    for plane, label in zip(planes[1:], labels[1:].astype(jnp.uint8), strict=True):
        mask = jnp.where(plane > best_scores, label, mask)
        best_scores = jnp.maximum(best_scores, plane)
    return mask


def gather_planes(scores: Array, row_index: Array, channel_indices: Array) -> Array:
    """[N, C, h, w] -> [K, h, w]: the channels `channel_indices` [K] of one row."""
    return scores.at[row_index, channel_indices].get(mode="clip")


def compute_mask_tiles(
    scores: Sequence[Array], tiles: dict[str, Array], *, tile_shape: tuple[int, int]
) -> Array:
    """Returns uint8 [B, *tile_shape]: a batch of mask tiles, from each view's `scores` [N, C, h, w].

    `tiles` holds, for each of the B tiles: `row_index` into N; `channel_indices` [K] into C, and their class
    `labels` [K]; and `source_shapes` [V, 2], `target_shape` and `offset`, as `average_views` takes them.
    """

    def compute_tile(tile: dict[str, Array]) -> Array:
        views = [gather_planes(view, tile["row_index"], tile["channel_indices"]) for view in scores]
        planes = average_views(views, tile["source_shapes"], tile["target_shape"], tile["offset"], tile_shape)
        return select_best_label(planes, tile["labels"])

    return jax.vmap(compute_tile)(tiles)


def compute_confidence_tiles(
    scores: Sequence[Array], tiles: dict[str, Array], masks: Array, threshold: Array
) -> tuple[Array, Array]:
    """Applies a confidence threshold to the mask tiles `masks`, uint8 [B, H, W].

    A pixel's confidence is the upsampled score of its class. Below `threshold`, the pixel becomes background.
    `scores` and `tiles` are as for `compute_mask_tiles`, but each tile's first label must be background.

    Returns the new tiles, and float32 [B, K]: the sum of the confidence over the pixels of each label.
    """

    def compute_tile(tile: dict[str, Array], mask: Array) -> tuple[Array, Array]:
        views = [gather_planes(view, tile["row_index"], tile["channel_indices"]) for view in scores]
        tile_shape = mask.shape[0], mask.shape[1]
        planes = average_views(views, tile["source_shapes"], tile["target_shape"], tile["offset"], tile_shape)
        confidence = planes[0]
        for plane, label in zip(planes[1:], tile["labels"][1:], strict=True):
            confidence = jnp.where(mask == label, plane, confidence)
        is_rejected = confidence < threshold
        mask = jnp.where(is_rejected, 0, mask)
        height, width = tile["target_shape"] - tile["offset"]
        is_inside = (jnp.arange(tile_shape[0]) < height)[:, None] & (jnp.arange(tile_shape[1]) < width)
        confidence = jnp.where(is_rejected, planes[0], confidence) * is_inside
        return mask, jnp.where(mask == tile["labels"][:, None, None], confidence, 0).sum((1, 2))

    return jax.vmap(compute_tile)(tiles, masks)
