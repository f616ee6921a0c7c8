"""A stage's directory: its result, and the completion marker that is written after it."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from etils import epath

from data_prep.datasets.dataset import Dataset, Record
from data_prep.datasets.manifest import load_dataset, save_dataset
from data_prep.errors import UserError, require, wrap_parse_errors
from data_prep.execution.parallel import thread_map
from data_prep.storage import files, locks, object_store
from webseg_jax import segmenter
from webseg_jax.paths import (
    CHECKPOINTS_DIRECTORY,
    COMPLETION_MARKER_FILE,
    MODEL_DIRECTORY,
    STAGE_DIRECTORY_PATTERN,
)
from webseg_jax.segmenter import Segmenter

_DATASET_FILE_PATTERN = re.compile(r"(manifest|rejected)\.jsonl|dataset\.json|shards/\d+\.tar")


class StageResult(NamedTuple):
    value: Any
    seconds: float  # The duration of the run that computed it.


def list_stage_directories(root: epath.Path) -> list[re.Match[str]]:
    """Returns a match of `STAGE_DIRECTORY_PATTERN` for each stage directory in `root`."""
    matches = map(STAGE_DIRECTORY_PATTERN.fullmatch, sorted(object_store.list_directory(root)))
    return [match for match in matches if match]


def is_stage_complete(directory: epath.Path) -> bool:
    return (directory / COMPLETION_MARKER_FILE).exists()


def clear_stage_directory(directory: epath.Path) -> None:
    """Deletes everything but the lock. The marker goes first, so that a partial stage is never complete."""
    locks.verify_locks(directory)
    (directory / COMPLETION_MARKER_FILE).unlink(missing_ok=True)
    for name in object_store.list_directory(directory):
        if (directory / name).is_dir():
            (directory / name).rmtree()
        elif name != locks.LOCK_FILE:
            (directory / name).unlink()


def save_stage_result(directory: epath.Path, result: StageResult, components: Mapping[str, str]) -> None:
    """Writes the result, and then the marker with the fingerprint's `components`."""
    marker: dict[str, Any] = {"seconds": result.seconds}
    if isinstance(result.value, Dataset):
        save_dataset(result.value, directory)
        names = list(filter(_DATASET_FILE_PATTERN.fullmatch, object_store.list_file_sizes(directory)))
        marker |= {"kind": "dataset", "images": len(result.value), "files": _hash_files(directory, names)}
    elif isinstance(result.value, Segmenter):
        result.value.save(directory / MODEL_DIRECTORY)
        marker |= {"kind": "model"}
    else:
        marker |= {"kind": "value", "value": result.value}
    files.sync_directory(directory)
    files.write_json(directory / COMPLETION_MARKER_FILE, marker | {"components": components}, durable=True)
    if (directory / CHECKPOINTS_DIRECTORY).exists():
        (directory / CHECKPOINTS_DIRECTORY).rmtree()  # The stage's model supersedes them.


def _hash_files(directory: epath.Path, names: list[str]) -> dict[str, str]:
    def hash_file(name: str) -> str:
        return files.hash_bytes((directory / name).read_bytes())

    return dict(
        zip(names, thread_map(hash_file, names, object_store.get_io_thread_count(directory)), strict=True)
    )


def load_stage_result(
    directory: epath.Path, records_by_digest: Mapping[str, Record], verify: bool = False
) -> StageResult:
    """Reads a complete stage. `records_by_digest` supplies the current path of each image.

    With `verify`, a dataset's files are compared with their digests; a model's weights always are. A missing
    or modified file raises `UserError`. Any other I/O error is an `OSError`, and does not imply damage.
    """
    marker_path = directory / COMPLETION_MARKER_FILE
    try:
        marker = files.read_json(marker_path)
        with wrap_parse_errors(f"{marker_path} is incomplete"):
            kind = marker["kind"]
            seconds = marker["seconds"]
            expected_digests = dict(marker["files"]) if kind == "dataset" else {}
            value = marker["value"] if kind == "value" else None
        if verify:
            for name, digest in _hash_files(directory, list(expected_digests)).items():
                require(digest == expected_digests[name], f"{directory / name} has been modified")
        if kind == "dataset":
            value = load_dataset(directory, records_by_digest)
        elif kind == "model":
            value = segmenter.load(directory, allow_code=True)  # The running config names the same code.
    except FileNotFoundError as error:
        raise UserError(f"{error.filename or error} is missing") from error
    return StageResult(value, seconds)


def read_stage_components(directory: epath.Path) -> dict[str, str]:
    """Returns the fingerprint components in a stage's marker, or {} if it has none."""
    try:
        return dict(files.read_json(directory / COMPLETION_MARKER_FILE)["components"])
    except (FileNotFoundError, UserError, KeyError, TypeError):
        return {}
