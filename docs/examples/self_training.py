"""Your own recipe: --config.recipe=self_training:add_self_training_stages, run from this directory."""

from data_prep.datasets.dataset import Dataset
from webseg_jax.config import parse_settings
from webseg_jax.recipes.common import concatenate_datasets, resolve_backbone_settings, train_and_evaluate
from webseg_jax.recipes.ingestion import load_training_datasets
from webseg_jax.stages.pseudo_labels import predict_pseudo_masks
from webseg_jax.stages.seeds import SeedSettings, generate_seed_masks


def reject_small_images(context, dataset, *, min_size):
    """A stage function. report.html lists the rejected images with their reasons."""
    records = (
        record if min(record.shape) >= min_size else record.replace(rejection_reason=f"below {min_size} px")
        for record in dataset.records
    )
    return Dataset.from_records(dataset.classes, records)


def add_self_training_stages(pipeline, config, inputs):
    """Trains a teacher on seed masks, and then a student on the teacher's predictions."""
    images = concatenate_datasets(*load_training_datasets(pipeline, inputs))
    images = pipeline.add_stage("size-filter", reject_small_images, images, min_size=32)
    backbone = pipeline.load_backbone(resolve_backbone_settings(config, config))
    seed_settings = parse_settings(SeedSettings, config.seeds)
    seeds = pipeline.add_stage(
        "seeds", generate_seed_masks, images, backbone, size=config.input.size, settings=seed_settings
    )
    teacher = train_and_evaluate(pipeline, "teacher", seeds, config, config)
    masks = pipeline.add_stage("pseudo-masks", predict_pseudo_masks, images, teacher, tagged=True)
    return train_and_evaluate(pipeline, "student", masks, config, config)
