"""The plugins in docs/examples."""

import pytest

import webseg_jax
from data_prep.storage import files
from tests import tiny

PARTIAL_BACKBONE_SOURCE = """
import functools
from tests import tiny
backbone = functools.partial(tiny.backbone)
"""


@pytest.fixture(autouse=True)
def importable_examples(monkeypatch):
    monkeypatch.syspath_prepend(tiny.ROOT / "docs" / "examples")


def read_metrics(workdir, results, stage_name):
    (stage,) = (stage for stage in results["stages"] if stage["name"] == stage_name)
    return files.read_jsonl(workdir / stage["folder"] / "metrics.jsonl")


def test_example_objective_trains_example_backbone(synthetic_data_directory, tmp_directory):
    config = tiny.make_config(
        "supervised:resnet18",
        backbone__name="patches:backbone",
        train__objective="focal:focal",
        train__steps=30,
        train__learning_rate=3e-3,
    )
    results = webseg_jax.learn(workdir=tmp_directory, data=synthetic_data_directory / "train", config=config)
    rows = read_metrics(tmp_directory, results, "train")
    assert rows[-1]["focal"] < 0.7 * rows[0]["focal"]
    assert webseg_jax.load(tmp_directory, allow_code=True).predict(tiny.make_random_image(0)).shape == (
        12,
        16,
    )


def test_fast_recipe_trains_example_objective_on_partial_backbone(
    synthetic_data_directory, tmp_directory, monkeypatch
):
    (tmp_directory / "partial_backbone.py").write_text(PARTIAL_BACKBONE_SOURCE)
    monkeypatch.syspath_prepend(str(tmp_directory))
    config = tiny.make_config(backbone__name="partial_backbone:backbone", train__objective="focal:focal")
    workdir = tmp_directory / "run"
    source = f"folder:{synthetic_data_directory}/web"
    results = webseg_jax.learn("car", workdir=workdir, sources=source, config=config, until="head")
    # With one class, the loss on synthetic negatives is added to the objective.
    assert {"focal", "strangers"} <= read_metrics(workdir, results, "head")[-1].keys()


def test_example_recipe_trains_and_resumes(synthetic_data_directory, tmp_directory):
    config = tiny.make_config(recipe="self_training:add_self_training_stages", inference__crf=False)
    options = {"workdir": tmp_directory, "data": synthetic_data_directory / "web", "config": config}
    results = webseg_jax.learn(**options)
    stage_names = [stage["name"] for stage in results["stages"]]
    assert stage_names == ["data", "size-filter", "seeds", "teacher", "pseudo-masks", "student", "preview"]
    assert webseg_jax.load(tmp_directory, allow_code=True).classes == tuple(results["classes"])
    assert all(stage["reused"] for stage in webseg_jax.learn(**options)["stages"])
