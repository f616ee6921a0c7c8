"""Class probabilities from a network."""

from collections.abc import Sequence
from typing import Any

from jax import Array

from webseg_jax.models.network import ACTIVATIONS, SegmentationNetwork, Variables
from webseg_jax.ops.affinity import propagate_by_affinity
from webseg_jax.ops.precision import resolve_compute_dtype


def compute_class_scores(
    network: SegmentationNetwork, variables: Variables, inputs: dict[str, Any], activation: str
) -> Array:
    """Returns probabilities [B, h, w, C], smoothed over positions with similar features if the head asks."""
    outputs: Any = network.apply(variables, inputs)
    scores = ACTIVATIONS[activation](outputs["logits"])
    temperature = network.head_settings.smoothing
    if not (temperature and "standardised" in outputs):
        return scores
    features = outputs["standardised"].astype(resolve_compute_dtype(network.backbone_settings.dtype))
    return propagate_by_affinity(features, scores, temperature)


def score_views(
    network: SegmentationNetwork, variables: Variables, views: Sequence[dict[str, Any]], activation: str
) -> list[Array]:
    return [compute_class_scores(network, variables, inputs, activation) for inputs in views]
