"""The stage that decodes every image and mask before training."""

from data_prep.datasets import validation
from data_prep.datasets.dataset import Dataset
from webseg_jax.stages.context import StageContext


def validate_images(
    context: StageContext, dataset: Dataset, *, classes: tuple[str, ...], keep_masks: bool
) -> Dataset:
    """Rejects unreadable images, and converts tags and masks to `classes`."""
    return validation.validate_dataset(context.directory, dataset, classes=classes, keep_masks=keep_masks)
