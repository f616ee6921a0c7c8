"""Tests of `learn` that need no training. tests/integration/test_learn.py has the others."""

import shutil

import pytest

import webseg_jax
from data_prep.storage import files
from data_prep.storage.ownership import OutputKind, claim_output_directory
from tests import tiny
from webseg_jax.cli import main
from webseg_jax.config import serialize_config

STORED_MODEL = tiny.ROOT / "tests/stored/model-1"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data {root}/missing", "missing does not exist"),
        ("--source folder:{root}/missing", "missing is not a"),
        ("--source bing", "unknown source"),
        ("carr --source folder:{root}/web", "no images of 'carr'; did you mean 'car'"),
        ("car Car --source folder:{root}/web", "given twice"),
        ("--data {root}/web --config.train.stepz=3", "did you mean 'train.steps'"),
        ("--data {root}/web --config.train.steps=many", "cannot be 'many'"),
        ("--data {root}/web --config.train.steps 0", "steps"),
        ("--data {root}/web --config.backbone.name=resnet5", "did you mean 'resnet50'"),
        ("--data {root}/web --config.head.name=asp", "did you mean 'aspp'"),
        ("--data {root}/web --config fats", "did you mean 'fast'"),
        ("--data {root}/web --config supervised", "without masks"),
        ("--data {root}/web --until seed", "did you mean 'seeds'"),
        ("--data {root}/val/images", "no image has a class"),
        ("car --data {root}/val/images --config.prior.enabled=false", "no images of 'car'"),
        ("--data {root}/val/images --config bootstrap", "has no tags"),
        ("--data {root}/web --val {root}/val/images", "has no masks or tags"),
        ("--data {root}/web --workdir {root}", "webseg did not create"),
        ("--data {root}/web --colour", "unrecognized arguments"),
    ],
)
def test_learn_reports_invalid_input_before_any_work(
    arguments, message, synthetic_data_directory, tmp_directory, capsys
):
    workdir = tmp_directory / "run"
    status = main(
        ["learn", "--workdir", str(workdir), *arguments.format(root=synthetic_data_directory).split()]
    )
    stdout, stderr = capsys.readouterr()
    assert (status, stdout) == (2, "")
    assert message in stderr and stderr.count("\n") == 1
    assert not workdir.exists()


@pytest.mark.parametrize("kind", [OutputKind.CRAWL, OutputKind.MODEL, OutputKind.SWEEP])
def test_learn_rejects_output_directory_of_other_command(kind, synthetic_data_directory, tmp_directory):
    claim_output_directory(tmp_directory, kind)
    with pytest.raises(webseg_jax.UserError, match="set --workdir"):
        webseg_jax.learn(workdir=tmp_directory, data=synthetic_data_directory / "web", until="data")
    assert [path.name for path in tmp_directory.iterdir()] == [".webseg"]


def test_learn_accepts_config_path_and_iterators(synthetic_data_directory, tmp_path):
    files.write_json(files.resolve_path(tmp_path / "config.json"), serialize_config(tiny.make_config()))
    results = webseg_jax.learn(
        iter(["car", "fish"]),
        workdir=tmp_path / "run",
        data=(synthetic_data_directory / name for name in ("web", "train")),
        config=tmp_path / "config.json",
        until="data-2",
    )
    assert [stage["images"] for stage in results["stages"]] == [40, 12]


def test_learn_until_with_other_classes_archives_earlier_model(
    synthetic_data_directory, tmp_directory, capsys
):
    claim_output_directory(tmp_directory, OutputKind.RUN)
    shutil.copytree(STORED_MODEL, tmp_directory / "model")
    files.write_json(tmp_directory / "results.json", {"finished": True, "miou": 50})
    data = synthetic_data_directory / "web"
    assert (
        main(["learn", "car", "--data", str(data), "--workdir", str(tmp_directory), "--until", "data"]) == 0
    )
    (archive,) = (tmp_directory / "earlier-models").iterdir()
    assert f"earlier model: {archive}\n" in capsys.readouterr().out
    assert (
        webseg_jax.load(archive, allow_code=True).digest
        == webseg_jax.load(STORED_MODEL, allow_code=True).digest
    )
    assert files.read_json(archive / "results.json")["miou"] == 50
    assert files.read_json(tmp_directory / "results.json")["classes"] == ["background", "car"]
    assert not (tmp_directory / "model").exists()


def test_extend_rejects_recipe_that_cannot_extend(tmp_directory):
    with pytest.raises(webseg_jax.UserError, match="supervised cannot extend"):
        webseg_jax.extend(STORED_MODEL, "zebra", workdir=tmp_directory, config="supervised", allow_code=True)


def test_learn_logs_summary_of_each_dataset(synthetic_data_directory, tmp_directory, capsys):
    data = synthetic_data_directory / "web"
    val = synthetic_data_directory / "val"
    argv = [
        "learn",
        "--data",
        str(data),
        "--val",
        str(val),
        "--workdir",
        str(tmp_directory),
        "--until",
        "val",
    ]
    assert main(argv) == 0
    data_line, validation_line, *_ = capsys.readouterr().err.splitlines()
    assert data_line.startswith(f"{data}: layout ") and "40 images" in data_line and "car (10)" in data_line
    assert validation_line.startswith(f"{val}: layout ") and "6 images, 6 with masks" in validation_line
