"""Training stages built from config sections, and operations on dataset nodes."""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

from ml_collections import ConfigDict

from data_prep.datasets.dataset import Dataset
from webseg_jax.config import parse_settings
from webseg_jax.pipeline.graph import Pipeline, StageInput, StageOutput, apply_function, get_architecture
from webseg_jax.segmenter import Segmenter
from webseg_jax.settings import BackboneSettings, InferenceSettings
from webseg_jax.stages.training import TrainingConfig


def resolve_backbone_settings(config: ConfigDict, section: ConfigDict) -> BackboneSettings:
    """Returns `config.backbone`, overridden by the keys of `section.backbone`."""
    return parse_settings(BackboneSettings, {**config.backbone, **section.get("backbone", {})})


def train_model(
    pipeline: Pipeline,
    name: str,
    dataset: StageOutput[Dataset],
    config: ConfigDict,
    section: ConfigDict,
    **options: Any,
) -> StageOutput[Segmenter]:
    """Adds a stage that trains a new head, with the `head`, `input`, `train` and `loss` of `section`.

    `options` are those of `Pipeline.add_training_stage`.
    """
    return pipeline.add_training_stage(
        name,
        resolve_backbone_settings(config, section),
        [dataset],
        TrainingConfig.from_config(section, config),
        **options,
    )


def train_and_evaluate(
    pipeline: Pipeline,
    name: str,
    dataset: StageOutput[Dataset],
    config: ConfigDict,
    section: ConfigDict,
    **options: Any,
) -> StageOutput[Segmenter]:
    """Like `train_model`, but also applies the config's inference settings and adds an evaluation stage."""
    model = train_model(pipeline, name, dataset, config, section, **options)
    model = with_inference_section(model, section.get("inference", config.inference))
    pipeline.add_evaluation_stage(name, model)
    return model


def train_extended_model(
    pipeline: Pipeline,
    name: str,
    base_model: StageInput[Segmenter],
    streams: Sequence[StageOutput[Dataset]],
    config: ConfigDict,
    section: ConfigDict,
    **options: Any,
) -> StageOutput[Segmenter]:
    """Like `train_and_evaluate`, but adds classes to `base_model`, whose other settings are kept."""
    backbone, head = get_architecture(base_model)
    head = dataclasses.replace(head, localizer=tuple(section.get("localizer", ())))
    model = pipeline.add_training_stage(
        name,
        backbone,
        streams,
        TrainingConfig.from_config(section, config, head),
        base_model=base_model,
        **options,
    )
    pipeline.add_evaluation_stage(name, model)
    return model


def with_inference_section(model: StageOutput[Segmenter], section: ConfigDict) -> StageOutput[Segmenter]:
    return model.map(Segmenter.with_inference, parse_settings(InferenceSettings, section))


def concatenate_datasets(*datasets: StageInput[Dataset] | None) -> StageOutput[Dataset]:
    """Returns the node that concatenates the arguments that are not None. They must have the same classes."""
    return apply_function(_add_datasets, *(dataset for dataset in datasets if dataset is not None))


def _add_datasets(*datasets: Dataset) -> Dataset:
    return functools.reduce(operator.add, datasets)
