"""Tile geometry and score blending, for large images with small objects.

The network scores tiles that overlap by half. Their scores are blended into disjoint blocks, and each block
is decoded into its part of the mask.
"""

import itertools
import math
from collections.abc import Sequence

import cv2
import numpy as np

from data_prep.imaging.images import limit_longer_side

ProbabilityMaps = list[np.ndarray]  # Class probabilities [h, w, C], one array for each view of an image.

_MAX_RESIZED_CHANNELS = 64  # OpenCV limits the number of channels of an array.


class AxisTiling:
    """Divides one axis into overlapping `tiles` of `tile_size`, and disjoint `blocks` of at most that."""

    def __init__(self, length: int, tile_size: int) -> None:
        self._tile_size = min(tile_size, length)
        last_start = length - self._tile_size
        tile_count = 1 + math.ceil(2 * last_start / tile_size)
        self._starts = np.linspace(0, last_start, tile_count).round().astype(int)
        self.tiles = [slice(start, start + tile_size) for start in self._starts]
        boundaries = np.linspace(0, length, 1 + math.ceil(length / tile_size)).round().astype(int)
        self.blocks = list(itertools.starmap(slice, itertools.pairwise(boundaries)))

    def blend_along_axis(self, values: np.ndarray, cell_count: int) -> np.ndarray:
        """[..., tiles x cell_count, N] -> [..., blocks x cell_count, N].

        Each cell is the weighted mean of the tiles that contain its centre. The weight is a Hann window,
        because a tile has less context near its edges.
        """
        blended_blocks = []
        cell_indices = np.arange(cell_count)
        for block in self.blocks:
            first, last = np.searchsorted(self._starts, (block.start - self._tile_size, block.stop))
            centres = block.start + (cell_indices + 0.5) * (block.stop - block.start) / cell_count
            relative_positions = (centres[:, None, None] - self._starts[first:last, None]) / self._tile_size
            coordinates = (relative_positions * cell_count - 0.5).clip(0, cell_count - 1)
            linear_weights = (1 - np.abs(coordinates - cell_indices)).clip(0)
            window_weights = np.sin(np.pi * relative_positions.clip(0, 1)) ** 2
            weights = (window_weights * linear_weights).reshape(cell_count, -1)
            weights /= weights.sum(1, keepdims=True)
            tile_values = values[..., first * cell_count : last * cell_count, :]
            blended_blocks.append(weights.astype(np.float32) @ tile_values)
        return np.concatenate(blended_blocks, -2)


def compute_tiling(shape: tuple[int, int], tile_size: int) -> tuple[AxisTiling, AxisTiling]:
    """Returns the tilings of y and x. Tiles have the image's aspect ratio up to 4:3, like training images."""
    height, width = (max(length, tile_size * 3 // 4) for length in limit_longer_side(shape, tile_size))
    return AxisTiling(shape[0], height), AxisTiling(shape[1], width)


def blend_tile_scores(maps: Sequence[np.ndarray], y_axis: AxisTiling, x_axis: AxisTiling) -> np.ndarray:
    """Converts the tiles' scores [h, w, C] to the blocks' scores [blocks, h, w, C], both in row-major order.

    The mean is the root mean square, which favours a confident tile over one with only part of an object.
    """
    height, width, class_count = maps[0].shape
    grid = np.square(maps).reshape(len(y_axis.tiles), -1, height, width, class_count).swapaxes(1, 2)
    rows = y_axis.blend_along_axis(grid.reshape(len(y_axis.tiles) * height, -1), height)
    blended = x_axis.blend_along_axis(rows.reshape(len(rows), -1, class_count), width)
    blocks = blended.reshape(len(y_axis.blocks), height, -1, width, class_count).swapaxes(1, 2)
    return np.sqrt(blocks.reshape(-1, height, width, class_count))


def upsample_maps(maps: ProbabilityMaps, shape: tuple[int, int]) -> np.ndarray:
    """Returns float32 [*shape, C]: the mean of the views `maps`, each resized bilinearly."""
    class_count = maps[0].shape[-1]
    mean = np.zeros((*shape, class_count), np.float32)
    for view, start in itertools.product(maps, range(0, class_count, _MAX_RESIZED_CHANNELS)):
        channels = slice(start, start + _MAX_RESIZED_CHANNELS)
        weighted_view = view[..., channels].astype(np.float32) / len(maps)
        mean[..., channels] += np.atleast_3d(cv2.resize(weighted_view, shape[::-1]))
    return mean
