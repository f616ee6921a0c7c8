"""The default recipe: filter the web images, make seed masks, refine them, and train a light head."""

import dataclasses
import operator
from typing import Any

from ml_collections import ConfigDict

from data_prep.datasets.dataset import Dataset
from data_prep.errors import require
from webseg_jax.config import parse_settings
from webseg_jax.pipeline.graph import Pipeline, StageOutput, apply_function
from webseg_jax.pipeline.run_inputs import RunInputs
from webseg_jax.recipes.common import (
    concatenate_datasets,
    resolve_backbone_settings,
    train_and_evaluate,
    train_extended_model,
    train_model,
)
from webseg_jax.recipes.ingestion import apply_restorations, load_training_datasets, load_true_masks
from webseg_jax.recipes.negatives import load_negative_images
from webseg_jax.recipes.replay_memory import ReplayMemory
from webseg_jax.segmenter import Segmenter
from webseg_jax.stages.calibration import CalibrationSettings, train_calibrated_network
from webseg_jax.stages.class_detection import TagPredictionSettings
from webseg_jax.stages.knn_filter import KnnFilterSettings, filter_web_images
from webseg_jax.stages.pseudo_labels import predict_pseudo_masks
from webseg_jax.stages.seeds import SeedSettings, generate_seed_masks, require_detected_classes
from webseg_jax.stages.self_training import SelfTrainingSettings, refine_seed_masks
from webseg_jax.stages.text_prior import PriorSettings, TextPrior

_MAX_TRUE_MASK_REPEATS = 8


def add_fast_stages(pipeline: Pipeline, config: ConfigDict, inputs: RunInputs) -> StageOutput[Segmenter]:
    require(
        not (inputs.base_model and "student" in config), "extend trains no student; leave out fast's ResNet"
    )
    size = config.input.size
    threshold = config.strangers.class_count_threshold
    self_training = parse_settings(SelfTrainingSettings, config.self_training)
    calibration = parse_settings(CalibrationSettings, config.calibration)
    prior = None
    if (prior_settings := parse_settings(PriorSettings, config.prior)).enabled:
        prior = apply_function(
            TextPrior, prior_settings, list(inputs.get_queries(inputs.classes[1:]).values())
        )

    images = _add_image_stages(pipeline, config, inputs, prior)
    true_masks = load_true_masks(pipeline, inputs)
    weak_masks = None
    if images is not None:
        weak_masks = pipeline.add_stage(
            "seeds",
            generate_seed_masks,
            images,
            pipeline.load_backbone(resolve_backbone_settings(config, config.guide)),
            prior,
            size=size,
            settings=parse_settings(SeedSettings, config.seeds),
            tag_settings=parse_settings(TagPredictionSettings, config.guess),
            class_count_threshold=threshold,
        )
    masks = apply_function(combine_masks, weak_masks, true_masks)
    pipeline.add_check(require_detected_classes, masks, list(inputs.queries))
    scarcity = masks.map(Dataset.compute_negative_scarcity, threshold)
    options: dict[str, Any] = {
        "projection_scale": scarcity.map(operator.mul, config.strangers.projection_scale)
    }
    if inputs.base_model:
        return train_extended_model(
            pipeline, "classifier-extension", inputs.base_model, [masks], config, config.graft, **options
        )

    options["function"] = train_calibrated_network
    if weak_masks is not None and self_training.enabled:
        without_bias = dataclasses.replace(calibration, foreground_bias=0.0)  # No CRF shrinks its maps.
        teacher = train_model(
            pipeline, "seed-head", masks, config, config, calibration=without_bias, **options
        )
        weak_masks = pipeline.add_stage(
            "refined-masks", refine_seed_masks, weak_masks, teacher, size=size, settings=self_training
        )
        masks = apply_function(combine_masks, weak_masks, true_masks)
    model = train_and_evaluate(pipeline, "head", masks, config, config, calibration=calibration, **options)

    if "student" in config:
        if weak_masks is not None:
            teacher = model.map(Segmenter.with_inference, size=size)  # Its features are cached at this size.
            weak_masks = pipeline.add_stage(
                "distillation-masks", predict_pseudo_masks, weak_masks, teacher, tagged=True
            )
        masks = apply_function(combine_masks, weak_masks, true_masks)
        model = train_and_evaluate(pipeline, "student", masks, config, config.student)
    return model


def combine_masks(weak_masks: Dataset | None, true_masks: Dataset | None) -> Dataset:
    """A true mask replaces its image's weak one. True masks are repeated, up to about half of the result."""
    if not (weak_masks and true_masks):
        return weak_masks or true_masks or Dataset((), ())
    digests = {record.digest for record in true_masks.records}
    weak_records = tuple(record for record in weak_masks.records if record.digest not in digests)
    repeat_count = min(max(round(len(weak_records) / len(true_masks)), 1), _MAX_TRUE_MASK_REPEATS)
    return Dataset(weak_masks.classes, weak_records + true_masks.records * repeat_count)


def _add_image_stages(
    pipeline: Pipeline, config: ConfigDict, inputs: RunInputs, prior: StageOutput[TextPrior] | None
) -> StageOutput[Dataset] | None:
    """Returns the images to label weakly, or None if the run has no input besides --masks."""
    filter_settings = parse_settings(KnnFilterSettings, config.filter)
    negative_image_count = config.strangers.image_count
    target, web = load_training_datasets(pipeline, inputs)
    negatives = []
    if inputs.base_model:
        old_classes = inputs.base_model.classes[1:]
        pipeline.tasks = [old_classes, tuple(inputs.queries)]
        memory = ReplayMemory(pipeline, config, inputs)
        replayed = memory.build_replay_dataset("replay", old_classes, tuple(inputs.queries))
        web = web if replayed is None else concatenate_datasets(web, replayed)
        known_images = concatenate_datasets(Dataset(inputs.classes, ()), target, web)
        negatives.append(memory.load_base_model_images("replay", known_images))
    if web is not None:
        backbone = pipeline.load_backbone(resolve_backbone_settings(config, config))
        filtered = pipeline.add_stage(
            "filter",
            filter_web_images,
            web,
            backbone,
            prior,
            size=config.input.size,
            settings=filter_settings,
        )
        web = apply_restorations(filtered, inputs)
        if len(inputs.classes) <= config.strangers.class_count_threshold and not inputs.base_model:
            negatives.append(load_negative_images(pipeline, inputs, negative_image_count))
            if prior is not None:
                negatives.append(web.map(_discard_rejected_tags))
    datasets = [dataset for dataset in (target, web, *negatives) if dataset is not None]
    return concatenate_datasets(*datasets) if datasets else None


def _discard_rejected_tags(filtered: Dataset) -> Dataset:
    """Returns the wrong search results as unlabelled images. They are hard negatives for the other images."""
    records = (record.replace(tags=None, rejection_reason="") for record in filtered.rejected_records)
    return Dataset(filtered.classes, tuple(records))
