"""A model's masks for a dataset, as labels for a later stage or for the report."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from data_prep.datasets.dataset import Dataset, Record
from data_prep.datasets.shards import LabelledRecord, relabel_dataset
from data_prep.execution import process_group
from data_prep.execution.parallel import thread_map
from data_prep.imaging.masks import encode_mask
from data_prep.imaging.transforms import LazyImage
from webseg_jax.inference.predictor import MaskOptions
from webseg_jax.inference.scores import compute_class_scores
from webseg_jax.models.network import SegmentationNetwork, Variables
from webseg_jax.segmenter import Segmenter
from webseg_jax.stages.context import StageContext

# Longer side of a pseudo-mask. No built-in network resolves more, and VOC's images keep their size.
MAX_MASK_SIZE = 512
_PREVIEW_CANDIDATE_COUNT = 256
_PREVIEW_COUNT_PER_END = 6
_MAX_BACKGROUND_SCORE = 0.9  # A position with a higher one does not count towards an image's confidence.
_NEUTRAL_CONFIDENCE = 0.75  # For an image in which every position is background.


def predict_pseudo_masks(
    context: StageContext, dataset: Dataset, model: Segmenter, *, tagged: bool
) -> Dataset:
    """With `tagged`, only background and an image's tags can win a pixel (Eq. 2 of Shen 2018)."""

    def get_tags(image: LazyImage) -> np.ndarray:
        return dataset.build_tag_matrix([image.record])[0]

    options = MaskOptions(max_size=MAX_MASK_SIZE, get_allowed_classes=get_tags if tagged else None)

    def label_records(records: list[Record]) -> Iterator[LabelledRecord]:
        results = model.predict_masks(map(LazyImage, records), context.engine, options=options)
        return thread_map(lambda result: (result[0].record, encode_mask(result[1])), results)

    return relabel_dataset(dataset, context.directory, label_records, context.name)


def compute_confidence(scores: Array) -> Array:
    """[B, h, w, C] -> [B]: the mean normalized score of the best class, where background is not certain."""
    normalized_scores = scores / (scores.sum(-1, keepdims=True) + 1e-12)
    is_counted = normalized_scores[..., 0] < _MAX_BACKGROUND_SCORE
    confidence = jnp.mean(normalized_scores.max(-1), (1, 2), where=is_counted)
    return jnp.where(is_counted.any((1, 2)), confidence, _NEUTRAL_CONFIDENCE)


def predict_confidence(
    network: SegmentationNetwork, variables: Variables, inputs: dict[str, Any], activation: str = "softmax"
) -> Array:
    return compute_confidence(compute_class_scores(network, variables, inputs, activation))


def predict_preview_masks(context: StageContext, dataset: Dataset, model: Segmenter, *, size: int) -> Dataset:
    """Returns masks for the images with the lowest confidence, followed by those with the highest.

    Images are ranked at the input size `size`, for which a frozen backbone's features are already stored.
    """
    view = model.with_inference(size=size, scales=(1.0,)).build_inference_views(0)[0]

    def predict_confidences(records: Sequence[Record]) -> Iterator[float]:
        arguments = records, view, context.engine, predict_confidence
        return map(float, model.map_network_function(*arguments, activation=model.activation))

    candidates = dataset.sample_evenly(_PREVIEW_CANDIDATE_COUNT).records
    confidences = process_group.flat_map_shards(predict_confidences, candidates)
    records = [candidates[index] for index in np.argsort(confidences, kind="stable")]
    del records[_PREVIEW_COUNT_PER_END:-_PREVIEW_COUNT_PER_END]
    return predict_pseudo_masks(context, Dataset(model.classes, tuple(records)), model, tagged=False)
