"""The run's model on its training images, at the input size for which their features are cached."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath
from jax import Array

from data_prep.datasets.dataset import Dataset, Record
from data_prep.errors import UserError, require
from data_prep.imaging.transforms import LazyImage
from webseg_jax import segmenter
from webseg_jax.config import parse_settings
from webseg_jax.inference.predictor import MaskOptions
from webseg_jax.inference.scores import compute_class_scores
from webseg_jax.models.network import SegmentationNetwork, Variables
from webseg_jax.pipeline.review_index import ReviewIndex
from webseg_jax.settings import EngineSettings
from webseg_jax.stages.pseudo_labels import MAX_MASK_SIZE, compute_confidence


def predict_certainty_terms(
    network: SegmentationNetwork, variables: Variables, inputs: dict[str, Any], activation: str
) -> tuple[Array, Array]:
    """Returns each image's confidence [B], and the highest score of each class in it [B, C]."""
    scores = compute_class_scores(network, variables, inputs, activation)
    return compute_confidence(scores), scores.max((1, 2))


class ReviewModel:
    def __init__(self, workdir: epath.Path, index: ReviewIndex, allow_code: bool) -> None:
        model = segmenter.load(workdir, allow_code)
        require(
            model.digest == index.model_digest,
            f"the model of {workdir} is not that of its last finished run; run `webseg learn` again",
        )
        if index.feature_size and not model.inference.tile:
            model = model.with_inference(
                size=index.feature_size, keep_aspect=False, scales=(1.0,), flip=False
            )
        self._model = model
        self._engine = parse_settings(EngineSettings, index.engine)
        self._empty_dataset = Dataset(model.classes, ())

    def predict_mask(self, record: Record, allowed_tags: tuple[str, ...] | None) -> np.ndarray:
        """Returns uint8 [h, w]. With `allowed_tags`, only these classes and background can win a pixel."""
        is_allowed = self._empty_dataset.build_tag_matrix([record.replace(tags=allowed_tags)])[0]
        options = MaskOptions(
            max_size=MAX_MASK_SIZE, get_allowed_classes=lambda _: is_allowed | (allowed_tags is None)
        )
        ((_, mask),) = self._model.predict_masks([LazyImage(record)], self._engine, options=options)
        return mask

    def predict_certainties(self, records: Sequence[Record]) -> list[float]:
        """Returns min(confidence, the highest score of each tagged class), or 0 for an unreadable image."""
        view = self._model.build_inference_views(0)[0]
        try:
            terms = list(
                self._model.map_network_function(
                    records, view, self._engine, predict_certainty_terms, activation=self._model.activation
                )
            )
        except UserError:
            return [self.predict_certainties([record])[0] for record in records] if records[1:] else [0.0]
        is_tagged = self._empty_dataset.build_tag_matrix(records)[:, 1:]
        return [
            round(float(np.min(peak_scores[1:], initial=confidence, where=row)), 4)
            for (confidence, peak_scores), row in zip(terms, is_tagged, strict=True)
        ]
