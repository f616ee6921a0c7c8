"""The device programs of a pipeline's stages, as functions and shapes. No weights or images are read.

The programs depend on the target, so call these functions inside `override_target_platform`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from data_prep.datasets.dataset import Dataset, Record
from data_prep.importers import voc
from data_prep.storage.files import Blob
from webseg_jax.engine.device_function import Program
from webseg_jax.engine.input_provider import list_feature_programs
from webseg_jax.fingerprint import compute_fingerprint
from webseg_jax.inference import programs, views
from webseg_jax.models import backbones, pretrained
from webseg_jax.models.network import SegmentationNetwork
from webseg_jax.objectives import resolve_objective
from webseg_jax.pipeline.graph import FunctionCall, Pipeline, Selection, Stage, StageOutput, get_architecture
from webseg_jax.segmenter import Segmenter
from webseg_jax.settings import BackboneSettings, EngineSettings, InferenceSettings
from webseg_jax.stages import cues, discriminator, knn_filter, pseudo_labels, seeds, self_training, training
from webseg_jax.stages.feature_mapping import MapperPrograms

_RECORD_COUNT = 1600  # It sets the size of the features that stay in device memory.
_NEW_CLASS_COUNT = 5  # Added by a stage that extends a model.


def iterate_training_programs(
    pipeline: Pipeline, engine: EngineSettings, mesh: Mesh | AbstractMesh
) -> Iterator[tuple[Stage[Any], Program]]:
    """Yields each distinct training step on `mesh`, with the first stage that runs it."""
    has_seed_stage = any(stage.function is seeds.generate_seed_masks for stage in pipeline.stages.values())
    visited_fingerprints = set()
    for stage in pipeline.stages.values():
        if not stage.training_plan:
            continue
        plan = stage.training_plan
        # An objective with a teacher receives masks only if the recipe generates seeds.
        has_masks = has_seed_stage or not resolve_objective(plan.config.train.objective).needs_teacher
        scale = stage.kwargs["config"].kwargs["projection_scale"]
        # A scale that depends on the data selects one of two programs: without and with synthetic negatives.
        for projection_scale in (0.0, 0.5) if isinstance(scale, StageOutput) else (scale,):
            config = dataclasses.replace(plan.config, projection_scale=projection_scale)
            fingerprint = compute_fingerprint(plan._replace(config=config))
            if fingerprint in visited_fingerprints:
                continue
            visited_fingerprints.add(fingerprint)
            components = _build_training_components(stage, config, engine, has_masks)
            name = "train-step-with-negatives" if projection_scale else "train-step"
            yield stage, Program(name, *components.build_program(mesh))
            if config.train.prelude:
                yield stage, Program(f"{name}-prelude", *components.build_program(mesh, prelude=True))


def iterate_inference_programs(pipeline: Pipeline, memory_bytes: int) -> Iterator[tuple[str, Program]]:
    """Yields (stage name, program) for all that `learn` runs besides training, and then for `predict`.

    `memory_bytes` is the device memory from which the batch sizes follow. Programs may repeat.
    """
    lister = _InferenceProgramLister(memory_bytes)
    for stage in pipeline.stages.values():
        yield from ((stage.name, program) for program in lister.iterate_stage_programs(stage))
    for model in _describe_models(pipeline.model):
        yield from (("predict", program) for program in lister.list_predictor_programs(model, False))


@dataclasses.dataclass(frozen=True)
class _ModelDescription:
    """A `Segmenter` without its weights."""

    network: SegmentationNetwork
    inference: InferenceSettings
    activation: str


class _InferenceProgramLister:
    """Tracing is slow, so each list of programs is returned only for the first stage that requests it."""

    def __init__(self, memory_bytes: int) -> None:
        self._memory_bytes = memory_bytes
        self._visited_calls: set[tuple[Any, ...]] = set()

    def iterate_stage_programs(self, stage: Stage[Any]) -> Iterator[Program]:
        function = stage.function
        if stage.training_plan:
            yield from self._list_feature_programs(
                stage.training_plan.backbone, (stage.training_plan.config.input.size,) * 2
            )
        elif function in (knn_filter.filter_web_images, seeds.generate_seed_masks):
            has_prior = any(argument is not None for argument in stage.args[2:])
            backbone = _get_backbone_settings(stage.args[1])
            size = stage.kwargs["size"]
            yield from self._call_once(list_feature_programs, backbone, (size, size))
            if function is seeds.generate_seed_masks:
                yield from self._call_once(
                    _list_seed_programs, backbone, size, has_prior, stage.kwargs["settings"]
                )
        elif function is self_training.refine_seed_masks:
            for model in _describe_models(stage.args[1]):
                yield self_training.describe_refinement_program(
                    model.network, memory_bytes=self._memory_bytes, **stage.kwargs
                )
        elif function is cues.make_cues:
            yield from self._describe_function(stage.args[1], cues.compute_activation_maps)
            yield from self._describe_function(stage.args[2], cues.compute_gradient_saliency)
        elif function is discriminator.filter_by_domain_score:
            yield from self._describe_function(stage.args[1], discriminator.compute_batch_domain_logits)
        elif function is pseudo_labels.predict_preview_masks:
            size = stage.kwargs["size"]
            yield from self._describe_function(stage.args[1], pseudo_labels.predict_confidence, size)
            yield from self._iterate_mask_programs(stage.args[1])
        elif function is pseudo_labels.predict_pseudo_masks:
            yield from self._iterate_mask_programs(stage.args[1])
        elif stage.scored_name is not None:
            yield from self._iterate_mask_programs(stage.args[0])

    def list_predictor_programs(self, model: _ModelDescription, from_features: bool) -> list[Program]:
        return self._call_once(
            programs.list_predictor_programs,
            model.network,
            model.inference,
            activation=model.activation,
            from_features=from_features,
        )

    def _iterate_mask_programs(self, model_node: Any) -> Iterator[Program]:
        for model in _describe_models(model_node):
            backbone = model.network.backbone_settings
            size_divisor = backbones.build_backbone(backbone).multiple
            for view in views.build_views(model.inference, size_divisor, aspect_index=0):
                yield from self._list_feature_programs(backbone, view.shape)
            yield from self.list_predictor_programs(model, from_features=backbone.frozen)

    def _describe_function(
        self, model_node: Any, function: Callable[..., Any], size: int = 0
    ) -> Iterator[Program]:
        """Yields the program of `function(network, variables, inputs)`, by default at the inference size."""
        name = function.__name__.replace("_", "-")
        for model in _describe_models(model_node):
            yield programs.describe_network_function(
                name, function, model.network, size or model.inference.size, self._memory_bytes
            )

    def _list_feature_programs(self, backbone: BackboneSettings, shape: tuple[int, ...]) -> list[Program]:
        return self._call_once(list_feature_programs, backbone, shape) if backbone.frozen else []

    def _call_once(
        self, list_programs: Callable[..., list[Program]], *args: Any, **kwargs: Any
    ) -> list[Program]:
        call = (list_programs, *args, *kwargs.items())
        if call in self._visited_calls:
            return []
        self._visited_calls.add(call)
        return list_programs(*args, memory_bytes=self._memory_bytes, **kwargs)


def _list_seed_programs(
    backbone: BackboneSettings, size: int, has_prior: bool, settings: seeds.SeedSettings, memory_bytes: int
) -> list[Program]:
    mapper_programs = MapperPrograms(backbone, size, len(voc.CLASSES), has_prior, memory_bytes)
    return mapper_programs.shared_programs + seeds.list_seed_programs(mapper_programs, settings)


def _list_alternatives(node: Any) -> list[Any]:
    """Returns the branches of nested conditional nodes, or `[node]` for any other value."""
    if isinstance(node, Selection):
        return _list_alternatives(node.if_true) + _list_alternatives(node.if_false)
    return [node]


def _describe_models(node: Any) -> list[_ModelDescription]:
    """Returns every model that the graph node `node` can evaluate to."""
    if isinstance(node, Selection):
        return [model for branch in _list_alternatives(node) for model in _describe_models(branch)]
    if isinstance(node, FunctionCall):
        models = _describe_models(node.args[0])
        if node.function is not Segmenter.with_inference:
            return models
        return [_apply_inference_settings(model, *node.args[1:], **node.kwargs) for model in models]
    if not (isinstance(node, Stage) and node.training_plan):
        return []  # The output of a user's own stage is unknown until it runs.
    plan = node.training_plan
    head = dataclasses.replace(plan.config.head, localizer=())
    network = SegmentationNetwork(plan.backbone, head, len(_get_classes(node)))
    activation = resolve_objective(plan.config.train.objective).activation
    if plan.extends_model:
        return [
            _ModelDescription(network, base_model.inference, activation or base_model.activation)
            for base_model in _describe_models(node.args[0])
        ]
    return [
        _ModelDescription(network, InferenceSettings(size=plan.config.input.size), activation or "softmax")
    ]


def _apply_inference_settings(
    model: _ModelDescription, settings: InferenceSettings | None = None, **changes: Any
) -> _ModelDescription:
    return dataclasses.replace(model, inference=dataclasses.replace(settings or model.inference, **changes))


def _get_backbone_settings(weights_node: FunctionCall[Any]) -> BackboneSettings:
    """`weights_node` loads pretrained weights, or takes those of a trained model."""
    source = weights_node.args[0]
    return source if isinstance(source, BackboneSettings) else get_architecture(source)[0]


def _get_classes(stage: Stage[Any]) -> tuple[str, ...]:
    return voc.CLASSES[:2] if stage.function is discriminator.train_discriminator else voc.CLASSES


def _build_training_components(
    stage: Stage[Any], config: training.TrainingConfig, engine: EngineSettings, has_masks: bool
) -> training.TrainingComponents:
    """Builds the stage's components from zero weights, and records that name no file."""
    assert stage.training_plan is not None
    plan = stage.training_plan
    classes = _get_classes(stage)
    create_variables = functools.partial(_create_zeros, pretrained.infer_variable_shapes(plan.backbone))
    initial_model: training.InitialModel = pretrained.BackboneWeights(
        plan.backbone, "zeros", create_variables
    )
    if plan.extends_model:
        base_classes = classes[:-_NEW_CLASS_COUNT]
        base_network = SegmentationNetwork(plan.backbone, config.head, len(base_classes))
        shapes = programs.infer_inference_variables(base_network, (config.input.size,) * 2)
        initial_model = training.build_segmenter(base_classes, initial_model, config, _create_zeros(shapes))
    record = Record(name="", image=Blob(""), tags=classes[1:2], mask=Blob("") if has_masks else None)
    dataset = Dataset(classes, (record,) * (_RECORD_COUNT // plan.stream_count))
    return training.build_training_components((dataset,) * plan.stream_count, initial_model, config, engine)


def _create_zeros(shapes: Any) -> Any:
    return jax.tree.map(lambda leaf: np.zeros(leaf.shape, np.float32), shapes)
