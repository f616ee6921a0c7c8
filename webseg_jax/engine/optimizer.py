"""The optax optimizer, with a learning rate and a weight decay for each parameter group."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from webseg_jax.settings import TrainSettings


def compute_learning_rate(settings: TrainSettings, step: Array) -> Array:
    """Returns the backbone's learning rate: a linear warm-up times a decay, which is 1 in the prelude.

    The decay is 0.1^floor(step / decay_every), or (1 - step / steps)^0.9 if `decay_every` is 0.
    """
    if settings.decay_every:
        decay = 0.1 ** (step // settings.decay_every)
    else:
        decay = jnp.maximum(1 - step / settings.steps, 0) ** 0.9
    decay = jnp.where(step < settings.prelude * settings.steps, 1, decay)
    warmup = jnp.minimum((step + 1) / max(settings.warmup * settings.steps, 1), 1)
    return settings.learning_rate * decay * warmup


def build_optimizer(settings: TrainSettings) -> optax.GradientTransformation:
    """Returns the optimizer. The group labels, such as "head kernel", are keys of the stored state."""

    def build_group_optimizer(module: str, kind: str) -> optax.GradientTransformation:
        rate_multiplier = settings.head_rate if module == "head" else 1
        rate_multiplier *= settings.bias_rate if kind == "bias" else 1
        weight_decay = settings.weight_decay if kind == "kernel" or settings.decay_all else 0

        def compute_group_rate(step: Any) -> Array:
            return rate_multiplier * compute_learning_rate(settings, step)

        if settings.optimizer == "adamw":
            return optax.adamw(compute_group_rate, b1=settings.momentum, weight_decay=weight_decay)
        sgd = optax.sgd(compute_group_rate, settings.momentum, nesterov=settings.optimizer == "nesterov")
        return optax.chain(optax.add_decayed_weights(weight_decay), sgd)

    def get_group_label(path: tuple[Any, ...], _parameter: Array) -> str:
        kind = next((suffix for suffix in ("kernel", "bias") if path[-1].key.endswith(suffix)), "other")
        return f"{path[0].key} {kind}"

    optimizers = {
        f"{module} {kind}": build_group_optimizer(module, kind)
        for module in ("backbone", "head")
        for kind in ("kernel", "bias", "other")
    }
    return optax.partition(optimizers, lambda params: jax.tree.map_with_path(get_group_label, params))
