import logging

import pytest

from data_prep.datasets.dataset import Dataset, Record
from data_prep.storage import files
from data_prep.storage.files import Blob
from tests.tiny import ROOT
from webseg_jax import UserError, load
from webseg_jax.pipeline.graph import Pipeline, apply_function, select_output
from webseg_jax.pipeline.run_records import build_results
from webseg_jax.pipeline.runner import PipelineRunner
from webseg_jax.settings import EngineSettings, TrainSettings

executed_stages = []


def add_numbers(context, first, second=0, *, settings=None):
    executed_stages.append(context.name)
    return first + second


def create_dataset(context):
    executed_stages.append(context.name)
    return Dataset(
        ("background", "cat"), tuple(Record(name, Blob(name), ("cat",), digest=name) for name in "ab")
    )


def load_stored_model(context):
    executed_stages.append(context.name)
    return load(ROOT / "tests/stored/model-1", allow_code=True)


def run_pipeline(pipeline, workdir, **options):
    executed_stages.clear()
    runner = PipelineRunner(pipeline, workdir, EngineSettings(), **options)
    runner.run()
    return runner


def build_chain(first=1, second=2, settings=None):
    pipeline = Pipeline()
    total = pipeline.add_stage("first", add_numbers, first, second, settings=settings)
    pipeline.add_stage("second", add_numbers, total.map(lambda value: 10 * value))
    return pipeline


def test_runner_skips_completed_stages(tmp_directory):
    run_pipeline(build_chain(), tmp_directory)
    assert executed_stages == ["first", "second"]
    runner = run_pipeline(build_chain(), tmp_directory)
    assert (executed_stages, runner.records["second"].result) == ([], 30)


def test_runner_reuses_later_stage_if_its_input_is_unchanged(tmp_directory):
    run_pipeline(build_chain(1, 2), tmp_directory)
    run_pipeline(build_chain(2, 1), tmp_directory)
    assert executed_stages == ["first"]


def test_runner_executes_redone_stage(tmp_directory):
    run_pipeline(build_chain(), tmp_directory)
    run_pipeline(build_chain(), tmp_directory, redo=["first"])
    assert executed_stages == ["first"]


def test_runner_logs_changed_component(tmp_directory, caplog):
    run_pipeline(build_chain(settings=TrainSettings()), tmp_directory)
    with caplog.at_level(logging.INFO, "webseg"):
        run_pipeline(build_chain(settings=TrainSettings(steps=7)), tmp_directory)
    assert "first: rerunning because of a change in settings.steps\n" in caplog.text


def test_runner_executes_identical_stages_once(tmp_directory):
    pipeline = Pipeline()
    for name in ("first", "second"):
        pipeline.add_stage(name, add_numbers, 1)
    runner = run_pipeline(pipeline, tmp_directory)
    assert executed_stages == ["first"]
    assert runner.records["second"].directory == runner.records["first"].directory
    rows = build_results(runner, "recipe", [], finished=True)["stages"]
    assert [row.get("identical_to") for row in rows] == [None, "first"]

    pipeline = Pipeline()
    pipeline.add_stage("renamed", add_numbers, 1)
    run_pipeline(pipeline, tmp_directory)
    assert executed_stages == []


@pytest.mark.parametrize(("condition", "expected_stages"), [(0, ["condition"]), (1, ["condition", "branch"])])
def test_runner_executes_conditional_stage_only_if_condition_is_true(
    condition, expected_stages, tmp_directory
):
    pipeline = Pipeline()
    condition_output = pipeline.add_stage("condition", add_numbers, condition)
    with pipeline.only_if(condition_output):
        branch = pipeline.add_stage("branch", add_numbers, 5)
    runner = run_pipeline(pipeline, tmp_directory)
    assert executed_stages == list(runner.records) == expected_stages
    assert runner.get_value(select_output(condition_output, branch, -1)) == (5 if condition else -1)


def test_runner_rejects_use_of_skipped_stage(tmp_directory):
    pipeline = Pipeline()
    with pipeline.only_if(apply_function(bool, 0)):
        branch = pipeline.add_stage("branch", add_numbers, 5)
    pipeline.add_stage("last", add_numbers, branch)
    with pytest.raises(UserError, match="skipped stage 'branch'"):
        run_pipeline(pipeline, tmp_directory)


def test_dry_run_executes_no_stage_and_no_workdir_node(tmp_directory):
    run_pipeline(build_chain(), tmp_directory)
    pipeline = build_chain()
    pipeline.add_stage("third", add_numbers, pipeline.workdir.map(pytest.fail))
    runner = run_pipeline(pipeline, tmp_directory, dry_run=True)
    assert executed_stages == []
    assert [record.reused for record in runner.records.values()] == [True, True, False]


@pytest.mark.parametrize(
    ("function", "file_name", "damage"),
    [
        (create_dataset, "done.json", lambda data: b""),
        (create_dataset, "done.json", lambda data: b"{}"),
        (create_dataset, "manifest.jsonl", lambda data: data.splitlines(keepends=True)[0]),
        (create_dataset, "manifest.jsonl", lambda data: data.replace(b"cat", b"dog")),
        (create_dataset, "dataset.json", None),
        (load_stored_model, "model/model.safetensors", lambda data: data[:-8] + b"damaged!"),
        (load_stored_model, "model/model.json", None),
    ],
)
def test_runner_recomputes_damaged_stage(function, file_name, damage, tmp_directory, caplog):
    pipeline = Pipeline()
    pipeline.add_stage("stage", function)
    expected = run_pipeline(pipeline, tmp_directory).records["stage"]
    path = expected.directory / file_name
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    actual = run_pipeline(pipeline, tmp_directory).records["stage"]
    assert executed_stages == ["stage"]
    assert actual.result.fingerprint == expected.result.fingerprint
    assert "is damaged and is recomputed" in caplog.text
    run_pipeline(pipeline, tmp_directory)
    assert executed_stages == []


def test_runner_keeps_stage_after_transient_read_error(tmp_directory, monkeypatch):
    def raise_timeout(path):
        raise TimeoutError

    run_pipeline(build_chain(), tmp_directory)
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(files, "read_json", raise_timeout)
        run_pipeline(build_chain(), tmp_directory)
    run_pipeline(build_chain(), tmp_directory)
    assert executed_stages == []
