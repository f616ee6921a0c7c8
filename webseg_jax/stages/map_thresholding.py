"""Converts class maps to masks that are void where they are uncertain, and stores them."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from data_prep.datasets.dataset import Dataset, Record
from data_prep.datasets.shards import LabelledRecord, relabel_dataset
from data_prep.errors import require
from data_prep.execution.parallel import thread_map
from data_prep.imaging.images import limit_longer_side
from data_prep.imaging.masks import VOID, encode_mask
from data_prep.storage.files import Blob
from webseg_jax.engine import batching
from webseg_jax.engine.device_function import Program
from webseg_jax.inference import upsample
from webseg_jax.stages.context import StageContext
from webseg_jax.stages.feature_mapping import (
    Arrays,
    BatchFunction,
    FeatureBatch,
    FeatureMapper,
    MapperPrograms,
    RecordDescriber,
)

Thresholds = tuple[float, float]  # A map is background below the first, and its class above the second.

_MAX_MASK_SIZE = 256


def check_thresholds(section_name: str, background_threshold: float, foreground_threshold: float) -> None:
    require(
        0 < background_threshold <= foreground_threshold < 1,
        f"{section_name} needs 0 < background_threshold <= foreground_threshold < 1, got "
        f"{background_threshold} and {foreground_threshold}",
    )


def threshold_maps(
    maps: Array, tag_indices: Array, is_possible: Array, mask_shape: Array, thresholds: Thresholds
) -> Array:
    """Converts one image's maps [h, w, C] to a uint8 mask, of which the top-left `mask_shape` is valid.

    Only a class in `tag_indices` [K], which starts with background, can win a pixel. A pixel is void if a
    class of `is_possible` [C] exceeds the winner or, on background, the lower threshold.
    """
    planes = jnp.moveaxis(maps, -1, 0)
    is_tagged = (jnp.arange(len(planes))[:, None] == tag_indices).any(1)
    class_groups = jnp.stack([is_tagged | is_possible, is_possible & ~is_tagged])
    group_planes = (planes * class_groups[..., None, None])[:, 1:].max(1)
    tag_planes = jnp.where(tag_indices[:, None, None] == 0, thresholds[1], planes[tag_indices])
    resize = functools.partial(
        upsample.resize_planes,
        source_shape=jnp.array(maps.shape[:2]),
        target_shape=mask_shape,
        offset=jnp.zeros(2, jnp.int32),
        tile_shape=(_MAX_MASK_SIZE, _MAX_MASK_SIZE),
    )
    tag_planes = resize(tag_planes)
    foreground, untagged = resize(group_planes)
    mask = upsample.select_best_label(tag_planes, tag_indices)
    is_void = jnp.where(mask == 0, foreground > thresholds[0], untagged > tag_planes.max(0))
    return jnp.where(is_void, jnp.uint8(VOID), mask)


def _compute_masks(compute_maps: BatchFunction, thresholds: Thresholds, batch: FeatureBatch) -> Array:
    rows = (batch.inputs[name] for name in ("tag_indices", "is_possible", "mask_shape"))
    return jax.vmap(functools.partial(threshold_maps, thresholds=thresholds))(compute_maps(batch), *rows)


def _describe_row(record: Record, class_indices: list[int], tag_count: int, class_count: int) -> Arrays:
    # The capacity is a power of two of at least 8, so that most datasets share one compiled program.
    capacity = max(1 << (tag_count - 1).bit_length(), 8)
    return {
        "tag_indices": np.array(batching.pad_rows([0, *class_indices], capacity), np.int32),
        "is_possible": np.zeros(class_count, bool),
        "has_incomplete_tags": np.array(record.has_incomplete_tags),
        "mask_shape": np.array(limit_longer_side(record.shape, _MAX_MASK_SIZE), np.int32),
    }


def write_thresholded_masks(
    context: StageContext,
    dataset: Dataset,
    mapper: FeatureMapper,
    compute_maps: BatchFunction,
    constants: Arrays,
    thresholds: Thresholds,
    describe_record: RecordDescriber,
) -> Dataset:
    """Returns `dataset` with the masks of `threshold_maps`, from the maps [B, h, w, C] of `compute_maps`.

    `describe_record` returns further inputs of `compute_maps`, and optionally `is_possible`.
    """
    tag_count = int(dataset.build_tag_matrix().sum(1).max())

    def describe_row(record: Record) -> Arrays:
        row = _describe_row(record, dataset.get_class_indices(record.tags), tag_count, len(dataset.classes))
        return row | describe_record(record)

    def encode_valid_region(item: tuple[Record, np.ndarray]) -> LabelledRecord:
        record, padded_mask = item
        height, width = limit_longer_side(record.shape, _MAX_MASK_SIZE)
        return record, encode_mask(padded_mask[:height, :width])

    def label_records(records: list[Record]) -> Iterator[LabelledRecord]:
        function = functools.partial(_compute_masks, compute_maps, thresholds)
        masks = mapper.map_records(function, records, constants, describe_row)
        return thread_map(encode_valid_region, zip(records, masks, strict=True), chunk=8)

    return relabel_dataset(dataset, context.directory, label_records, context.name)


def describe_mask_program(
    programs: MapperPrograms,
    name: str,
    compute_maps: BatchFunction,
    constants: Arrays,
    thresholds: Thresholds,
    record_inputs: Arrays,
) -> Program:
    """Returns the program of `write_thresholded_masks`."""
    row = _describe_row(Record("", Blob(""), height=1, width=1), [], 1, programs.class_count) | record_inputs
    function = functools.partial(_compute_masks, compute_maps, thresholds)
    return programs.describe_program(name, function, constants, row)
