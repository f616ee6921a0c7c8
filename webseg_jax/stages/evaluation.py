"""The stage that scores a model on the validation data."""

from typing import Any

from data_prep.datasets.dataset import Dataset
from webseg_jax.evaluation.evaluator import evaluate_dataset
from webseg_jax.segmenter import Segmenter
from webseg_jax.stages.context import StageContext


def evaluate_stage_model(
    context: StageContext, model: Segmenter, dataset: Dataset, *, protocol: str
) -> dict[str, Any]:
    """Calls `evaluate_dataset` with the run's feature cache."""
    return evaluate_dataset(model, dataset, protocol, context.engine)
