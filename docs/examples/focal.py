"""Your own objective: --config.train.objective=focal:focal, run from this directory."""

import jax
import jax.numpy as jnp

from webseg_jax.objectives.base import Result, forward


def focal(network, variables, batch, keys):
    """Focal loss, -(1 - p)^2 log p, which down-weights well-classified pixels (Lin et al. 2017)."""
    outputs, stats = forward(network, variables, batch, keys)
    mask = batch["mask"]
    logits = outputs["logits"]
    log_p = jax.nn.log_softmax(jax.image.resize(logits, (*mask.shape, logits.shape[-1]), "linear"))
    one_hot = mask[..., None] == jnp.arange(logits.shape[-1])  # Void, 255, matches no class.
    losses = -(one_hot * (1 - jnp.exp(log_p)) ** 2 * log_p)
    # Each term is a (sum, count) for each example. The trainer sums both over all devices, then divides.
    return Result({"focal": (losses.sum((1, 2, 3)), one_hot.sum((1, 2, 3)))}, {}, stats)
