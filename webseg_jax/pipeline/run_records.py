"""The files that describe a run: config.json, versions.json, results.json and trained_on.json."""

import importlib.metadata
import itertools
import platform
from collections.abc import Collection, Sequence
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from data_prep import __version__
from data_prep.datasets.class_names import BACKGROUND
from data_prep.datasets.dataset import Dataset, Record
from data_prep.datasets.manifest import load_dataset
from data_prep.errors import UserError, wrap_parse_errors
from data_prep.execution.progress import logger
from data_prep.storage import files
from webseg_jax import paths
from webseg_jax.config import serialize_config
from webseg_jax.evaluation import evaluator
from webseg_jax.pipeline.graph import Pipeline
from webseg_jax.pipeline.runner import PipelineRunner, StageRecord

# These two stages hold datasets that are not trained on.
VALIDATION_STAGE = "val"
PREVIEW_STAGE = "preview"

ACCEPTED_MASKS_STAGE = "accepted-masks"

_RECORDED_PACKAGES = "jax jaxlib flax optax orbax-checkpoint grain ml_collections numpy pillow".split()


def get_package_versions() -> dict[str, str]:
    versions = {name: importlib.metadata.version(name) for name in _RECORDED_PACKAGES}
    return {"python": platform.python_version(), "webseg": __version__} | versions


def get_model_classes(pipeline: Pipeline, input_classes: Sequence[str]) -> list[str]:
    """Returns the final model's classes. An incremental recipe orders them by step."""
    return [BACKGROUND, *itertools.chain(*(pipeline.tasks or [input_classes[1:]]))]


def write_initial_records(workdir: epath.Path, config: ConfigDict, results: dict[str, Any]) -> None:
    files.write_json(workdir / paths.CONFIG_FILE, serialize_config(config))
    files.write_json(workdir / paths.VERSIONS_FILE, get_package_versions())
    files.write_json(workdir / paths.RESULTS_FILE, results)


def build_results(
    runner: PipelineRunner, recipe: str, classes: Sequence[str], *, finished: bool
) -> dict[str, Any]:
    """Returns the contents of results.json. The top-level scores are those of the last evaluation."""
    tasks = runner.pipeline.tasks
    scores = [record.score for record in runner.records.values() if record.score]
    return {
        "recipe": recipe,
        "classes": classes,
        "finished": finished,
        **(scores[-1] if scores else {}),
        **({"tasks": tasks} if tasks else {}),
        **runner.extra_results,
        "stages": [_build_stage_row(record, tasks) for record in runner.records.values()],
    }


def _build_stage_row(record: StageRecord, tasks: Sequence[Sequence[str]] | None) -> dict[str, Any]:
    assert record.directory is not None
    row = {
        "name": record.name,
        "seconds": record.seconds,
        "reused": record.reused,
        "folder": f"{paths.STAGES_DIRECTORY}/{record.directory.name}",
    }
    if record.identical_stage:
        row["identical_to"] = record.identical_stage
    if isinstance(record.result, Dataset):
        row |= {"images": len(record.result), "rejected": len(record.result.rejected_records)}
    if record.score:
        row |= evaluator.aggregate_iou_by_task(record.score, tasks)
    return row


def load_training_records(workdir: epath.Path, class_names: Collection[str]) -> list[Record]:
    """Returns the images of `class_names` that the finished run in `workdir` trained on, if it lists any.

    Each class comes from the last stage that has it, so images that a filter rejected are omitted.
    """
    is_nested = workdir.parent.name in (paths.SWEEP_POINTS_DIRECTORY, paths.EARLIER_MODELS_DIRECTORY)
    stages_parent = workdir.parent.parent if is_nested else workdir
    records: list[Record] = []
    missing_classes = set(class_names)
    try:
        with wrap_parse_errors(f"{paths.RESULTS_FILE} is incomplete"):
            for stage in reversed(files.read_json(workdir / paths.RESULTS_FILE)["stages"]):
                if (
                    missing_classes
                    and "images" in stage
                    and stage["name"] not in (VALIDATION_STAGE, PREVIEW_STAGE)
                ):
                    dataset = load_dataset(stages_parent / stage["folder"]).filter_by_tags(missing_classes)
                    records += dataset.records
                    missing_classes.difference_update(*(record.tags or () for record in dataset.records))
    except (FileNotFoundError, UserError) as error:
        logger.debug(f"cannot list all training images of {workdir}: {error}")
    return records
