"""Objectives for training on ground-truth or pseudo masks."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from data_prep.imaging.masks import VOID
from webseg_jax.models.network import SegmentationNetwork, Variables
from webseg_jax.objectives.base import Batch, Result, forward, make_per_image_term
from webseg_jax.objectives.classification import multi_label_loss
from webseg_jax.ops.upsampling import resize_bilinear


@dataclasses.dataclass(frozen=True)
class SegmentationSettings:
    tag_weight: float = 0.25  # Weight of the multi-label loss of a head's global branch.


def cross_entropy(logits: Array, mask: Array) -> tuple[Array, Array]:
    """Logits [B, H, W, C], mask [B, H, W] -> per-image sum of -log softmax(logits)[mask], non-void count."""
    # A one-hot selection replaces a gather, which is slow on TPUs. VOID matches no class.
    one_hot = mask[..., None] == jnp.arange(logits.shape[-1])
    return -jnp.where(one_hot, jax.nn.log_softmax(logits), 0).sum((1, 2, 3)), (mask != VOID).sum((1, 2))


def unbiased_cross_entropy(logits: Array, mask: Array, old_class_count: int) -> tuple[Array, Array]:
    """`cross_entropy` at the mask's size, with the old classes merged into one (Cermelli et al. 2020)."""
    old_logit = jax.nn.logsumexp(logits[..., :old_class_count], -1, keepdims=True)
    merged_logits = jnp.concatenate([old_logit, logits[..., old_class_count:]], -1)
    merged_mask = jnp.where(mask == VOID, VOID, jnp.maximum(mask.astype(int) - old_class_count + 1, 0))
    return cross_entropy(resize_bilinear(merged_logits, mask.shape[1:]), merged_mask)


def segmentation_objective(
    network: SegmentationNetwork,
    variables: Variables,
    batch: Batch,
    keys: Array,
    *,
    settings: SegmentationSettings = SegmentationSettings(),
) -> Result:
    """Softmax cross-entropy at the mask's size, averaged over the batch's non-void pixels.

    A head with a global branch adds the multi-label term of Shen 2018, Eq. 6.
    """
    outputs, stats = forward(network, variables, batch, keys)
    mask = batch["mask"]
    logits = resize_bilinear(outputs["logits"], mask.shape[1:])
    loss_sum, pixel_count = cross_entropy(logits, mask)
    correct_count = (logits.argmax(-1) == mask).sum((1, 2))
    losses = {"pixel": (loss_sum, pixel_count)}
    if "tags" in outputs:
        tag_loss = multi_label_loss(outputs["tags"], batch["tags"])
        losses["tags"] = make_per_image_term(settings.tag_weight * tag_loss)
    return Result(losses, {"accuracy": (correct_count, pixel_count)}, stats)


def sigmoid_objective(
    network: SegmentationNetwork, variables: Variables, batch: Batch, keys: Array
) -> Result:
    """WILSON's step 0: binary cross-entropy summed over the classes, with void pixels as background."""
    outputs, stats = forward(network, variables, batch, keys)
    mask = jnp.where(batch["mask"] == VOID, 0, batch["mask"])
    logits = resize_bilinear(outputs["logits"], mask.shape[1:])
    one_hot = mask[..., None] == jnp.arange(logits.shape[-1])
    pixel_losses = (jax.nn.softplus(logits) - jnp.where(one_hot, logits, 0)).sum(-1)
    accuracy = (logits.argmax(-1) == mask).mean((1, 2))
    return Result(
        losses={"pixel": make_per_image_term(pixel_losses.mean((1, 2)))},
        metrics={"accuracy": make_per_image_term(accuracy)},
        stats=stats,
    )


def freeze_old_parameters(params: Variables, old_class_count: int) -> Variables:
    """Stops the gradient of all parameters except the classifier's columns from `old_class_count` on."""

    def stop_gradient(path: tuple[Any, ...], parameter: Array) -> Array:
        frozen = jax.lax.stop_gradient(parameter)
        if (path[0].key, path[1].key) != ("head", "classifier"):
            return frozen
        return jnp.where(jnp.arange(parameter.shape[-1]) >= old_class_count, parameter, frozen)

    return jax.tree.map_with_path(stop_gradient, params)


def classifier_extension_objective(
    network: SegmentationNetwork, variables: Variables, batch: Batch, keys: Array, *, old_class_count: int
) -> Result:
    """Unbiased cross-entropy in inference mode. With `freeze_old_parameters`, old logits do not change."""
    outputs: Any = network.apply(variables, batch)
    losses = {"pixel": unbiased_cross_entropy(outputs["logits"], batch["mask"], old_class_count)}
    return Result(losses, {}, variables["stats"])
