"""The training stage: any network and objective, from pretrained weights or from an earlier model."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.sharding import AbstractMesh, Mesh
from ml_collections import ConfigDict

from data_prep.datasets.dataset import Dataset
from data_prep.execution.progress import logger
from webseg_jax.config import parse_settings
from webseg_jax.engine import devices, train_loop, tuning
from webseg_jax.engine.input_pipeline import TrainLoader
from webseg_jax.engine.input_provider import InputProvider
from webseg_jax.engine.train_step import TrainState, TrainStep
from webseg_jax.fingerprint import compute_fingerprint, hash_plugin_source
from webseg_jax.models.heads import HEADS, POINTWISE_HEADS
from webseg_jax.models.network import (
    SegmentationNetwork,
    Variables,
    initialize_head,
    merge_variables,
    select_variables,
)
from webseg_jax.models.pretrained import BackboneWeights
from webseg_jax.objectives import bind_objective, check_loss_config, resolve_objective
from webseg_jax.objectives.base import Batch
from webseg_jax.objectives.wilson import TEACHER_KEY
from webseg_jax.ops.platform import KernelChoices
from webseg_jax.registry import resolve_component
from webseg_jax.segmenter import Segmenter
from webseg_jax.settings import EngineSettings, HeadSettings, InferenceSettings, InputSettings, TrainSettings
from webseg_jax.stages.context import StageContext

InitialModel = BackboneWeights | Segmenter  # A backbone that gets a new head, or a model that gains classes.
_TRAINING_ONLY_MODULES = {TEACHER_KEY, "localizer"}


@dataclasses.dataclass(frozen=True)
class TrainingConfig:
    """The settings that a training stage reads from a config."""

    head: HeadSettings
    input: InputSettings
    train: TrainSettings
    loss_config: dict[str, Any]  # The config's `loss` section.
    projection_scale: float = 0.0  # Of the synthetic negative loss; 0 disables that term.

    @classmethod
    def from_config(
        cls, section: ConfigDict, config: ConfigDict, head: HeadSettings | None = None
    ) -> "TrainingConfig":
        """Reads `head`, `input`, `train` and `loss` from `section`, and `seed` and `batch_size` of `config`.

        The argument `head` replaces the section's own.
        """
        head = head or parse_settings(HeadSettings, section.head)
        train = dataclasses.replace(parse_settings(TrainSettings, section.train), seed=config.seed)
        loss_config = ConfigDict(section.get("loss", {})).to_dict()
        resolve_component("head", head.name, HEADS)
        check_loss_config(train.objective, loss_config)
        return cls(
            head=head,
            input=parse_settings(InputSettings, section.input),
            train=train.scale_to_batch_size(config.batch_size),
            loss_config=loss_config,
        )

    @property
    def fingerprint(self) -> str:
        plugin_digests = [hash_plugin_source(name) for name in (self.train.objective, self.head.name)]
        return compute_fingerprint([dataclasses.asdict(self), *plugin_digests])


class TrainingComponents(NamedTuple):
    step: TrainStep
    variables: Variables  # The initial variables, without those of a frozen backbone.
    loader: TrainLoader

    def build_program(
        self, mesh: Mesh | AbstractMesh, prelude: bool = False
    ) -> tuple[Any, tuple[TrainState, Batch]]:
        """Returns the jitted step for `mesh`, whose devices need not be present, and abstract arguments."""
        step = TrainStep(
            self.step.objective, self.step.settings, mesh, kernel_choices=self.step.kernel_choices
        )
        arguments = step.describe_state(self.variables), self.loader.describe_batch(mesh)
        return step.build_step_function(prelude), arguments


def build_training_components(
    streams: tuple[Dataset, ...],
    initial_model: InitialModel,
    config: TrainingConfig,
    engine: EngineSettings,
    kernel_choices: KernelChoices | None = None,
) -> TrainingComponents:
    """Builds the step, the initial variables and the loader, without reading any image.

    With two streams, each fills half of a batch. `kernel_choices` defaults to the result of `bench --tune`.
    """
    mesh = devices.make_mesh()
    streams = tuple(stream for stream in streams if stream)
    base_model = initial_model if isinstance(initial_model, Segmenter) else None
    backbone = _get_backbone_weights(initial_model)
    epoch_length = len(streams) * max(map(len, streams))
    min_step_count = math.ceil(config.train.epochs * epoch_length / config.train.batch_size)
    settings = dataclasses.replace(config.train, steps=max(config.train.steps, min_step_count))
    if 2 * settings.batch_size // settings.accumulate < mesh.size:
        logger.warning(
            f"with batch_size {settings.batch_size}, most of the {mesh.size} devices get only padding; "
            f"use --config pod:{mesh.size},CONFIG"
        )

    network = SegmentationNetwork(backbone.settings, config.head, len(streams[0].classes), engine.remat)
    variables = initialize_head(network, config.input.size, settings.seed)
    if not backbone.settings.frozen:
        variables = merge_variables(backbone.variables, variables)
    if base_model:
        variables = _copy_base_variables(base_model.variables, variables)
        if resolve_objective(settings.objective).needs_teacher:
            teacher = base_model.variables
            if backbone.settings.frozen:
                teacher = select_variables(teacher, "head")
            variables.setdefault("stats", {})[TEACHER_KEY] = teacher
    objective = bind_objective(
        settings.objective,
        network,
        config.loss_config,
        old_class_count=len(base_model.classes) if base_model else 0,
        teacher_activation=base_model.activation if base_model else "sigmoid",
        projection_scale=config.projection_scale,
        position_stride=config.input.position_stride if _is_pointwise(network, config) else 1,
    )

    kernel_choices = kernel_choices or tuning.load_shared_choices(backbone.settings, settings.objective)
    engine = dataclasses.replace(
        engine, steps_per_dispatch=engine.steps_per_dispatch or kernel_choices.steps_per_dispatch
    )
    step = TrainStep(objective, settings, mesh, engine.parallel, kernel_choices)
    loader = TrainLoader(streams, InputProvider(backbone, engine), config.input, settings, mesh.size, engine)
    return TrainingComponents(step, variables, loader)


def _is_pointwise(network: SegmentationNetwork, config: TrainingConfig) -> bool:
    """Returns whether the loss at a position depends only on that position's stored feature."""
    head = config.head
    has_pointwise_head = head.name in POINTWISE_HEADS and not (head.global_width or head.localizer)
    has_pixel_loss = config.train.objective in ("segmentation", "graft") and config.input.mask_scale == 1
    return network.backbone_settings.frozen and has_pointwise_head and has_pixel_loss


