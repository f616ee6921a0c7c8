"""A window's class scores in device memory, in one layout for all image shapes and views."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from webseg_jax.engine.batching import fetch_outputs, pad_rows
from webseg_jax.engine.device_function import get_device_function
from webseg_jax.engine.devices import Device, PyTree

ScoreBatch = tuple[
    list[int], list[Array]
]  # Image indices, and their padded scores [B, h, w, C] for each view.


@dataclasses.dataclass(frozen=True)
class ScoreTable:
    """Scores are unflipped, in landscape orientation, and padded to a square."""

    scores: list[Array]  # [N, C, s, s] for each view.
    row_indices: np.ndarray  # int32 [images]: each image's index into N.
    source_shapes: np.ndarray  # int32 [images, views, 2]: the shapes without padding.
    peaks: np.ndarray  # [images, C]: each class's highest score in any view.
    relative_peaks: np.ndarray  # [images, C]: its highest ratio to the best score at the same position.


def arrange_scores(
    views: Sequence[Array], rows: dict[str, Array], *, flips: tuple[bool, ...], sizes: tuple[int, ...]
) -> tuple[list[Array], dict[str, Array]]:
    """Converts one batch's views [B, h, w, C] to the table's layout, and computes its statistics.

    `rows` holds `is_portrait` [B] and `allowed_classes` [B, C]. Other classes get the score 0, which is
    Eq. 2 of Shen 2018.
    """
    # The offset lets an allowed class win where all allowed scores underflow.
    views = [(view + 1e-12) * rows["allowed_classes"][:, None, None] for view in views]
    relative_views = [view / view.max(-1, keepdims=True) for view in views]
    statistics = {
        "peaks": jnp.stack([view.max((1, 2)) for view in views]).max(0),
        "relative_peaks": jnp.stack([view.max((1, 2)) for view in relative_views]).max(0),
    }
    arranged_views = []
    for view, flip, size in zip(views, flips, sizes, strict=True):
        planes = jnp.moveaxis(view[:, :, ::-1] if flip else view, -1, 1)
        planes = jnp.pad(planes, [(0, 0), (0, 0), (0, size - planes.shape[2]), (0, size - planes.shape[3])])
        arranged_views.append(
            jnp.where(rows["is_portrait"][:, None, None, None], planes.swapaxes(2, 3), planes)
        )
    return arranged_views, statistics


def concatenate_batches(batches: Sequence[PyTree]) -> PyTree:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *batches)


def build_score_table(
    device: Device,
    batches: Sequence[ScoreBatch],
    flips: tuple[bool, ...],
    is_portrait: np.ndarray,
    allowed_classes: np.ndarray,
    min_batch_count: int,
) -> ScoreTable:
    """Joins a window's batches. `is_portrait` [images] and `allowed_classes` [images, C] are in image order.

    The table is padded to a multiple of `min_batch_count` batches, so that it has few distinct shapes.
    """
    batch_size = len(batches[0][1][0])
    sizes = tuple(max(max(views[i].shape[1:3]) for _, views in batches) for i in range(len(flips)))
    arrange = get_device_function(arrange_scores, flips=flips, sizes=sizes)
    row_indices = np.zeros(len(is_portrait), np.int32)
    source_shapes = np.zeros((len(is_portrait), len(flips), 2), np.int32)
    arranged_batches = []
    statistics_batches = []
    for batch_index, (image_indices, views) in enumerate(batches):
        padded_indices = pad_rows(image_indices, batch_size)
        rows = {
            "is_portrait": is_portrait[padded_indices],
            "allowed_classes": allowed_classes[padded_indices],
        }
        arranged_views, batch_statistics = arrange(device, views, rows)
        arranged_batches.append(arranged_views)
        statistics_batches.append((image_indices, batch_statistics))
        row_indices[image_indices] = batch_index * batch_size + np.arange(len(image_indices))
        source_shapes[image_indices] = [view.shape[1:3] for view in views]
    source_shapes[is_portrait] = source_shapes[is_portrait, :, ::-1]

    arranged_batches = pad_rows(arranged_batches, len(batches) + -len(batches) % min_batch_count)
    scores = arranged_batches[0]
    if len(arranged_batches) > 1:
        scores = get_device_function(concatenate_batches)(device, arranged_batches)
    image_statistics = fetch_outputs(statistics_batches)
    statistics = {name: np.array([row[name] for row in image_statistics]) for name in image_statistics[0]}
    return ScoreTable(scores, row_indices, source_shapes, **statistics)
