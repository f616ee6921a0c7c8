"""Objectives: pure functions from variables, a batch and keys to loss terms, metrics and statistics."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from jax import Array

from data_prep.errors import format_suggestion, require
from webseg_jax.config import parse_settings
from webseg_jax.models.network import SegmentationNetwork, Variables
from webseg_jax.objectives import segmentation
from webseg_jax.objectives.base import Batch, Objective, ObjectiveSpec, Result
from webseg_jax.objectives.classification import classification_objective
from webseg_jax.objectives.sec import SecSettings, sec_objective
from webseg_jax.objectives.subsampling import subsample_positions
from webseg_jax.objectives.synthetic_negatives import synthetic_negative_loss
from webseg_jax.objectives.wilson import WilsonSettings, wilson_objective
from webseg_jax.registry import resolve_component

OBJECTIVES: dict[str, ObjectiveSpec] = {
    "classification": ObjectiveSpec(classification_objective),
    "sec": ObjectiveSpec(sec_objective, settings_class=SecSettings),
    "segmentation": ObjectiveSpec(
        segmentation.segmentation_objective, settings_class=segmentation.SegmentationSettings
    ),
    "sigmoid": ObjectiveSpec(segmentation.sigmoid_objective, activation="sigmoid"),
    "wilson": ObjectiveSpec(
        wilson_objective, activation="sigmoid", needs_teacher=True, settings_class=WilsonSettings
    ),
    "graft": ObjectiveSpec(
        segmentation.classifier_extension_objective, freeze_parameters=segmentation.freeze_old_parameters
    ),
}


def resolve_objective(name: str) -> ObjectiveSpec:
    """Returns a built-in objective, or the user's `module:attribute`, a function or an `ObjectiveSpec`."""
    objective = resolve_component("objective", name, OBJECTIVES)
    return objective if isinstance(objective, ObjectiveSpec) else ObjectiveSpec(objective)


def check_loss_config(name: str, loss_config: Mapping[str, Any]) -> None:
    """Raises a UserError if the config's `loss` section is invalid for the objective `name`."""
    _parse_loss_config(resolve_objective(name), loss_config)


def bind_objective(
    name: str,
    network: SegmentationNetwork,
    loss_config: Mapping[str, Any] | None = None,
    *,
    old_class_count: int = 0,
    teacher_activation: str = "sigmoid",
    projection_scale: float = 0.0,
    position_stride: int = 1,
) -> Callable[..., Result]:
    """Returns the objective `name` as a function of (variables, batch, keys, prelude=False).

    Args:
        name: A key of `OBJECTIVES`, or `module:attribute`.
        network: The network to train.
        loss_config: The config's `loss` section.
        old_class_count: The number of classes, with background, of the model being extended; 0 if none is.
        teacher_activation: The activation of that model.
        projection_scale: If it is not 0, `synthetic_negative_loss` is added for the new classes.
        position_stride: If it is above 1, the objective gets the batch of `subsample_positions`.
    """
    spec = resolve_objective(name)
    arguments = {
        "old_class_count": old_class_count,
        "teacher_activation": teacher_activation,
        **_parse_loss_config(spec, loss_config or {}),
    }

    def compute_loss_terms(variables: Variables, batch: Batch, keys: Array, prelude: bool = False) -> Result:
        if position_stride > 1:
            batch = subsample_positions(batch, keys, position_stride)
        if spec.freeze_parameters:
            variables = variables | {"params": spec.freeze_parameters(variables["params"], old_class_count)}
        declared_arguments = _select_declared_arguments(spec.function, arguments | {"prelude": prelude})
        result = spec.function(network, variables, batch, keys, **declared_arguments)
        if not projection_scale:
            return result
        negative_term = synthetic_negative_loss(
            network,
            variables | {"stats": result.stats},
            batch,
            first_class_index=max(old_class_count, 1),
            projection_scale=projection_scale,
        )
        return result._replace(losses={**result.losses, "strangers": negative_term})

    return compute_loss_terms


def _parse_loss_config(spec: ObjectiveSpec, loss_config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keyword arguments for a `loss` section: `settings`, or without a class, its own keys.

    A config keeps its `loss` section when `train.objective` is overridden, so the keys of the other
    built-in objectives are ignored.
    """
    if spec.settings_class:
        values = _select_declared_arguments(spec.settings_class, loss_config)
    else:
        values = _select_declared_arguments(spec.function, loss_config)
    built_in_keys = [
        field.name
        for built_in in OBJECTIVES.values()
        if built_in.settings_class
        for field in dataclasses.fields(built_in.settings_class)
    ]
    for key in loss_config:
        require(
            key in values or key in built_in_keys,
            f"the objective has no setting loss.{key}; {format_suggestion(key, built_in_keys)}",
        )
    return {"settings": parse_settings(spec.settings_class, values)} if spec.settings_class else values


def _select_declared_arguments(function: Objective | type, arguments: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in arguments.items() if name in parameters}
