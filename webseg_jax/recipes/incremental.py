"""Liu et al. 2024, "Learning from the Web": WILSON, with new classes and replay from the web."""

import dataclasses
import itertools
from collections.abc import Sequence

from ml_collections import ConfigDict

from data_prep.datasets.class_names import build_class_list
from data_prep.datasets.dataset import Dataset
from webseg_jax.config import parse_settings
from webseg_jax.pipeline.graph import Pipeline, StageInput, StageOutput, apply_function
from webseg_jax.pipeline.run_inputs import RunInputs
from webseg_jax.recipes import ingestion
from webseg_jax.recipes.common import (
    concatenate_datasets,
    resolve_backbone_settings,
    train_and_evaluate,
    train_extended_model,
)
from webseg_jax.recipes.incremental_protocol import IncrementalProtocol
from webseg_jax.recipes.replay_memory import ReplayMemory, add_caption_stage
from webseg_jax.segmenter import Segmenter
from webseg_jax.stages.discriminator import DiscriminatorSettings, filter_by_domain_score, train_discriminator
from webseg_jax.stages.replay import assign_tags_from_captions
from webseg_jax.stages.seeds import SeedSettings, generate_seed_masks
from webseg_jax.stages.training import TrainingConfig


def add_incremental_stages(
    pipeline: Pipeline, config: ConfigDict, inputs: RunInputs
) -> StageOutput[Segmenter]:
    protocol = IncrementalProtocol.from_config(config, inputs)
    memory = ReplayMemory(pipeline, config, inputs)
    tasks = pipeline.tasks = protocol.tasks
    masked_dataset, tagged_dataset = protocol.load_datasets(pipeline, inputs)

    # Step 0 trains on masks, unless a model is being extended.
    model: StageInput[Segmenter]
    discriminator = None
    step_datasets = []
    if masked_dataset is None:
        assert inputs.base_model is not None
        model = inputs.base_model
    else:
        step_datasets.append(masked_dataset.map(protocol.select_step_images, 0))
        first_dataset = ingestion.add_validation_stage(
            pipeline, "step-0-data", step_datasets[0], build_class_list(tasks[0]), keep_masks=True
        )
        model = train_and_evaluate(pipeline, "step-0", first_dataset, config, config.first)
        if protocol.from_web and protocol.uses_discriminator:
            web = tagged_dataset.map(Dataset.filter_by_tags, tasks[0])
            discriminator = _train_discriminator(pipeline, config, first_dataset, web)

    for step, new_classes in enumerate(tasks[1:], 1):
        old_classes = list(itertools.chain(*tasks[:step]))
        classes = build_class_list([*old_classes, *new_classes])
        images = tagged_dataset.map(protocol.select_step_images, step)
        images = images.map(Dataset.restrict_tags, classes if config.new.old_tags else new_classes)
        if discriminator is not None:
            images = _filter_by_domain(pipeline, f"domain-filter-{step}", config, images, discriminator)
        if protocol.from_web and config.new.caption_tags:
            images = add_caption_stage(pipeline, f"web-captions-{step}", images, config, inputs)
            images = pipeline.add_stage(
                f"tags-{step}", assign_tags_from_captions, images, queries=inputs.get_queries(classes[1:])
            )
        if step_datasets:
            memory.add_captions(step - 1, step_datasets[-1], tasks[step - 1], len(old_classes))
        replayed = memory.build_replay_dataset(f"replay-{step}", old_classes, new_classes, step_datasets)
        base_images = memory.load_base_model_images(f"replay-{step}", concatenate_datasets(images, replayed))
        if base_images is not None:
            replayed = concatenate_datasets(replayed, base_images)
        streams = [
            stream.map(Dataset.with_classes, classes) for stream in (images, replayed) if stream is not None
        ]
        if config.new.seeds:
            streams = _add_seed_masks(pipeline, f"seeds-{step}", config, streams, model)
        model = train_extended_model(pipeline, f"step-{step}", model, streams, config, config.later)
        step_datasets.append(images)

    if not config.replay.export:
        return apply_function(dataclasses.replace, model, replay_captions=())
    memory.add_captions(len(tasks) - 1, step_datasets[-1], tasks[-1], sum(map(len, tasks)))
    return apply_function(dataclasses.replace, model, replay_captions=memory.captions)


def _add_seed_masks(
    pipeline: Pipeline,
    name: str,
    config: ConfigDict,
    streams: Sequence[StageOutput[Dataset]],
    model: StageInput[Segmenter],
) -> list[StageOutput[Dataset]]:
    """Returns `streams` with the default recipe's seed masks, which supervise the localizer."""
    seeds = pipeline.add_stage(
        name,
        generate_seed_masks,
        concatenate_datasets(*streams),
        apply_function(lambda segmenter: segmenter.backbone_weights, model),
        size=config.later.input.size,
        settings=parse_settings(SeedSettings, config.seeds),
    )
    partitions = apply_function(lambda *datasets: datasets, *streams)
    return [seeds.map(Dataset.slice_partition, index, partitions) for index in range(len(streams))]


def _train_discriminator(
    pipeline: Pipeline, config: ConfigDict, target: StageOutput[Dataset], web: StageOutput[Dataset]
) -> StageOutput[Segmenter]:
    section = config.discriminator
    return pipeline.add_training_stage(
        "discriminator",
        resolve_backbone_settings(config, section),
        [target, web],
        TrainingConfig.from_config(section, config),
        function=train_discriminator,
        settings=parse_settings(DiscriminatorSettings, section.selection),
    )


def _filter_by_domain(
    pipeline: Pipeline,
    name: str,
    config: ConfigDict,
    web: StageOutput[Dataset],
    discriminator: StageOutput[Segmenter],
) -> StageOutput[Dataset]:
    section = config.discriminator
    return pipeline.add_stage(
        name,
        filter_by_domain_score,
        web,
        discriminator,
        view=TrainingConfig.from_config(section, config).input.fixed_views[0],
        settings=parse_settings(DiscriminatorSettings, section.selection),
    )
