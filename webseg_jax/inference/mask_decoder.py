"""From a window's score table to masks: class selection, the CRF, upsampling and the argmax."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import jax
import numpy as np
from jax import Array

from data_prep.execution.parallel import split_chunks
from data_prep.imaging.images import limit_longer_side, resize_image
from webseg_jax.engine import batching
from webseg_jax.engine.batching import pad_rows, stack_examples
from webseg_jax.engine.device_function import DeviceFunction, Program, get_device_function
from webseg_jax.engine.devices import Device
from webseg_jax.inference import crf, upsample
from webseg_jax.inference.score_table import ScoreTable
from webseg_jax.settings import CrfSettings

Shape = tuple[int, int]

MAX_BATCH_SIZE = 16
_BYTES_PER_SCORE = 64  # The CRF's peak memory for one class at one pixel; the lattice counts as 4 classes.
# A class is upsampled and refined only if it somewhere reaches this fraction of the best score.
_MIN_RELATIVE_SCORE = 0.2


@dataclasses.dataclass(frozen=True)
class MaskRequest:
    """One mask to decode. A portrait image is processed transposed, which halves the number of buckets."""

    shape: Shape
    guide: np.ndarray | None  # For the CRF: the image at `guide_shape`, uint8 [H, W, 3].

    @property
    def is_portrait(self) -> bool:
        return self.shape[0] > self.shape[1]

    @property
    def landscape_shape(self) -> Shape:
        return min(self.shape), max(self.shape)

    @property
    def guide_shape(self) -> Shape:
        return limit_longer_side(self.landscape_shape, crf.MAX_GUIDE_SIZE)

    @property
    def bucket_shape(self) -> Shape:
        return crf.select_bucket_shape(*self.guide_shape)


class DecodedMask(NamedTuple):
    mask: np.ndarray  # uint8 [H, W]
    # float64 [C]: each class's probability before the CRF, summed over its pixels. 0 without a threshold.
    confidence_sums: np.ndarray


def prepare_guide(pixels: np.ndarray, mask_shape: Shape) -> np.ndarray:
    """Returns `MaskRequest.guide` for an image."""
    guide = resize_image(pixels, limit_longer_side(mask_shape, crf.MAX_GUIDE_SIZE))
    return cv2.transpose(guide) if mask_shape[0] > mask_shape[1] else guide


def select_batch_size(class_count: int, requested_size: int = 0, memory_bytes: int = 0) -> int:
    bytes_per_image = _BYTES_PER_SCORE * (min(class_count, crf.MAX_CLASS_COUNT) + 4) * crf.MAX_GUIDE_SIZE**2
    return min(batching.select_batch_size(bytes_per_image, requested_size, memory_bytes), MAX_BATCH_SIZE)


@dataclasses.dataclass(frozen=True)
class MaskDecoder:
    crf_settings: CrfSettings | None
    batch_size: int

    def decode(
        self, device: Device, table: ScoreTable, requests: Sequence[MaskRequest], threshold: float | None
    ) -> list[DecodedMask]:
        """Returns a mask for each image of `table`. `MaskOptions` documents `threshold`.

        Images are sorted by bucket and class count, and each batch takes the largest of both among its
        images. So only a window's last batch has padding rows.
        """
        classes = [self._select_classes(table, index) for index in range(len(requests))]
        areas = [math.prod(request.bucket_shape) for request in requests]
        order = sorted(range(len(requests)), key=lambda index: (areas[index], len(classes[index])))
        results = [
            DecodedMask(np.empty(request.shape, np.uint8), np.zeros(table.peaks.shape[1]))
            for request in requests
        ]
        launched_batches = []
        for indices in split_chunks(order, self.batch_size):
            batch_requests = [requests[index] for index in indices]
            bucket_shape = crf.select_bucket_shape(
                *np.max([r.guide_shape for r in batch_requests], 0).tolist()
            )
            class_count = max(len(classes[index]) for index in indices)
            rows = [_describe_row(table, index, classes[index], class_count) for index in indices]
            scores = table.scores
            has_boundaries = ((table.relative_peaks[indices] >= _MIN_RELATIVE_SCORE).sum(1) > 1).any()
            # In a larger batch, skipping the CRF would need a second set of compiled programs.
            if self.crf_settings and (has_boundaries or self.batch_size > 1):
                scores, rows = self._refine(device, scores, rows, batch_requests, bucket_shape)
            tiles = [
                (
                    index,
                    row
                    | {
                        "target_shape": np.array(request.landscape_shape, np.int32),
                        "offset": np.array(offset, np.int32),
                    },
                )
                for index, row, request in zip(indices, rows, batch_requests, strict=True)
                for offset in itertools.product(*map(range, (0, 0), request.landscape_shape, bucket_shape))
            ]
            compute_tiles = get_device_function(upsample.compute_mask_tiles, tile_shape=bucket_shape)
            for batch_tiles in split_chunks(tiles, self.batch_size):
                batch = stack_examples(pad_rows([tile for _, tile in batch_tiles], self.batch_size))
                outputs = compute_tiles(device, scores, batch), None
                if threshold is not None:
                    image_indices = pad_rows([index for index, _ in batch_tiles], self.batch_size)
                    batch = _describe_confidence_tiles(table, image_indices, batch)
                    outputs = get_device_function(upsample.compute_confidence_tiles)(
                        device, table.scores, batch, outputs[0], np.float32(threshold)
                    )
                launched_batches.append((batch_tiles, batch["labels"], outputs))

        for batch_tiles, labels, outputs in launched_batches:
            tile_masks, confidence_sums = jax.device_get(outputs)
            for row_index, (index, tile) in enumerate(batch_tiles):
                top, left = tile["offset"]
                _paste_tile(
                    results[index].mask, tile_masks[row_index], top, left, requests[index].is_portrait
                )
                if confidence_sums is not None:
                    # NumPy adds once for a repeated index, so the copies that pad `labels` do not count.
                    results[index].confidence_sums[labels[row_index]] += confidence_sums[row_index]
        return results

    def _select_classes(self, table: ScoreTable, index: int) -> np.ndarray:
        relative_peaks = table.relative_peaks[index]
        class_count = crf.round_class_count(int(np.count_nonzero(relative_peaks >= _MIN_RELATIVE_SCORE)))
        candidates = np.argsort(-relative_peaks, kind="stable")[:class_count]
        return candidates[: crf.MAX_CLASS_COUNT] if self.crf_settings else np.sort(candidates)

    def _refine(
        self,
        device: Device,
        scores: list[Array],
        rows: list[dict[str, np.ndarray]],
        requests: Sequence[MaskRequest],
        bucket_shape: Shape,
    ) -> tuple[list[Array], list[dict[str, np.ndarray]]]:
        """Runs the CRF on one batch. Returns its scores as a table of one view, and that table's rows."""
        guide_shapes = np.array(
            pad_rows([request.guide_shape for request in requests], self.batch_size), np.int32
        )
        guides = np.zeros((self.batch_size, *bucket_shape, 3), np.uint8)
        for padded_guide, request, (height, width) in zip(guides, requests, guide_shapes, strict=False):
            assert request.guide is not None
            padded_guide[:height, :width] = request.guide
        batch = stack_examples(pad_rows(rows, self.batch_size)) | {"target_shape": guide_shapes}
        log_odds = get_device_function(crf.compute_log_odds, bucket_shape=bucket_shape)(device, scores, batch)
        refined_scores = self._get_crf_function()(device, guides, log_odds, guide_shapes)
        refined_rows = [
            row
            | {
                "row_index": np.array(index, np.int32),
                "channel_indices": np.arange(len(row["labels"]), dtype=np.int32),
                "source_shapes": guide_shapes[index, None],
            }
            for index, row in enumerate(rows)
        ]
        return [refined_scores], refined_rows

    def _get_crf_function(self) -> DeviceFunction:
        return get_device_function(crf.refine_log_odds, settings=self.crf_settings)

    def compile_crf(self, device: Device, bucket_shape: Shape, class_count: int) -> None:
        """Compiles the CRF for the fewest candidate classes, which is the most frequent case."""
        candidate_count = min(crf.round_class_count(1), class_count)
        self._get_crf_function().compile(device, *self._get_crf_shapes(bucket_shape, candidate_count))

    def _get_crf_shapes(self, bucket_shape: Shape, class_count: int) -> tuple[jax.ShapeDtypeStruct, ...]:
        return (
            jax.ShapeDtypeStruct((self.batch_size, *bucket_shape, 3), np.uint8),
            jax.ShapeDtypeStruct((self.batch_size, class_count - 1, *bucket_shape), np.float32),
            jax.ShapeDtypeStruct((self.batch_size, 2), np.int32),
        )

    def list_programs(
        self, scores: list[jax.ShapeDtypeStruct], bucket_shape: Shape, class_count: int
    ) -> list[Program]:
        """Returns the programs that decode a batch with `class_count` candidates from table `scores`."""

        def describe_rows(view_count: int, label_count: int = class_count) -> dict[str, jax.ShapeDtypeStruct]:
            shapes = {"row_index": (), "source_shapes": (view_count, 2), "target_shape": (2,), "offset": (2,)}
            shapes |= dict.fromkeys(("channel_indices", "labels", "is_excluded"), (label_count,))
            return {
                name: jax.ShapeDtypeStruct(
                    (self.batch_size, *shape), bool if name == "is_excluded" else np.int32
                )
                for name, shape in shapes.items()
            }

        suffix = "{}x{}-{}-classes".format(*bucket_shape, class_count)
        confidence_arguments = (
            scores,
            describe_rows(len(scores), class_count + 1),
            jax.ShapeDtypeStruct((self.batch_size, *bucket_shape), np.uint8),
            jax.ShapeDtypeStruct((), np.float32),
        )
        programs = [Program(f"confidence-{suffix}", upsample.compute_confidence_tiles, confidence_arguments)]
        if self.crf_settings:
            compute_log_odds = functools.partial(crf.compute_log_odds, bucket_shape=bucket_shape)
            refine = functools.partial(crf.refine_log_odds, settings=self.crf_settings)
            programs += [
                Program(f"crf-unary-{suffix}", compute_log_odds, (scores, describe_rows(len(scores)))),
                Program(f"crf-{suffix}", refine, self._get_crf_shapes(bucket_shape, class_count)),
            ]
            scores = [jax.ShapeDtypeStruct((self.batch_size, class_count, *bucket_shape), np.float32)]
        compute_tiles = functools.partial(upsample.compute_mask_tiles, tile_shape=bucket_shape)
        return [*programs, Program(f"argmax-{suffix}", compute_tiles, (scores, describe_rows(len(scores))))]


