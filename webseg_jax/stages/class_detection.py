"""Which classes an image shows, from the image-text prior and from activation maps."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array

from data_prep.datasets.dataset import Dataset, Record
from data_prep.errors import require
from webseg_jax.stages.feature_mapping import FeatureBatch, FeatureMapper

# The prior recognizes a class if it detects it in this fraction of the class's images, and at this multiple
# of its rate in the other images.
_MIN_DETECTION_RATE = 0.25
_MIN_DETECTION_RATIO = 2.0
# An activation map adds _ACTIVATION_WEIGHT * (peak - _NEUTRAL_PEAK) to the log-odds of its class, where the
# median peak is 0 in images without the class and 1 in images with it.
_ACTIVATION_WEIGHT = 12.0
_NEUTRAL_PEAK = 0.6
# The prior takes all phrases as equally likely, so it misses classes that are much more frequent than this.
_NEUTRAL_FREQUENCY = 0.1
# The weight of a class's frequency in an unlabelled image, and in one whose tagged object dominates its maps.
_FREQUENCY_WEIGHTS = (1.5, 4.0)
_MAX_FREQUENCY_LOG_ODDS = 5.0
# An untagged class whose map exceeds this where a tagged class peaks is another name for the tagged object.
# The limit rises to 1 for a frequent class, which more probably touches that object.
_MAX_OVERLAP = 0.8
_PEAK_REGION_THRESHOLD = 0.85


@dataclasses.dataclass(frozen=True)
class TagPredictionSettings:
    """An image gains each class whose probability exceeds a threshold on enough of its area."""

    confidence_threshold: float = 0.5
    min_area_fraction: float = 0.005
    web: bool = True  # Also complete the tags of web images, not only those of unlabelled images.

    def __post_init__(self) -> None:
        for name in ("confidence_threshold", "min_area_fraction"):
            value = getattr(self, name)
            require(0 <= value <= 1, f"guess.{name} must be from 0 to 1, got {value}")


class PriorEvidence(NamedTuple):
    """What the prior finds in a dataset. Without a prior, no class is recognized."""

    peaks: np.ndarray  # [N, C]: each class's peak probability in each image.
    # [C]: whether the prior agrees with the class's tags. It is true for a class that has no tags.
    is_recognized: np.ndarray
    saliency: np.ndarray  # [C]: the mean standardized saliency where it finds the class.


def compute_map_peaks(maps: Array, area_fraction: float) -> Array:
    """[B, h, w, C] -> [B, C]: the value that each map reaches on `area_fraction` of its area."""
    planes = maps.reshape(len(maps), -1, maps.shape[-1]).swapaxes(1, 2)
    return jax.lax.top_k(planes, max(math.ceil(area_fraction * planes.shape[-1]), 1))[0][..., -1]


def compute_map_overlaps(maps: Array, is_tagged: Array) -> Array:
    """Maps [B, h, w, C] in 0..1 -> [B, C]: each one's mean where a class of `is_tagged` [B, C] peaks."""
    is_peak = (maps * is_tagged[:, None, None])[..., 1:].max(-1, keepdims=True) > _PEAK_REGION_THRESHOLD
    return (maps * is_peak).sum((1, 2)) / jnp.maximum(is_peak.sum((1, 2)), 1)


def compute_prior_statistics(batch: FeatureBatch, area_fraction: float) -> Array:
    """Returns [B, 2, C]: each class's peak probability, and its probability-weighted saliency."""
    probabilities = jax.nn.softmax(batch.prior_logits)
    saliency = (probabilities * batch.saliency).sum((1, 2)) / (probabilities.sum((1, 2)) + 1e-12)
    return jnp.stack([compute_map_peaks(probabilities, area_fraction), saliency], 1)


def collect_prior_evidence(mapper: FeatureMapper, dataset: Dataset, area_fraction: float) -> PriorEvidence:
    statistics = np.zeros((len(dataset), 2, len(dataset.classes)))
    if mapper.prior:
        function = functools.partial(compute_prior_statistics, area_fraction=area_fraction)
        statistics = mapper.gather_results(function, dataset.records)
    is_labelled = np.array([record.tags is not None for record in dataset.records])
    evidence = summarize_prior(statistics, dataset.build_tag_matrix(), is_labelled)
    return evidence._replace(is_recognized=evidence.is_recognized & bool(mapper.prior))


