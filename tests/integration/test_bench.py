import json

import jax
import pytest

import webseg_jax
from data_prep.storage import files, object_store
from tests import tiny
from webseg_jax.cli import main
from webseg_jax.engine import benchmark, tuning
from webseg_jax.recipes.planning import list_training_plans
from webseg_jax.workflows import synthetic_workload


@pytest.fixture(autouse=True)
def small_workload(monkeypatch):
    monkeypatch.setattr(synthetic_workload, "_IMAGE_COUNT", 8)
    monkeypatch.setattr(synthetic_workload, "_IMAGE_SHAPE", (60, 80))
    monkeypatch.setattr(benchmark, "measure_peak_flops", lambda *_: 1e11)


def test_bench_reports_features_steps_and_prediction(capsys):
    assert main(["bench", "--seconds", "0.01", "--json", *tiny.make_flags()]) == 0
    features, *steps, prediction = json.loads(capsys.readouterr().out)["rows"]
    assert (features["stage"], prediction["stage"]) == ("features", "predict")
    assert [row["parallel"] for row in steps] == ["shard_map", "pmap"]
    assert min(features["tflops"], prediction["latency_ms"], prediction["end_to_end_images_per_s"]) > 0
    for row in steps:
        assert min(row["compile_cold_s"], row["compile_warm_s"], row["tflops"], row["peak_memory_gb"]) > 0
        assert row["bottleneck"] == min(("loader", "device"), key=lambda part: row[f"{part}_images_per_s"])


def test_bench_sweeps_batch_sizes_into_comparable_result(tmp_directory, capsys, monkeypatch):
    benchmark_train_step = benchmark.benchmark_train_step

    def fail_above_batch_size_4(step, *arguments, **options):
        if step.settings.batch_size > 4:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 1 TB")
        return benchmark_train_step(step, *arguments, **options)

    monkeypatch.setattr(benchmark, "benchmark_train_step", fail_above_batch_size_4)
    config = tiny.make_config("supervised:resnet18")
    result = webseg_jax.bench(config, 0.01, (4, 8), ["shard_map"], tmp_directory / "trace")
    assert [row.get("error") for row in result["rows"]] == [None, "out of memory", None]
    assert result["rows"][0]["shapes"]["image"] == (4, 48, 48, 3)
    assert object_store.list_file_sizes(tmp_directory / "trace")

    files.write_json(tmp_directory / "a.json", result)
    result["rows"][0]["device_images_per_s"] *= 2
    files.write_json(tmp_directory / "b.json", result)
    assert main(["bench", "--compare", f"{tmp_directory}/a.json", f"{tmp_directory}/b.json", "--json"]) == 0
    assert [row["ratio"] for row in json.loads(capsys.readouterr().out)] == [2, None, 1]


def test_tune_stores_choices_that_training_uses(tmp_path, monkeypatch, capsys, single_device):
    def measure_constant_seconds(function, _):
        jax.block_until_ready(function())
        return 1.0  # So a dispatch of four steps has four times the throughput.

    monkeypatch.setenv("WEBSEG_CACHE", str(tmp_path))
    monkeypatch.setattr(benchmark, "measure_median_seconds", measure_constant_seconds)
    config = tiny.make_config()
    (plan,) = list_training_plans(config).values()
    fingerprint = plan.config.fingerprint
    assert main(["bench", "--tune", *tiny.make_flags()]) == 0
    assert "stored {'steps_per_dispatch': 4}" in capsys.readouterr().out
    assert len(list((tmp_path / "tuning").iterdir())) == 2  # The features and the head's step.

    with synthetic_workload.open_synthetic_workload(config) as (dataset, engine):
        step, _, loader = synthetic_workload.build_benchmark_components(dataset, plan, engine)
    assert tuning.get_changed_choices(step.kernel_choices) == {"steps_per_dispatch": 4}
    assert loader.steps_per_dispatch == 4
    assert plan.config.fingerprint == fingerprint


@pytest.mark.parametrize(
    "flags", [["--tune", "--compile-only"], ["--tune", "--batch-sizes=4"], ["--seconds=nan"]]
)
def test_bench_rejects_invalid_flags(flags, capsys):
    assert main(["bench", *flags]) == 2
    assert flags[0].strip("-").partition("=")[0] in capsys.readouterr().err
