"""Rejects wrong search results, by the image-text prior and by the queries of their nearest neighbours."""

import dataclasses
import math

import numpy as np
from jax import Array

from data_prep.datasets.dataset import Dataset
from data_prep.errors import require
from webseg_jax.models.pretrained import BackboneWeights
from webseg_jax.stages.class_detection import TagPredictionSettings, collect_prior_evidence
from webseg_jax.stages.context import StageContext
from webseg_jax.stages.feature_mapping import DEFAULT_TEMPERATURE, FeatureBatch, FeatureMapper
from webseg_jax.stages.text_prior import TextPrior

# Neighbours are searched among this many images per class, so that time is linear in the dataset size.
_MAX_REFERENCES_PER_CLASS = 200
_CHUNK_SIZE = 512
_DECISIVE_AGREEMENT = 0.5  # An image with more is kept even if the prior does not find its class.


@dataclasses.dataclass(frozen=True)
class KnnFilterSettings:
    min_prior_probability: float = 0.15  # The peak probability that the prior must give the query's class.
    neighbour_count: int = 20
    # The fraction of neighbours with the same query, on a scale from chance (0) to all (1).
    min_neighbour_agreement: float = 0.15
    # The mean cosine with the nearest images of the same query, relative to the class's median.
    min_relative_similarity: float = 0.6
    keep: float = 0.3  # The fraction of each class that is kept regardless of its scores.

    def __post_init__(self) -> None:
        require(
            self.neighbour_count > 0, f"filter.neighbour_count must be at least 1, got {self.neighbour_count}"
        )
        require(0 < self.keep <= 1, f"filter.keep must be above 0 and at most 1, got {self.keep}")


def get_pooled_features(batch: FeatureBatch) -> Array:
    return batch.inputs["features"]["pooled"]


def filter_web_images(
    context: StageContext,
    web: Dataset,
    backbone: BackboneWeights,
    prior: TextPrior | None = None,
    *,
    size: int,
    settings: KnnFilterSettings,
) -> Dataset:
    if not web.records:
        return web
    mapper = FeatureMapper(context.engine, web, backbone, size, DEFAULT_TEMPERATURE, prior)
    vectors = mapper.gather_results(get_pooled_features, web.records, uses_prior=False).astype(np.float32)
    evidence = collect_prior_evidence(mapper, web, TagPredictionSettings().min_area_fraction)
    prior_peaks = np.where(evidence.is_recognized, evidence.peaks, np.nan)
    reasons = get_rejection_reasons(vectors, web.build_tag_matrix()[:, 1:], prior_peaks[:, 1:], settings)
    records = (
        record.replace(rejection_reason=reason) if record.has_incomplete_tags else record
        for record, reason in zip(web.records, reasons, strict=True)
    )
    return Dataset.from_records(web.classes, records)


def get_rejection_reasons(
    vectors: np.ndarray, queries: np.ndarray, prior_peaks: np.ndarray, settings: KnnFilterSettings
) -> list[str]:
    """Returns why each image is rejected, or "", from its vector [N, D] and its queries, bool [N, classes].

    `prior_peaks` [N, classes] is NaN for a class that the prior does not recognize. The prior decides for the
    others, so that an unusual but valid image is kept. An image is kept if it passes for any of its queries.
    """
    unit_vectors = vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-12)
    reference_indices = np.flatnonzero((queries & (queries.cumsum(0) <= _MAX_REFERENCES_PER_CLASS)).any(1))
    references = unit_vectors[reference_indices]
    reasons = [""] * len(vectors)
    is_kept = np.zeros(len(vectors), bool)
    for has_query, peaks in zip(queries.T, prior_peaks.T, strict=True):
        member_indices = np.flatnonzero(has_query)
        reference_has_query = has_query[reference_indices]
        neighbour_count = min(settings.neighbour_count, reference_has_query.sum() // 2)
        if neighbour_count < 2:
            is_kept[member_indices] = True
            continue
        agreement = np.zeros(len(member_indices))
        similarity = np.zeros(len(member_indices))
        for start in range(0, len(member_indices), _CHUNK_SIZE):
            chunk = slice(start, start + _CHUNK_SIZE)
            is_self = member_indices[chunk, None] == reference_indices
            cosines = np.where(is_self, -1, unit_vectors[member_indices[chunk]] @ references.T)
            nearest = np.argpartition(-cosines, neighbour_count)[:, :neighbour_count]
            agreement[chunk] = reference_has_query[nearest].mean(1)
            similarity[chunk] = np.sort(cosines[:, reference_has_query])[:, -neighbour_count:].mean(1)
        chance_agreement = reference_has_query.mean()
        relative_agreement = (agreement - chance_agreement) / max(1 - chance_agreement, 1e-9)
        disagrees = (relative_agreement < settings.min_neighbour_agreement) & (chance_agreement < 1)
        is_outlier = similarity < settings.min_relative_similarity * np.median(similarity)
        peaks = peaks[member_indices]
        has_prior = not np.isnan(peaks).any()
        passes = ~disagrees & ~is_outlier
        if has_prior:
            # With fewer classes, fewer negatives contradict a wrong image, so the threshold rises.
            min_peak = settings.min_prior_probability * (1 + chance_agreement)
            passes = (peaks >= min_peak) | (relative_agreement > _DECISIVE_AGREEMENT)
        ranking = np.argsort(peaks) if has_prior else np.lexsort((similarity, agreement))
        is_kept[member_indices[passes]] = True
        is_kept[member_indices[ranking[-math.ceil(settings.keep * len(member_indices)) :]]] = True
        for row, index in enumerate(member_indices):
            if has_prior:
                reasons[index] = f"the image-text model gives its class at most {peaks[row]:.0%}"
            elif disagrees[row]:
                reasons[index] = f"{agreement[row]:.0%} of its nearest neighbours share its query"
            else:
                reasons[index] = "low similarity to the query's other results"
    return ["" if keep else reason for keep, reason in zip(is_kept, reasons, strict=True)]
