"""Class activation maps from tags, by ridge regression on pooled backbone features.

For an object, the regression maps an image's salient region to its tags, and the remainder to zero, which
separates the object from its context (boat from water). Stuff, such as sky, is that remainder, so its
regression uses the mean of the whole image. Applied at every position, either is a class activation map.

With few classes, whatever is salient would be learnt as the class. The prior then shifts the salient region
towards the class, and supplies the regions that it finds least like the class as further negatives.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from data_prep.datasets.dataset import Dataset, Record
from data_prep.execution import process_group
from data_prep.execution.progress import track_progress
from webseg_jax.stages.class_detection import PriorEvidence
from webseg_jax.stages.feature_mapping import Arrays, FeatureBatch, FeatureMapper, standardize_maps

# The pooled regions of an image, as the coefficients of standardized (saliency, prior) in a softmax.
_OBJECT_REGIONS = ((1.0, 1.0), (-2.0, 0.0), (1.0, -2.0))  # The class, the remainder, other salient objects.
_STUFF_REGIONS = ((0.0, 0.0), (0.0, -2.0))  # The whole image, the part that is least like the class.
# A class is entirely stuff if its saliency is this far below the image's mean, and partly so up to the mean.
_STUFF_SALIENCY = 0.15
_MIN_NEGATIVE_COUNT = 5  # For the regression of stuff, whose only contrast is between images.
# The prior's weight in the map of a recognized class, at a scarcity of 0 and of 1. Without other classes, the
# regression finds only the most typical part of an object.
_PRIOR_WEIGHTS = (0.25, 0.7)
_CHUNK_SIZE = 512


class RidgeStatistics(NamedTuple):
    """Weighted sums over rows X, with targets Y."""

    gram: np.ndarray  # X^T X
    cross: np.ndarray  # X^T Y
    total: np.ndarray  # Of X, as a column.
    weight: float


def pool_regions(batch: FeatureBatch) -> Array:
    """Returns [B, 5, D]: the mean features of `_OBJECT_REGIONS` and `_STUFF_REGIONS`."""
    saliency = batch.saliency
    margin = jnp.zeros_like(saliency)
    if batch.has_prior:
        logits = batch.prior_logits
        is_candidate = batch.inputs["prior_classes"][:, None, None]
        margin = jnp.where(is_candidate, logits - logits[..., :1], -1e4).max(-1, keepdims=True)
        margin = standardize_maps(margin) * is_candidate.any(-1, keepdims=True)
    coefficients = jnp.array(_OBJECT_REGIONS + _STUFF_REGIONS).at[0, 1].multiply(batch.constants["scarcity"])
    weights = jax.nn.softmax(saliency * coefficients[:, 0] + margin * coefficients[:, 1], (1, 2))
    return jnp.einsum("bhwk,bhwd->bkd", weights, batch.features, precision="highest")


def compute_ridge_statistics(vectors: np.ndarray, weights: np.ndarray, tags: np.ndarray) -> RidgeStatistics:
    """X is `vectors` [N, K, D], with `weights` [N, K]. Y is `tags` [N, C] for each first vector, else 0."""
    rows = vectors.reshape(-1, vectors.shape[-1])
    weighted_rows = weights.reshape(-1, 1) * rows
    return RidgeStatistics(
        weighted_rows.T @ rows, vectors[:, 0].T @ tags, weighted_rows.sum(0)[:, None], float(weights.sum())
    )


def fit_ridge(statistics: RidgeStatistics, positive_counts: np.ndarray, penalty: float) -> np.ndarray:
    """Returns weights [D, C], scaled so that a class's images score 1 above the mean row, on average."""
    mean = statistics.total / statistics.weight
    covariance = statistics.gram / statistics.weight - mean * mean.T
    centred_cross = statistics.cross - mean * positive_counts
    weights = np.linalg.solve(covariance + penalty * np.eye(len(mean)), centred_cross / statistics.weight)
    mean_positive_scores = (weights * centred_cross).sum(0) / np.maximum(positive_counts, 1)
    return weights / np.maximum(mean_positive_scores, 1e-6)