def build_segmenter(
    classes: tuple[str, ...],
    initial_model: InitialModel,
    config: TrainingConfig,
    trained_variables: Variables,
) -> Segmenter:
    """Returns the trained model, without the teacher and the localizer."""
    inference_variables = unflatten_dict(
        {
            path: leaf
            for path, leaf in flatten_dict(trained_variables).items()
            if _TRAINING_ONLY_MODULES.isdisjoint(path)
        }
    )
    backbone = _get_backbone_weights(initial_model)
    if isinstance(initial_model, Segmenter):
        inference = initial_model.inference
        default_activation = initial_model.activation
    else:
        inference = InferenceSettings(size=config.input.size)
        default_activation = "softmax"
    return Segmenter.from_variables(
        classes,
        backbone,
        dataclasses.replace(config.head, localizer=()),
        inference,
        merge_variables(backbone.variables, inference_variables),
        resolve_objective(config.train.objective).activation or default_activation,
    )


def train_network(
    context: StageContext,
    initial_model: InitialModel,
    *streams: Dataset,
    config: TrainingConfig,
) -> Segmenter:
    """The stage function. It resumes from a checkpoint in `context.directory`, if there is one."""
    variables = train_variables(context, initial_model, streams, config)
    return build_segmenter(streams[0].classes, initial_model, config, variables)


def train_variables(
    context: StageContext, initial_model: InitialModel, streams: tuple[Dataset, ...], config: TrainingConfig
) -> Variables:
    components = build_training_components(streams, initial_model, config, context.engine)
    return train_loop.run_train_loop(*components, context.directory, context.engine, context.name)


def _get_backbone_weights(initial_model: InitialModel) -> BackboneWeights:
    return initial_model.backbone_weights if isinstance(initial_model, Segmenter) else initial_model


def _copy_base_variables(base_variables: Variables, initial_variables: Variables) -> Variables:
    """Overwrites `initial_variables` with `base_variables`. A classifier keeps its new classes' columns."""
    base_leaves = flatten_dict(base_variables)
    leaves = flatten_dict(jax.device_get(initial_variables))
    for path in leaves.keys() & base_leaves.keys():
        new_columns = leaves[path][..., base_leaves[path].shape[-1] :]
        leaves[path] = np.concatenate([base_leaves[path], new_columns], -1)
    return unflatten_dict(leaves)
