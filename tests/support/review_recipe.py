"""A short recipe that uses every review decision, and whose filter has a known result."""

import numpy as np

from data_prep.datasets.dataset import Dataset
from data_prep.datasets.shards import relabel_dataset
from data_prep.imaging.masks import encode_mask
from webseg_jax.recipes import ingestion
from webseg_jax.recipes.common import concatenate_datasets, train_and_evaluate
from webseg_jax.recipes.table import RecipeSpec

REJECTION_REASON = "its number is 4"


def reject_by_name(context, dataset):
    records = (
        record.replace(rejection_reason=REJECTION_REASON * record.name.endswith("4.jpg"))
        for record in dataset.records
    )
    return Dataset.from_records(dataset.classes, records)


def add_rejected_as_negatives(dataset):
    negatives = (record.replace(tags=(), rejection_reason="") for record in dataset.rejected_records)
    return Dataset(dataset.classes, (*dataset.records, *negatives))


def fill_masks(context, dataset):
    def label_record(record):
        class_index = max(dataset.get_class_indices(record.tags), default=0)
        return record, encode_mask(np.full(record.shape, class_index, np.uint8))

    return relabel_dataset(dataset, context.directory, lambda records: map(label_record, records), "masks")


def add_stages(pipeline, config, inputs):
    images = concatenate_datasets(*ingestion.load_training_datasets(pipeline, inputs))
    true_masks = ingestion.load_true_masks(pipeline, inputs)
    images = ingestion.apply_restorations(pipeline.add_stage("filter", reject_by_name, images), inputs)
    images = images.map(add_rejected_as_negatives)
    masks = concatenate_datasets(pipeline.add_stage("fill", fill_masks, images), true_masks)
    return train_and_evaluate(pipeline, "head", masks, config, config)


recipe = RecipeSpec(add_stages, can_extend=True, accepts_masks=True)
