import json

import jax
import pytest
from jax.sharding import AbstractMesh, AxisType

from tests import tiny
from webseg_jax.cli import main
from webseg_jax.engine import lowering
from webseg_jax.ops.platform import override_target_platform
from webseg_jax.recipes.planning import build_planning_pipeline
from webseg_jax.settings import EngineSettings
from webseg_jax.workflows import stage_programs


def make_bootstrap_config():
    """Only the target domain, which has the classification and SEC objectives."""
    overrides = {"backbone.name": "tests.tiny:backbone", "use.web": False}
    overrides |= {f"initial.{section}.input.size": 48 for section in ("foreground", "background", "sec")}
    return tiny.load_config("bootstrap:resnet18", overrides)


@pytest.mark.parametrize(
    ("make_config", "expected_objectives"),
    [
        (make_bootstrap_config, {"classification", "sec"}),
        (lambda: tiny.make_incremental_config("15-5", "resnet18"), {"sigmoid", "wilson", "classification"}),
    ],
    ids=["bootstrap", "incremental"],
)
@pytest.mark.parametrize(
    ("platform", "device_count"), [("tpu", 256), pytest.param("cuda", 8, marks=pytest.mark.slow)]
)
def test_train_step_reduces_only_gradients(make_config, expected_objectives, platform, device_count):
    pipeline = build_planning_pipeline(make_config())
    mesh = AbstractMesh((device_count,), ("data",), (AxisType.Auto,))
    objectives = set()
    with override_target_platform(platform):
        for stage, program in stage_programs.iterate_training_programs(pipeline, EngineSettings(), mesh):
            objectives.add(stage.training_plan.config.train.objective)
            text = lowering.lower_to_stablehlo(program.function, program.arguments, platform)
            collectives = lowering.count_collectives(text)
            gradient_bytes = 4 * sum(leaf.size for leaf in jax.tree.leaves(program.arguments[0]["params"]))
            # With a frozen backbone, the devices also exchange the row indices of resident features.
            assert collectives["all_gathers"] == int(stage.training_plan.backbone.frozen)
            assert gradient_bytes <= round(1e6 * collectives["all_reduce_mb"]) < gradient_bytes + 20_000
    assert objectives == expected_objectives


def test_bench_compile_only_lowers_training_and_inference_for_tpu(capsys):
    flags = tiny.make_flags(name="supervised", train__accumulate=3)
    assert main(["bench", "--config", "supervised:resnet18", *flags, "--compile-only", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["device"], result["devices"]) == ("tpu", 8)
    (row,) = result["rows"]
    assert row["rows_per_device"] == 3  # Each of the 3 micro-batches is padded to one row per device.
    assert row["all_gathers"] == 0 < row["all_reduce_mb"]
    assert {"scores", "predict-confidence"} <= {row["program"] for row in result["inference_programs"]}


@pytest.mark.parametrize(
    ("make_config", "expected_names"),
    [
        (tiny.make_config, {"features", "seed-masks", "refined-masks", "scores-from-features", "scores"}),
        (make_bootstrap_config, {"compute-activation-maps", "compute-gradient-saliency", "scores"}),
    ],
    ids=["fast", "bootstrap"],
)
def test_iterate_inference_programs_follows_recipe(make_config, expected_names):
    with override_target_platform("cuda", (9, 0)):
        programs = stage_programs.iterate_inference_programs(build_planning_pipeline(make_config()), 10**10)
        assert expected_names <= {program.name for _, program in programs}
