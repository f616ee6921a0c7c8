"""The validation stage for masks whose class list lacks some classes of the run."""

from data_prep.datasets import validation
from data_prep.datasets.dataset import Dataset
from webseg_jax.stages.context import StageContext


def validate_partial_masks(
    context: StageContext, dataset: Dataset, *, classes: tuple[str, ...], keep_masks: bool
) -> Dataset:
    """Like `validate_images`, but ignores the background pixels, which may show an unlisted class."""
    return validation.validate_dataset(
        context.directory, dataset, classes=classes, keep_masks=keep_masks, ignore_background=True
    )
