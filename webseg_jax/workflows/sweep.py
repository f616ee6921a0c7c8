"""`sweep`: runs each point of a config's sweep. The points share their completed stages."""

import functools
import itertools
import os
import statistics
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from etils import epath
from ml_collections import ConfigDict

from data_prep.arguments import as_list
from data_prep.errors import require
from data_prep.execution import process_group
from data_prep.execution.progress import logger
from data_prep.storage import files, templates
from data_prep.storage.ownership import OutputKind
from webseg_jax.config import SweepAxes, load_config, load_sweep, serialize_config
from webseg_jax.engine.input_provider import release_features
from webseg_jax.paths import CONFIG_FILE, RESULTS_FILE, SWEEP_POINTS_DIRECTORY
from webseg_jax.pipeline.workdir import claim_workdir
from webseg_jax.workflows.learn import learn

_TABLE_FILE = "sweep.csv"
_PLOT_FILE = "sweep.svg"
_INPUTS_DIGEST_FILE = "point.json"  # Identifies the inputs with which a point has completed.
_SCORE_KEYS = ("old", "new", "miou", "f1")
_PLOT_INTERVAL_COUNT = 5


class SweepPoint(NamedTuple):
    labels: dict[str, Any]  # Its value or name on each axis.
    overrides: dict[str, Any]


def expand_sweep_axes(axes: SweepAxes) -> list[SweepPoint]:
    """Returns the Cartesian product of the axes. The seed varies fastest."""

    def list_choices(axis: str) -> list[tuple[Any, Mapping[str, Any]]]:
        values = axes[axis]
        return (
            list(values.items())
            if isinstance(values, Mapping)
            else [(value, {axis: value}) for value in values]
        )

    axis_names = sorted(axes, key=lambda axis: axis == "seed")
    return [
        SweepPoint(
            labels={axis: label for axis, (label, _) in zip(axis_names, choices, strict=True)},
            overrides={key: value for _, overrides in choices for key, value in overrides.items()},
        )
        for choices in itertools.product(*map(list_choices, axis_names))
    ]


