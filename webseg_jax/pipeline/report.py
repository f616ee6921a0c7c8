"""Writes report.html, a self-contained summary of a run that holds no absolute path."""

import base64
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from data_prep.datasets.dataset import Dataset, Record
from data_prep.errors import UserError, format_list
from data_prep.execution.parallel import thread_map
from data_prep.imaging import images, masks
from data_prep.storage import files, templates
from webseg_jax.engine import metrics
from webseg_jax.paths import REPORT_FILE
from webseg_jax.pipeline.run_records import VALIDATION_STAGE
from webseg_jax.pipeline.runner import StageRecord

_GALLERY_IMAGE_COUNT = 18
_THUMBNAIL_SIZE = 200
_THUMBNAIL_JPEG_QUALITY = 80
_NON_LOSS_METRICS = {"step", "grad_norm", "learning_rate", "images_per_second", "data_wait"}
# From the root of an absolute or gs:// path to the last separator. Directory names may contain spaces.
_DIRECTORY_PATTERN = re.compile(r"""(?<![^\s'"(])(?:/(?=\S)|gs://)(?:.*/)?""")


def write_report(workdir: epath.Path, stages: Sequence[StageRecord], results: dict[str, Any]) -> None:
    galleries = (
        _build_gallery(stage.name, stage.result)
        for stage in reversed(stages)
        if isinstance(stage.result, Dataset) and stage.name != VALIDATION_STAGE and not stage.identical_stage
    )
    templates.render_template(
        workdir / REPORT_FILE,
        __package__,
        results=results,
        colours=["#{:02x}{:02x}{:02x}".format(*colour) for colour in masks.PALETTE],
        history=_build_task_history(results),
        curves=[
            curve for stage in stages if not stage.identical_stage for curve in _build_loss_curves(stage)
        ],
        galleries=list(filter(None, galleries)),
        strip_directories=strip_directories,
    )


def strip_directories(text: str) -> str:
    """Reduces an absolute path in an image's name or rejection reason to its file name."""
    return _DIRECTORY_PATTERN.sub("", text)


def _build_task_history(results: dict[str, Any]) -> dict[str, Any] | None:
    """Returns each task's mIoU at each step, as points in a 600 x 200 box (Liu 2024, supplement, Fig. 1)."""
    steps = [stage for stage in results["stages"] if "by_task" in stage]
    if len(steps) < 2:
        return None
    positioned_steps = [(600 * index / (len(steps) - 1), step) for index, step in enumerate(steps)]
    lines = []
    for task_index, task in enumerate(results["tasks"]):
        scores = ((x, step["by_task"][task_index]) for x, step in positioned_steps)
        points = [(x, 200 - 2 * miou) for x, miou in scores if miou is not None]
        lines.append({"label": format_list(task, 5), "points": points})
    return {"steps": positioned_steps, "lines": lines}


def _build_loss_curves(stage: StageRecord) -> list[dict[str, Any]]:
    """Returns a training stage's total loss and each of its terms, as points in a 300 x 100 box."""
    assert stage.directory is not None
    try:
        rows = files.read_jsonl(stage.directory / metrics.FILE)
    except (FileNotFoundError, UserError):  # Not a training stage, or the log is damaged.
        return []
    if not rows:
        return []
    last_step = rows[-1]["step"]
    # Keyed by the values, so that a single term that equals the total is drawn once.
    curves: dict[tuple[float, ...], dict[str, Any]] = {}
    for name in sorted(rows[-1].keys() - _NON_LOSS_METRICS, key=lambda name: (name != "loss", name)):
        values = tuple(row.get(name, 0) for row in rows)
        max_value = max(*values, 1e-9)
        points = " ".join(
            f"{300 * row['step'] / last_step:.1f},{100 - 100 * value / max_value:.1f}"
            for row, value in zip(rows, values, strict=True)
        )
        curve = {"title": f"{stage.name}: {name}", "points": points, "max_value": max_value}
        curves.setdefault(values, curve | {"last_step": last_step, "last_value": values[-1]})
    return list(curves.values())


def _build_gallery(name: str, dataset: Dataset) -> dict[str, Any] | None:
    """Returns thumbnails and per-class counts, or None for a stage with no masks and no rejected images."""
    kept_sample = dataset.sample_evenly(_GALLERY_IMAGE_COUNT).records
    if not dataset.rejected_records and not any(record.mask for record in kept_sample):
        return None
    rejected = Dataset(dataset.classes, dataset.rejected_records)
    rejected_sample = rejected.filter_records(lambda record: record.height).sample_evenly(
        _GALLERY_IMAGE_COUNT
    )
    counts = zip(
        dataset.classes, dataset.build_tag_matrix().sum(0), rejected.build_tag_matrix().sum(0), strict=True
    )
    return {
        "name": name,
        "dataset": dataset,
        "counts": list(counts)[1:],
        "kept": list(thread_map(_build_thumbnail, kept_sample)),
        "rejected": list(thread_map(_build_thumbnail, rejected_sample.records)),
    }


def _build_thumbnail(record: Record) -> dict[str, Any]:
    shape = images.limit_longer_side(record.shape, _THUMBNAIL_SIZE)
    try:
        pixels = images.resize_image(images.read_image(record.image, at_least=shape), shape)
    except UserError:  # The file was removed during the run. The rest of the report is still valid.
        pixels = np.zeros((*shape, 3), np.uint8)
    if record.mask:
        pixels = masks.draw_overlay(pixels, masks.resize_mask(masks.read_mask(record.mask), shape))
    jpeg = images.encode_jpeg(pixels, _THUMBNAIL_JPEG_QUALITY)
    return {"record": record, "jpeg": base64.b64encode(jpeg).decode()}
