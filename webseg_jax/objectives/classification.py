"""Multi-label classification from image tags."""

import optax
from jax import Array

from webseg_jax.models.network import SegmentationNetwork, Variables
from webseg_jax.objectives.base import Batch, Result, forward, make_per_image_term


def multi_label_loss(logits: Array, tags: Array) -> Array:
    """Logits [B, C], tags bool [B, C] -> [B]: sigmoid cross-entropy, averaged over the classes."""
    return optax.sigmoid_binary_cross_entropy(logits, tags).mean(1)


def classification_objective(
    network: SegmentationNetwork, variables: Variables, batch: Batch, keys: Array
) -> Result:
    """The multi-label loss of the image-level logits, over the foreground classes."""
    outputs, stats = forward(network, variables, batch, keys)
    logits = outputs["tags"][:, 1:]
    tags = batch["tags"][:, 1:]
    losses = {"tags": make_per_image_term(multi_label_loss(logits, tags))}
    true_positive_count = ((logits > 0) & tags).sum(1)
    return Result(losses, {"recall": (true_positive_count, tags.sum(1))}, stats)