def _describe_row(
    table: ScoreTable, index: int, classes: np.ndarray, class_count: int
) -> dict[str, np.ndarray]:
    """Pads `classes` to `class_count` with copies that the CRF excludes, as it does classes that score 0."""
    labels = np.array(pad_rows(classes.tolist(), class_count), np.int32)
    return {
        "row_index": table.row_indices[index],
        "channel_indices": labels,
        "labels": labels,
        "is_excluded": (np.arange(class_count) >= len(classes)) | (table.peaks[index, labels] == 0),
        "source_shapes": table.source_shapes[index],
    }


def _describe_confidence_tiles(
    table: ScoreTable, indices: list[int], tiles: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Redirects a batch of `tiles` of the images `indices` to `table`, and prepends the background label."""
    labels = np.pad(tiles["labels"], [(0, 0), (1, 0)])
    return {
        "row_index": table.row_indices[indices],
        "channel_indices": labels,
        "labels": labels,
        "source_shapes": table.source_shapes[indices],
        "target_shape": tiles["target_shape"],
        "offset": tiles["offset"],
    }


def _paste_tile(mask: np.ndarray, tile: np.ndarray, top: int, left: int, is_portrait: bool) -> None:
    if is_portrait:
        tile, top, left = cv2.transpose(tile), left, top
    region = mask[top : top + tile.shape[0], left : left + tile.shape[1]]
    region[:] = tile[: region.shape[0], : region.shape[1]]
