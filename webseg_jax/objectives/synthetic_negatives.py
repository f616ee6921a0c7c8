"""A loss term on synthetic negative features, for datasets whose classes have few negative examples."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from webseg_jax.models.layers import DATA_AXIS
from webseg_jax.models.network import SegmentationNetwork, Variables
from webseg_jax.objectives.base import Batch

_EPSILON = 1e-12


def synthetic_negative_loss(
    network: SegmentationNetwork,
    variables: Variables,
    batch: Batch,
    first_class_index: int,
    projection_scale: float,
) -> tuple[Array, Array]:
    """Returns the per-image (sum, count) of -log(1 - p_c) on synthetic negative features.

    At each position labelled c >= `first_class_index`, the feature's projection on the global batch's mean of
    class c is multiplied by `projection_scale`, and the feature is rescaled to its original norm.
    """
    features: Any = jax.lax.stop_gradient(network.apply(variables, batch, method="get_features"))
    x = features["map"].astype(jnp.float32)
    mask_scale = batch["mask"].shape[1] // x.shape[1]
    labels = batch["mask"][:, mask_scale // 2 :: mask_scale, mask_scale // 2 :: mask_scale]
    class_indices = jnp.arange(network.num_classes)
    is_labelled = (labels[..., None] == class_indices) & (class_indices >= first_class_index)
    one_hot = is_labelled.astype(jnp.float32)

    class_sums = jax.lax.psum(jnp.einsum("b,bhwc,bhwd->cd", batch["weight"], one_hot, x), DATA_AXIS)
    directions = one_hot @ (class_sums * jax.lax.rsqrt(_compute_squared_norm(class_sums) + _EPSILON))
    negatives = x - (1 - projection_scale) * (x * directions).sum(-1, keepdims=True) * directions
    negatives *= jnp.sqrt(_compute_squared_norm(x) / (_compute_squared_norm(negatives) + _EPSILON))

    outputs: Any = network.apply(variables, {"features": features | {"map": negatives}})
    logits = outputs["logits"]
    losses = jax.nn.logsumexp(logits, -1) - jax.nn.logsumexp(logits, -1, where=~is_labelled)
    return losses.sum((1, 2)), jnp.full(len(losses), losses[0].size)


def _compute_squared_norm(x: Array) -> Array:
    return (x**2).sum(-1, keepdims=True)
