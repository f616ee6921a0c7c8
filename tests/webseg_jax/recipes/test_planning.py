import pytest

from webseg_jax import load_config
from webseg_jax.recipes.planning import build_planning_pipeline, list_training_plans


@pytest.mark.parametrize(
    ("name", "expected_objectives"),
    [
        ("fast", {"seed-head": "segmentation"}),
        ("supervised:resnet18", {"train": "segmentation"}),
        ("incremental:15-1", {"step-0": "sigmoid", "discriminator": "classification", "step-1": "wilson"}),
        (
            "incremental:coco-voc",
            {"step-0": "sigmoid", "discriminator": "classification", "step-1": "wilson"},
        ),
    ],
)
def test_list_training_plans_returns_distinct_plans(name, expected_objectives):
    plans = list_training_plans(load_config(name))
    assert {stage: plan.config.train.objective for stage, plan in plans.items()} == expected_objectives


def test_build_planning_pipeline_includes_conditional_stages():
    assert {"web-sec", "grabcut", "web-fcn"} <= build_planning_pipeline(
        load_config("bootstrap")
    ).stages.keys()