def sweep(
    classes: str | Iterable[str] = (),
    *,
    workdir: epath.PathLike,
    config: epath.PathLike,
    overrides: Mapping[str, Any] | None = None,
    index: int | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Runs every point, or the point `index`, with the `options` of `learn`. Returns the results table.

    A row has every axis except the seed, the number of `runs`, and `miou` with its standard deviation over
    the seeds, `spread`. `iou` has the mean for each class. If `val` has only tags, `f1` replaces both.
    """
    workdir = files.resolve_path(workdir)
    points = expand_sweep_axes(load_sweep(config))
    require(bool(options.get("val")), "a sweep compares scores; give --val images with masks or tags")
    require(
        index is None or 0 <= index < len(points), f"there is no point {index}; use 0 to {len(points) - 1}"
    )
    configs = [load_config(config, {**(overrides or {}), **point.overrides}) for point in points]
    if options.get("dry_run"):
        return [{"index": point_index, **point.labels} for point_index, point in enumerate(points)]

    # Every point reads these arguments, so an iterator is consumed once, here.
    classes = as_list(classes)
    options |= {key: as_list(options.get(key, ())) for key in ("data", "masks", "sources", "exclude", "redo")}
    input_specs = [options["data"], options["sources"], [options["val"]], options["exclude"]]
    input_specs += [options["masks"]] if options["masks"] else []  # Earlier sweeps keep their digest.
    inputs_digest = files.hash_json(
        classes, [list(map(os.fspath, specs)) for specs in input_specs], dict(options.get("class_map") or {})
    )
    directories = [workdir / SWEEP_POINTS_DIRECTORY / str(point_index) for point_index in range(len(points))]
    claim_workdir(workdir, OutputKind.SWEEP)
    try:
        for point_index in range(len(points)) if index is None else [index]:
            logger.info(f"point {point_index} of 0 to {len(points) - 1}: {points[point_index].labels}")
            directory = directories[point_index]
            learn(classes, workdir=directory, config=configs[point_index], shared_workdir=workdir, **options)
            process_group.run_on_main_process(
                functools.partial(files.write_json, directory / _INPUTS_DIGEST_FILE, inputs_digest)
            )
    finally:
        release_features()

    def write_summary() -> list[dict[str, Any]]:
        scored_points = [
            (point, scores)
            for point, directory, point_config in zip(points, directories, configs, strict=True)
            if (scores := _read_point_scores(directory, point_config, inputs_digest))
        ]
        if not scored_points:
            return []
        metric = "miou" if "miou" in scored_points[0][1] else "f1"
        rows = _aggregate_over_seeds(scored_points, metric)
        _write_table(workdir / _TABLE_FILE, rows)
        _write_plot(workdir / _PLOT_FILE, rows, metric)
        return rows

    return process_group.run_on_main_process(write_summary)


def _read_point_scores(
    directory: epath.Path, config: ConfigDict, inputs_digest: str
) -> dict[str, Any] | None:
    """Returns a point's last scored stage, or None if the point has not run with these inputs and config."""
    digest_path = directory / _INPUTS_DIGEST_FILE
    if not digest_path.exists() or files.read_json(digest_path) != inputs_digest:
        return None
    if files.hash_json(files.read_json(directory / CONFIG_FILE)) != files.hash_json(serialize_config(config)):
        return None
    results = files.read_json(directory / RESULTS_FILE)
    stage = next((stage for stage in reversed(results["stages"]) if "miou" in stage or "f1" in stage), None)
    return stage and stage | {"iou": results.get("iou", {})}


def _aggregate_over_seeds(
    scored_points: list[tuple[SweepPoint, dict[str, Any]]], metric: str
) -> list[dict[str, Any]]:
    def get_row_labels(scored_point: tuple[SweepPoint, dict[str, Any]]) -> dict[str, str]:
        return {axis: str(label) for axis, label in scored_point[0].labels.items() if axis != "seed"}

    rows = []
    for labels, group in itertools.groupby(scored_points, get_row_labels):
        runs = [scores for _, scores in group]
        means = {
            key: statistics.mean(run[key] for run in runs)
            for key in _SCORE_KEYS
            if runs[0].get(key) is not None
        }
        standard_deviation = statistics.stdev(run[metric] for run in runs) if len(runs) > 1 else None
        # A run has no IoU for a class that is neither in the masks nor predicted.
        iou = {
            name: statistics.mean(run["iou"][name] for run in runs if name in run["iou"])
            for name in _list_keys(run["iou"] for run in runs)
        }
        row = {**labels, "runs": len(runs), **means, "spread": standard_deviation}
        rows.append(row | ({"iou": iou} if iou else {}))
    return rows


def _list_keys(mappings: Iterable[Mapping[str, Any]]) -> list[str]:
    """Returns the distinct keys of `mappings`, in order of first occurrence."""
    return list(dict.fromkeys(itertools.chain.from_iterable(mappings)))


def _write_table(path: epath.Path, rows: list[dict[str, Any]]) -> None:
    """Writes `rows`, with a column `iou CLASS` for each class. A missing score is an empty cell."""
    keys = [key for key in _list_keys(rows) if key != "iou"]
    classes = _list_keys(row.get("iou", {}) for row in rows)
    header = [*keys, *(f"iou {name}" for name in classes)]
    lines = ([*map(row.get, keys), *map(row.get("iou", {}).get, classes)] for row in rows)
    files.write_csv(path, [header, *lines])


def _write_plot(path: epath.Path, rows: list[dict[str, Any]], metric: str) -> None:
    axis_min = int(min(row[metric] - (row["spread"] or 0) for row in rows))
    axis_max = max(row[metric] + (row["spread"] or 0) for row in rows)
    labels = [
        ", ".join(
            f"{axis} {label}"
            for axis, label in row.items()
            if axis not in ("runs", "spread", "iou", *_SCORE_KEYS)
        )
        for row in rows
    ]
    templates.render_template(
        path,
        __package__,
        rows=list(zip(labels, rows, strict=True)),
        axis_min=axis_min,
        tick_interval=int(axis_max - axis_min) // _PLOT_INTERVAL_COUNT + 1,
        metric=metric,
    )
