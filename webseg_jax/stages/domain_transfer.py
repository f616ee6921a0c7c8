"""Stages that connect the target and web domains in Shen 2018: the web filter, GrabCut and mask fusion."""

import collections
import dataclasses
import functools

import numpy as np

from data_prep import grabcut
from data_prep.datasets.dataset import Dataset, Record
from data_prep.datasets.shards import LabelledRecord, relabel_dataset
from data_prep.errors import format_list
from data_prep.execution import process_group
from data_prep.execution.parallel import thread_map
from data_prep.execution.progress import logger
from data_prep.imaging import masks
from webseg_jax.stages.context import StageContext


@dataclasses.dataclass(frozen=True)
class MaskFilterSettings:
    """The web filter of Section 3.2.1. Each fraction is relative to the image's pixel count."""

    min_area_fraction: float = 0.3  # t1: exclusive lower bound for the queried class.
    max_area_fraction: float = 0.7  # t2: exclusive upper bound for the queried class.
    max_other_class_fraction: float = 0.1  # t3: exclusive upper bound for all other classes together.
    per_class: int = 4000  # Maximum number of accepted images per class.


def filter_by_masks(context: StageContext, web_dataset: Dataset, *, settings: MaskFilterSettings) -> Dataset:
    """Rejects the images whose predicted mask fails `get_rejection_reason`, and removes all masks."""

    def check_record(record: Record) -> str:
        assert record.mask
        query_classes = web_dataset.get_class_indices(record.tags)
        return get_rejection_reason(masks.read_mask(record.mask), query_classes, settings)

    reasons = process_group.flat_map_shards(functools.partial(thread_map, check_record), web_dataset.records)
    accepted_counts: collections.Counter[tuple[str, ...] | None] = collections.Counter()
    records = []
    for record, reason in zip(web_dataset.records, reasons, strict=True):
        if not reason and accepted_counts[record.tags] >= settings.per_class:
            reason = f"its class already has {settings.per_class} images"
        accepted_counts[record.tags] += not reason
        records.append(record.replace(rejection_reason=reason, mask=None, mask_digest=""))
    return Dataset.from_records(web_dataset.classes, records)


def get_rejection_reason(mask: np.ndarray, query_classes: list[int], settings: MaskFilterSettings) -> str:
    """Returns which area bound `mask` violates, or "" if it satisfies all."""
    fractions = masks.count_pixels_per_class(mask) / mask.size
    query_fraction = fractions[query_classes].sum()
    other_fraction = np.delete(fractions, [0, *query_classes]).sum()
    if not settings.min_area_fraction < query_fraction < settings.max_area_fraction:
        return (
            f"its class covers {query_fraction:.0%}, "
            f"not {settings.min_area_fraction:.0%} to {settings.max_area_fraction:.0%}"
        )
    if other_fraction >= settings.max_other_class_fraction:
        return f"other classes cover {other_fraction:.0%}"
    return ""


def refine_with_grabcut(
    context: StageContext, dataset: Dataset, *, settings: grabcut.GrabCutSettings
) -> Dataset:
    """Applies Eq. 3 to the mask of every image."""
    return grabcut.refine_dataset(dataset, context.directory, settings)


def fuse_mask_pair(target_mask: np.ndarray, web_mask: np.ndarray, epsilon: int) -> np.ndarray:
    """Implements Eq. 5 as in the released code: the extent of `web_mask` with the classes of `target_mask`.

    Classes are processed in index order. If at most `epsilon` pixels of a class remain in `web_mask` after
    the lower classes have overwritten theirs, the class keeps its whole region from `target_mask`.
    """
    is_overwritten = (target_mask > 0) & (target_mask < web_mask)
    remaining_counts = masks.count_pixels_per_class(np.where(is_overwritten, np.uint8(0), web_mask))
    uses_target = (target_mask > 0) & ((web_mask > 0) | (remaining_counts[target_mask] <= epsilon))
    return np.where(uses_target, target_mask, web_mask)


def fuse_masks(
    context: StageContext,
    target_predictions: Dataset,
    web_predictions: Dataset,
    web_training_dataset: Dataset,
    *,
    epsilon: int,
) -> Dataset:
    """Fuses the masks that the target model and the web model predicted for the same images.

    The web model's predictions are ignored for classes with no image in `web_training_dataset`.
    """
    classes = target_predictions.classes
    has_web_images = web_training_dataset.build_tag_matrix().sum(0) > 0
    has_web_images[0] = True
    if missing_classes := [classes[index] for index in np.flatnonzero(~has_web_images)]:
        logger.warning(
            f"no web image remains for {format_list(missing_classes, 25)}; "
            "these classes keep the target model's masks"
        )
    web_masks_by_digest = {record.digest: record.mask for record in web_predictions.records}

    def label_record(record: Record) -> LabelledRecord:
        web_mask_blob = web_masks_by_digest[record.digest]
        assert record.mask and web_mask_blob
        web_mask = masks.read_mask(web_mask_blob)
        mask = fuse_mask_pair(masks.read_mask(record.mask), web_mask * has_web_images[web_mask], epsilon)
        # Final-FCN's global branch is trained on the classes that occur in the fused mask.
        class_indices = np.flatnonzero(masks.count_pixels_per_class(mask)[1:]) + 1
        return record.replace(tags=tuple(classes[index] for index in class_indices)), masks.encode_mask(mask)

    label_records = functools.partial(thread_map, label_record)
    return relabel_dataset(target_predictions, context.directory, label_records, context.name)
