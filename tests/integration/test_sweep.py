import csv
import statistics
import xml.etree.ElementTree

import pytest

import webseg_jax
from data_prep.storage import files
from webseg_jax.cli import main

SWEEP_SOURCE = """
from tests import tiny
def get_config():
    return tiny.make_config(inference__crf=False, guess__web=False)
def get_sweep():
    return {"seed": [0, 1], "head": {"=<narrow>": {"head.width": 4}, "wide": {}}}
"""


@pytest.fixture
def config_path(tmp_directory):
    (tmp_directory / "sweep_config.py").write_text(SWEEP_SOURCE)
    return tmp_directory / "sweep_config.py"


def test_sweep_shares_stages_between_points(config_path, synthetic_data_directory, tmp_directory, capsys):
    workdir = tmp_directory / "sweep"
    argv = ["sweep", "--config", str(config_path), "--workdir", str(workdir)]
    argv += ["--source", f"folder:{synthetic_data_directory}/web", "--val", f"{synthetic_data_directory}/val"]
    assert main([*argv, "--index", "2"]) == 0
    assert "narrow" not in capsys.readouterr().out
    assert main(argv) == 0
    runs = [files.read_json(workdir / f"points/{index}/results.json") for index in range(4)]
    executed_stages = [[stage["name"] for stage in run["stages"] if not stage["reused"]] for run in runs[1:3]]
    assert executed_stages == [["seed-head", "refined-masks", "head", "eval-head", "preview"], []]

    with open(workdir / "sweep.csv", encoding="utf-8-sig") as file:
        narrow, wide = csv.DictReader(file)
    scores = [run["miou"] for run in runs[2:]]
    assert (narrow["head"], wide["runs"]) == ("'=<narrow>", "2")
    assert (float(wide["miou"]), float(wide["spread"])) == (statistics.mean(scores), statistics.stdev(scores))
    iou_columns = {key: float(value) for key, value in wide.items() if key.startswith("iou ")}
    assert len(iou_columns) > 2
    assert iou_columns == {
        f"iou {name}": statistics.mean(run["iou"][name] for run in runs[2:]) for name in runs[2]["iou"]
    }
    assert len(xml.etree.ElementTree.parse(workdir / "sweep.svg").findall("{*}circle")) == 2

    assert main([*argv, "--index", "4"]) == 2
    assert "use 0 to 3" in capsys.readouterr().err
    webseg_jax.clean(workdir)
    assert len(list(workdir.glob("stages/head-*"))) == 4


def test_sweep_scores_f1_if_validation_data_has_only_tags(
    config_path, synthetic_data_directory, tmp_directory
):
    images = sorted((synthetic_data_directory / "val/images").iterdir())
    files.write_csv(
        tmp_directory / "tags.csv", [("image", "labels"), *zip(images, ["car", "fish"] * 3, strict=True)]
    )
    workdir = tmp_directory / "sweep"
    data = iter([synthetic_data_directory / "train"])
    (row,) = webseg_jax.sweep(
        workdir=workdir, config=config_path, data=data, val=tmp_directory / "tags.csv", index=2
    )
    assert row["f1"] == files.read_json(workdir / "points/2/results.json")["f1"] and "miou" not in row
    assert "F1 of presence" in (workdir / "sweep.svg").read_text()