def summarize_prior(statistics: np.ndarray, tags: np.ndarray, is_labelled: np.ndarray) -> PriorEvidence:
    """Takes `compute_prior_statistics` [N, 2, C], `tags` [N, C] and whether each image has tags [N]."""
    peaks, saliency = statistics.swapaxes(0, 1)
    is_detected = peaks > 0.5
    positive_rates = _compute_column_means(is_detected, tags)
    negative_rates = _compute_column_means(is_detected, ~tags & is_labelled[:, None])
    agrees = positive_rates >= np.maximum(_MIN_DETECTION_RATE, _MIN_DETECTION_RATIO * negative_rates)
    is_recognized = agrees | ~tags.any(0)
    is_recognized[0] = False
    is_present = np.where(is_labelled[:, None], tags, is_detected)
    return PriorEvidence(peaks, is_recognized, _compute_column_means(saliency, is_present))


def _compute_column_means(values: np.ndarray, is_included: np.ndarray) -> np.ndarray:
    return (values * is_included).sum(0) / np.maximum(is_included.sum(0), 1)


def compute_tag_log_odds(
    evidence: PriorEvidence,
    activation_statistics: np.ndarray,
    tags: np.ndarray,
    given_tags: np.ndarray,
    scarcity: float,
) -> np.ndarray:
    """Returns the log-odds [N, C] that each image shows each class besides its `given_tags`.

    `activation_statistics` [N, 2, C] has the peaks of maps that were fitted to `tags`, and their overlaps
    with the `given_tags`. With few negatives (`scarcity` near 1), such a map also responds to similar
    objects, so a recognized class relies on the prior alone.
    """
    activation_peaks, overlaps = activation_statistics.swapaxes(0, 1)
    positive_medians, negative_medians = (
        np.ma.median(np.ma.array(activation_peaks, mask=mask), 0).filled(0) for mask in (~tags, tags)
    )
    relative_peaks = (activation_peaks - negative_medians) / np.maximum(
        positive_medians - negative_medians, 1e-6
    )
    activation_log_odds = _ACTIVATION_WEIGHT * (relative_peaks - _NEUTRAL_PEAK) * tags.any(0)
    frequency_log_odds = _compute_frequency_log_odds(tags, given_tags)
    combined = compute_prior_log_odds(evidence) + (1 - scarcity) * (activation_log_odds + frequency_log_odds)
    log_odds = np.where(evidence.is_recognized, combined, np.where(tags.any(0), activation_log_odds, -np.inf))
    max_overlaps = np.interp(frequency_log_odds, (0, _MAX_FREQUENCY_LOG_ODDS), (_MAX_OVERLAP, 1))
    return np.where(overlaps > max_overlaps, -np.inf, log_odds)


def _compute_frequency_log_odds(tags: np.ndarray, given_tags: np.ndarray) -> np.ndarray:
    """Returns [N, C]. In a tagged image, a class must also be twice as frequent as an equal share."""
    has_given_tag = given_tags[:, 1:].any(1, keepdims=True)
    neutral_frequencies = np.maximum(_NEUTRAL_FREQUENCY, has_given_tag * 2 / (tags.shape[1] - 1))
    excess = _compute_log_odds(tags.mean(0)) - _compute_log_odds(neutral_frequencies)
    return np.clip(np.take(_FREQUENCY_WEIGHTS, has_given_tag) * excess, 0, _MAX_FREQUENCY_LOG_ODDS)


def compute_prior_log_odds(evidence: PriorEvidence) -> np.ndarray:
    return np.where(evidence.is_recognized, _compute_log_odds(evidence.peaks), -np.inf)


def add_detected_tags(dataset: Dataset, log_odds: np.ndarray, settings: TagPredictionSettings) -> Dataset:
    """Adds classes to the incomplete tags. The result is incomplete too, like the tags of a web image."""

    def add_record_tags(record: Record, tags: np.ndarray, record_log_odds: np.ndarray) -> Record:
        is_added = (scipy.special.expit(record_log_odds) > settings.confidence_threshold) & ~tags
        if not (record.has_incomplete_tags and (settings.web or record.tags is None) and is_added.any()):
            return record
        names = tuple(dataset.classes[index] for index in np.flatnonzero(tags | is_added)[1:])
        return record.replace(tags=names, is_web_image=True)

    records = map(add_record_tags, dataset.records, dataset.build_tag_matrix(), log_odds)
    return Dataset(dataset.classes, tuple(records))


def find_possible_classes(dataset: Dataset, log_odds: np.ndarray, untagged_class_margin: float) -> np.ndarray:
    """Returns bool [N, C]: the classes that an image with incomplete tags may show."""
    is_incomplete = np.array([[record.has_incomplete_tags] for record in dataset.records])
    return is_incomplete & (log_odds > _ACTIVATION_WEIGHT * (untagged_class_margin - _NEUTRAL_PEAK))


def _compute_log_odds(probabilities: np.ndarray | float) -> np.ndarray:
    return scipy.special.logit(np.clip(probabilities, 1e-4, 1 - 1e-4))
