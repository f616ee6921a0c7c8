"""Scores a model on masks, with one confusion matrix over all pixels, or on image-level tags."""

import dataclasses
import itertools
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import cv2
import numpy as np
from etils import epath

from data_prep.datasets.class_names import ClassQueries, build_class_lookup_table, match_classes
from data_prep.datasets.dataset import Dataset, Record
from data_prep.errors import UserError, format_list, require, require_choice
from data_prep.execution import process_group
from data_prep.execution.parallel import thread_map
from data_prep.execution.progress import logger, track_progress
from data_prep.imaging import masks
from data_prep.imaging.transforms import CentreCroppedImage, LazyImage
from data_prep.importers import import_dataset
from webseg_jax.evaluation.class_matching import rename_to_model_classes
from webseg_jax.evaluation.metrics import compute_confusion_matrix, compute_iou
from webseg_jax.segmenter import Segmenter
from webseg_jax.settings import EngineSettings, InferenceSettings

_WILSON_CROP_SIZE = 512
_MIN_PRESENCE_FRACTION = 0.005  # A class is predicted as present if it covers this fraction of an image.
_MAX_PENDING_PIXELS = 64_000_000  # Bounds the images whose counts are being computed at once.
PROTOCOLS = {"whole": "whole images", "wilson": f"a centre crop of {_WILSON_CROP_SIZE} px"}


def load_validation_dataset(
    data: epath.PathLike,
    classes: tuple[str, ...],
    class_map: Mapping[str, str] | None = None,
    queries: ClassQueries | None = None,
) -> Dataset:
    """Imports `data` to score a model with `classes`. See `rename_to_model_classes` for the rest."""
    dataset = import_dataset(data)
    names_without_masks = [record.name for record in dataset.records if record.mask is None]
    examples = format_list(names_without_masks, 2)
    if names_without_masks and any(record.tags is None for record in dataset.records):
        raise UserError(f"{data} has no masks or tags for {examples}; add either for every image")
    if 0 < len(names_without_masks) < len(dataset):
        logger.warning(f"{data} has no masks for {examples}, so its tags are scored")
        dataset = dataset.restrict_tags(tag for record in dataset.records for tag in record.tags or ())
    return rename_to_model_classes(dataset, classes, class_map or {}, queries)


def evaluate_dataset(
    model: Segmenter, dataset: Dataset, protocol: str, engine: EngineSettings | None = None
) -> dict[str, Any]:
    """Returns the scores that `webseg_jax.evaluate` documents, for all images of `dataset`."""
    require_choice("protocol", protocol, PROTOCOLS)
    open_image: Callable[[Record], LazyImage] = LazyImage
    if protocol == "wilson":
        model = model.with_inference(InferenceSettings(size=_WILSON_CROP_SIZE))
        open_image = _open_centre_crop
        engine = None  # The feature cache holds whole images only.
    counts = accumulate_confusion_matrix(model, dataset, engine, open_image)
    classes = _get_common_classes(model, dataset)
    compute_scores = _compute_iou_scores if dataset.has_all_masks else _compute_presence_scores
    model_indices = match_classes(dataset.classes, model.classes)
    unmatched_dataset_classes = [
        name for name, index in zip(dataset.classes, model_indices, strict=True) if not index
    ]
    return compute_scores(classes, counts) | {
        "images": len(dataset),
        "unmatched_classes": {
            "model": [name for name in model.classes if name not in classes],
            "data": [name for name in unmatched_dataset_classes if name != dataset.classes[0]],
        },
        "protocol": {"scored": PROTOCOLS[protocol], **dataclasses.asdict(model.inference)},
    }


def aggregate_iou_by_task(scores: dict[str, Any], tasks: Sequence[Sequence[str]] | None) -> dict[str, Any]:
    """Returns `miou` or `f1`. With `tasks`, the classes of each incremental step, it adds three mean IoUs:

    `old` for the first task, `new` for all later tasks, and `by_task` for each.
    """

    def compute_mean_iou(classes: Iterable[str]) -> float | None:
        values = [scores["iou"][name] for name in classes if name in scores["iou"]]
        return statistics.mean(values) if values else None

    if not tasks or "f1" in scores:
        return {key: scores[key] for key in ("miou", "f1") if key in scores}
    return {
        "miou": scores["miou"],
        "old": compute_mean_iou(tasks[0]),
        "new": compute_mean_iou(itertools.chain(*tasks[1:])),
        "by_task": [compute_mean_iou(classes) for classes in tasks],
    }


