"""The built-in recipes, and the construction of a run's whole stage graph."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

from ml_collections import ConfigDict

from data_prep.errors import UserError, require, require_choice
from webseg_jax.evaluation import evaluator
from webseg_jax.pipeline.graph import Pipeline, Stage, StageInput
from webseg_jax.pipeline.run_inputs import RunInputs
from webseg_jax.pipeline.run_records import PREVIEW_STAGE
from webseg_jax.recipes import ingestion
from webseg_jax.recipes.bootstrap import add_bootstrap_stages
from webseg_jax.recipes.fast import add_fast_stages
from webseg_jax.recipes.incremental import add_incremental_stages
from webseg_jax.recipes.supervised import add_supervised_stages
from webseg_jax.registry import resolve_component
from webseg_jax.segmenter import Segmenter
from webseg_jax.stages.pseudo_labels import predict_preview_masks


class RecipeSpec(NamedTuple):
    function: Callable[[Pipeline, ConfigDict, RunInputs], StageInput[Segmenter]]
    can_extend: bool = False  # Whether it adds classes to `inputs.base_model`.
    accepts_unlabelled: bool = False  # Whether `inputs.datasets` may hold images without tags.
    accepts_masks: bool = False  # Whether it trains on the result of `ingestion.load_true_masks`.


RECIPES: dict[str, RecipeSpec] = {
    "bootstrap": RecipeSpec(add_bootstrap_stages),
    "fast": RecipeSpec(add_fast_stages, can_extend=True, accepts_unlabelled=True, accepts_masks=True),
    "incremental": RecipeSpec(add_incremental_stages, can_extend=True),
    "supervised": RecipeSpec(add_supervised_stages),
}


def resolve_recipe(name: str) -> RecipeSpec:
    """Returns a built-in recipe, or the user's `module:attribute`, a function or a `RecipeSpec`."""
    recipe = resolve_component("recipe", name, RECIPES)
    return recipe if isinstance(recipe, RecipeSpec) else RecipeSpec(recipe)


def build_pipeline(config: ConfigDict, inputs: RunInputs) -> Pipeline:
    """Builds the graph of a run. It reads every config section, so that errors precede any work."""
    require_choice("eval_protocol", config.eval_protocol, evaluator.PROTOCOLS)
    pipeline = Pipeline(config.eval_protocol, inputs.decisions)
    ingestion.add_validation_dataset(pipeline, inputs)
    if inputs.base_model:
        pipeline.add_evaluation_stage("base-model", inputs.base_model)
    recipe = resolve_recipe(config.recipe)
    try:
        pipeline.model = recipe.function(
            pipeline, config, dataclasses.replace(inputs, validation_dataset=None)
        )
    except AttributeError as error:
        if error.args and isinstance(error.args[0], KeyError):  # ConfigDict raises this for a missing key.
            raise UserError(f"the config lacks the key {error.args[0].args[0]}; add it") from error
        raise
    require(pipeline.model is not None, f"the recipe {config.recipe} must return its model")
    _add_preview_stage(pipeline, config)
    return pipeline


def _add_preview_stage(pipeline: Pipeline, config: ConfigDict) -> None:
    """Predicts masks for the report, at a size for which the images' features are already cached."""
    unconditional_nodes = (step.output for step in reversed(pipeline.steps) if not step.conditions)
    previews = [
        (node.training_streams[0], node.training_plan.config.input.size)
        for node in unconditional_nodes
        if isinstance(node, Stage) and node.training_plan
    ]
    if pipeline.validation_dataset is not None:
        previews.insert(0, (pipeline.validation_dataset, config.inference.size))
    if previews:
        dataset, size = previews[0]
        pipeline.add_stage(PREVIEW_STAGE, predict_preview_masks, dataset, pipeline.model, size=size)
