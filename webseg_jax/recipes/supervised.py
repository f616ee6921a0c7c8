"""A network trained on ground-truth masks: the upper bound for the other recipes."""

from ml_collections import ConfigDict

from webseg_jax.pipeline.graph import Pipeline, StageOutput
from webseg_jax.pipeline.run_inputs import RunInputs
from webseg_jax.recipes.common import concatenate_datasets, train_and_evaluate
from webseg_jax.recipes.ingestion import load_training_datasets
from webseg_jax.segmenter import Segmenter


def add_supervised_stages(
    pipeline: Pipeline, config: ConfigDict, inputs: RunInputs
) -> StageOutput[Segmenter]:
    dataset = concatenate_datasets(*load_training_datasets(pipeline, inputs, masks=True))
    return train_and_evaluate(pipeline, "train", dataset, config, config)