def fit_activation_maps(
    mapper: FeatureMapper, dataset: Dataset, evidence: PriorEvidence, scarcity: float, penalty: float
) -> Arrays:
    """Returns the constants of `compute_seed_maps`. `scarcity` is the dataset's lack of negatives."""

    def get_prior_classes(tags: np.ndarray) -> np.ndarray:
        """For an image without tags, these are all recognized classes, so its hardest region is pooled."""
        return evidence.is_recognized & (tags | ~tags[..., 1:].any(-1, keepdims=True))

    def get_prior_row_weights(tags: np.ndarray) -> np.ndarray:
        """With several tags, the region that is least like them often still shows one."""
        return scarcity * (get_prior_classes(tags).any(1) & (tags[:, 1:].sum(1) <= 1))

    def iterate_chunk_statistics(records: Sequence[Record]) -> Iterator[list[Any]]:
        results = mapper.map_records(
            pool_regions,
            records,
            {"scarcity": np.float32(scarcity)},
            lambda record: {"prior_classes": get_prior_classes(dataset.build_tag_matrix([record])[0])},
            uses_prior=scarcity > 0,
        )
        results = iter(track_progress(results, "pooling", len(records)))
        for start in range(0, len(records), _CHUNK_SIZE):
            tags = dataset.build_tag_matrix(records[start : start + _CHUNK_SIZE])
            vectors = np.array(list(itertools.islice(results, _CHUNK_SIZE)), np.float64)
            weights = np.ones(vectors.shape[:2])
            weights[:, [2, 4]] = get_prior_row_weights(tags)[:, None]
            yield [
                *compute_ridge_statistics(vectors[:, :3], weights[:, :3], tags),
                *compute_ridge_statistics(vectors[:, 3:], weights[:, 3:], tags),
                (vectors[:, 0] - vectors[:, 1]).T @ tags,
            ]

    shard_sums = process_group.map_shards(
        lambda records: _sum_statistics(iterate_chunk_statistics(records)), dataset.records
    )
    *sums, saliency_contrast = _sum_statistics(filter(None, shard_sums))
    object_statistics, stuff_statistics = RidgeStatistics(*sums[:4]), RidgeStatistics(*sums[4:])
    tags = dataset.build_tag_matrix()
    object_weights = fit_ridge(object_statistics, tags.sum(0), penalty)
    stuff_weights = fit_ridge(stuff_statistics, tags.sum(0), penalty)

    # The regression of stuff shows whether the salient region explains a tag.
    has_negatives = (~tags).sum(0) + get_prior_row_weights(tags) @ tags >= _MIN_NEGATIVE_COUNT
    saliency = has_negatives * (stuff_weights * saliency_contrast).sum(0) / np.maximum(tags.sum(0), 1)
    prior_share = evidence.is_recognized * np.where(has_negatives & (scarcity == 0), 0.5, 1)
    saliency += prior_share * (evidence.saliency - saliency)
    stuff_fractions = np.clip(-saliency / _STUFF_SALIENCY, 0, 1)
    weights = (1 - stuff_fractions) * object_weights + stuff_fractions * has_negatives * stuff_weights
    min_prior_weight = np.interp(scarcity, (0, 1), _PRIOR_WEIGHTS)
    prior_weights = evidence.is_recognized * np.maximum(min_prior_weight, stuff_fractions * ~has_negatives)
    return {"weights": weights.astype(np.float32), "prior_weights": prior_weights.astype(np.float32)}


def _sum_statistics(statistics: Iterator[list[Any]]) -> list[Any]:
    """Adds lists element by element. The sum of no list is []."""
    first = next(statistics, [])
    return functools.reduce(lambda total, term: list(map(np.add, total, term)), statistics, first)


def compute_activation_maps(batch: FeatureBatch, step_count: int) -> Array:
    """Returns [B, h, w, C]. The `step_count` steps of affinity propagate a map from a part to the object."""
    return batch.propagate_maps(jax.nn.relu(batch.features @ batch.constants["weights"]), step_count)


def rescale_maps(maps: Array, min_range: Array | float = 1e-9) -> Array:
    """Scales each map of [B, h, w, C] to 0..1. A map whose range is below `min_range` does not reach 1."""
    maps -= maps.min((1, 2), keepdims=True)
    return maps / jnp.maximum(maps.max((1, 2), keepdims=True), min_range)


def compute_seed_maps(batch: FeatureBatch, step_count: int) -> Array:
    """Returns [B, h, w, C] in 0..1: the activation maps, mixed with the prior's margin over background."""
    maps = rescale_maps(compute_activation_maps(batch, step_count))
    if not batch.has_prior:
        return maps
    logits = batch.prior_logits
    return rescale_maps(
        maps + batch.constants["prior_weights"] * (rescale_maps(logits - logits[..., :1]) - maps)
    )
