import csv

import pytest

from webseg_jax import load_config
from webseg_jax.config import load_sweep
from webseg_jax.workflows.sweep import SweepPoint, _aggregate_over_seeds, _write_table, expand_sweep_axes


@pytest.mark.parametrize(
    ("name", "point_count"), [("sweep_fast", 6), ("sweep_shen:2", 15), ("sweep_shen:3,dinov2", 24)]
)
def test_builtin_sweep_points_have_distinct_configs(name, point_count):
    configs = {load_config(name, point.overrides).to_json() for point in expand_sweep_axes(load_sweep(name))}
    assert len(configs) == point_count


def test_expand_sweep_axes_varies_seed_fastest():
    points = expand_sweep_axes({"seed": [0, 1], "head": {"narrow": {"head.width": 4}, "default": {}}})
    assert [point.overrides for point in points] == [
        {"head.width": 4, "seed": 0},
        {"head.width": 4, "seed": 1},
        {"seed": 0},
        {"seed": 1},
    ]


def test_table_aligns_points_with_different_classes(tmp_directory):
    scored_points = [
        (SweepPoint({"task": "a", "seed": 0}, {}), {"miou": 10, "iou": {"=cat": 10}}),
        (SweepPoint({"task": "a", "seed": 1}, {}), {"miou": 10, "iou": {"=cat": 20, "runs": 0}}),
        (SweepPoint({"task": "b", "seed": 0}, {}), {"miou": 7, "old": 5, "iou": {"dog": 7}}),
    ]
    _write_table(tmp_directory / "sweep.csv", _aggregate_over_seeds(scored_points, "miou"))
    with open(tmp_directory / "sweep.csv", encoding="utf-8-sig") as file:
        assert list(csv.reader(file)) == [
            ["task", "runs", "miou", "spread", "old", "iou =cat", "iou runs", "iou dog"],
            ["a", "2", "10", "0.0", "", "15", "0", ""],
            ["b", "1", "7", "", "5", "", "", "7"],
        ]
