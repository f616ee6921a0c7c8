"""The interface of an objective: its arguments, its result and its declaration."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from webseg_jax.models.heads import Outputs
from webseg_jax.models.layers import TrainingContext
from webseg_jax.models.network import SegmentationNetwork, Variables

# `image` uint8 [B, S, S, 3], or `features` of a frozen backbone;
# `tags` bool [B, C], in which background is always true;
# `mask` uint8 [B, M, M], if the dataset has masks;
# `weight` [B], 0 for padding examples;
# `second` bool [B], true for examples of the second data stream.
Batch = dict[str, Any]
# Name -> (sum [B], count [B]). The training step sums each over the global batch, and then divides.
LossTerms = dict[str, tuple[Array, Array]]


class Result(NamedTuple):
    losses: LossTerms
    metrics: LossTerms
    stats: Variables  # The updated batch norm statistics.


# (network, variables, batch, keys [B]) -> Result. It also receives each of these keyword arguments that it
# declares: `settings`, `old_class_count`, `teacher_activation` and `prelude`.
Objective = Callable[..., Result]


@dataclasses.dataclass(frozen=True)
class ObjectiveSpec:
    """An objective and its requirements.

    Attributes:
        function: The objective.
        activation: "softmax" or "sigmoid", which the trained model applies to its logits. With None, an
            extended model keeps its activation, and a new model uses softmax.
        needs_teacher: Whether the variables of the model being extended are stored in the "stats" collection.
        settings_class: A dataclass for the config's `loss` section, passed to `function` as `settings`.
        freeze_parameters: (params, old_class_count) -> params, with the gradient stopped for those that
            no loss term may train.
    """

    function: Objective
    activation: str | None = None
    needs_teacher: bool = False
    settings_class: type | None = None
    freeze_parameters: Callable[[Variables, int], Variables] | None = None


def forward(
    network: SegmentationNetwork, variables: Variables, batch: Batch, keys: Array
) -> tuple[Outputs, Variables]:
    """Applies `network` in training mode. Returns its outputs and the updated batch norm statistics."""
    training = TrainingContext(dropout_keys=keys, example_weights=batch["weight"])
    outputs, updated_variables = network.apply(variables, batch, training, mutable=["stats"])
    return outputs, updated_variables.get("stats", {})


def make_per_image_term(values: Array) -> tuple[Array, Array]:
    """Returns the (sum, count) term whose value is the batch mean of `values` [B]."""
    return values, jnp.ones_like(values)