def accumulate_confusion_matrix(
    model: Segmenter,
    dataset: Dataset,
    engine: EngineSettings | None,
    open_image: Callable[[Record], LazyImage] = LazyImage,
) -> np.ndarray:
    """Counts over the C classes that `model` and `dataset` share. All other classes count as background.

    Returns pixel counts [C, C], indexed by true and predicted class. If `dataset` has no masks, returns image
    counts [C, 2, 2], indexed by class, whether it is tagged, and whether it is predicted.
    """
    classes = _get_common_classes(model, dataset)
    num_classes = len(classes)
    ground_truth_table = build_class_lookup_table(dataset.classes, classes)
    prediction_table = build_class_lookup_table(model.classes, classes)

    def count_pixels(prediction: tuple[LazyImage, np.ndarray]) -> np.ndarray:
        image, mask = prediction
        ground_truth = cv2.LUT(image.read_ground_truth(dataset), ground_truth_table)
        return compute_confusion_matrix(ground_truth, cv2.LUT(mask, prediction_table), num_classes)

    def count_presence(prediction: tuple[LazyImage, np.ndarray]) -> np.ndarray:
        image, mask = prediction
        tag_indices = ground_truth_table[dataset.get_class_indices(image.record.tags)]
        is_tagged = np.isin(np.arange(num_classes), tag_indices)
        pixel_counts = masks.count_pixels_per_class(cv2.LUT(mask, prediction_table))[:num_classes]
        is_predicted = pixel_counts >= _MIN_PRESENCE_FRACTION * mask.size
        return np.eye(4, dtype=np.int64)[2 * is_tagged + is_predicted].reshape(num_classes, 2, 2)

    count_image = count_pixels if dataset.has_all_masks else count_presence

    def count_shard(records: Sequence[Record]) -> np.ndarray:
        predictions = model.predict_masks(thread_map(open_image, records), engine)
        counts = thread_map(
            count_image,
            predictions,
            get_size=lambda prediction: prediction[1].size,
            max_size=_MAX_PENDING_PIXELS,
        )
        return sum(track_progress(counts, "scoring", len(records)), np.zeros((), np.int64))

    return sum(process_group.map_shards(count_shard, dataset.records), np.zeros((), np.int64))


def _open_centre_crop(record: Record) -> LazyImage:
    return CentreCroppedImage(record, _WILSON_CROP_SIZE)


def _get_common_classes(model: Segmenter, dataset: Dataset) -> tuple[str, ...]:
    """Returns background and the model classes that `dataset` has, in the model's order and spelling."""
    indices = {0, *match_classes(dataset.classes, model.classes)}
    return tuple(model.classes[index] for index in sorted(indices))


def _compute_iou_scores(classes: tuple[str, ...], confusion_matrix: np.ndarray) -> dict[str, Any]:
    values = 100 * compute_iou(confusion_matrix)
    require(
        not np.isnan(values).all(), "every pixel of every mask is void (255); save class indices in the masks"
    )
    iou = {name: float(value) for name, value in zip(classes, values, strict=True) if not np.isnan(value)}
    return {"miou": float(np.nanmean(values)), "iou": iou}


def _compute_presence_scores(classes: tuple[str, ...], counts: np.ndarray) -> dict[str, Any]:
    presence = {}
    f1_scores = []
    for name, class_counts in zip(classes[1:], counts[1:].tolist(), strict=True):
        (_, false_positives), (false_negatives, true_positives) = class_counts
        predicted_count = true_positives + false_positives
        tagged_count = true_positives + false_negatives
        presence[name] = {
            "precision": 100 * true_positives / predicted_count if predicted_count else None,
            "recall": 100 * true_positives / tagged_count if tagged_count else None,
            "tagged": tagged_count,
        }
        if predicted_count or tagged_count:
            f1_scores.append(200 * true_positives / (predicted_count + tagged_count))
    return {"f1": statistics.mean(f1_scores or [100.0]), "presence": presence}
