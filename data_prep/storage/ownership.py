"""The marker file that records which kind of output a directory holds."""

import contextlib
import enum
import fnmatch
import json
import os

from etils import epath

from data_prep.errors import UserError, require
from data_prep.storage import files, object_store

OWNERSHIP_MARKER_FILE = ".webseg"
_MARKER_FORMAT = 1
_WORKDIR_INTERNAL_DIRECTORIES = ("stages", "points", "features", "review")


class OutputKind(enum.StrEnum):
    """The values are stored in marker files."""

    CAPTIONS = "captions"
    CRAWL = "crawl"
    GRABCUT = "grabcut"
    MODEL = "model"
    PACK = "pack"
    PREDICTIONS = "predictions"
    RUN = "run"  # The work directory of `learn`, `extend` or `demo`.
    SWEEP = "sweep"


_DESCRIPTIONS = {
    OutputKind.CAPTIONS: "the output of `webseg caption`",
    OutputKind.CRAWL: "the output of `webseg crawl`",
    OutputKind.GRABCUT: "the output of `webseg grabcut`",
    OutputKind.MODEL: "a saved model",
    OutputKind.PACK: "the output of `webseg pack`",
    OutputKind.PREDICTIONS: "the output of `webseg predict`",
    OutputKind.RUN: "the work directory of a training run",
    OutputKind.SWEEP: "the work directory of `webseg sweep`",
}

# A marker without a format version names no kind, so the first matching entry name determines it. A crawl
# comes first, because its class directories can have any name.
_UNVERSIONED_ENTRY_PATTERNS = {
    OutputKind.CRAWL: (".journal.sqlite",),
    OutputKind.SWEEP: ("points",),
    OutputKind.RUN: ("config.json", "stages", "world"),
    OutputKind.MODEL: ("model.json", "*.safetensors"),
    OutputKind.PACK: ("dataset_info.json", "*.array_record-*"),
    OutputKind.CAPTIONS: ("captions.jsonl", "captions-*"),
    OutputKind.GRABCUT: ("work-*",),
    OutputKind.PREDICTIONS: ("SegmentationClass",),
}


def get_output_kind(directory: epath.Path) -> OutputKind | None:
    """Returns the kind of output in `directory`, or None if webseg has not written any there."""
    marker_path = directory / OWNERSHIP_MARKER_FILE
    if not marker_path.is_file():
        return None
    marker = None
    with contextlib.suppress(ValueError):
        marker = json.loads(marker_path.read_bytes())
    if isinstance(marker, dict):
        files.check_format_version(marker, _MARKER_FORMAT, marker_path)
        with contextlib.suppress(ValueError):
            return OutputKind(marker.get("kind", ""))
    entry_names = object_store.list_directory(directory)
    for kind, patterns in _UNVERSIONED_ENTRY_PATTERNS.items():
        if any(fnmatch.filter(entry_names, pattern) for pattern in patterns):
            return kind
    return None


def check_output_directory(directory: epath.Path, kind: OutputKind, argument_name: str = "--out") -> None:
    """Raises `UserError` if `directory` is a file, or is or lies inside another kind of output.

    A work directory may contain other outputs, such as `WORKDIR/masks`, outside its internal directories.
    """
    hint = f"set {argument_name} to a new or empty directory"
    if directory.exists() and not directory.is_dir():
        raise UserError(f"{directory} is a file; {hint}")
    if (existing_kind := get_output_kind(directory)) is not None:
        require(existing_kind == kind, f"{directory} is {_DESCRIPTIONS[existing_kind]}; {hint}")
        return
    for parent in directory.parents:
        if object_store.is_remote(directory) and not os.fspath(parent).partition("://")[2]:
            return  # Above the bucket.
        if (parent_kind := get_output_kind(parent)) is None:
            continue
        if parent_kind in (OutputKind.RUN, OutputKind.SWEEP):
            is_internal = directory.parts[len(parent.parts)] in _WORKDIR_INTERNAL_DIRECTORIES
            is_allowed = not is_internal or kind in (OutputKind.CRAWL, OutputKind.MODEL, OutputKind.RUN)
        else:
            is_allowed = parent_kind == kind
        require(
            is_allowed, f"{directory} is inside {parent}, {_DESCRIPTIONS[parent_kind]}; {hint} outside it"
        )
        return


def claim_output_directory(directory: epath.Path, kind: OutputKind, argument_name: str = "--out") -> None:
    """Creates `directory` if necessary, and marks it as an output of `kind`.

    Raises `UserError`, which names `argument_name`, if it holds another kind of output or the user's files.
    """
    check_output_directory(directory, kind, argument_name)
    entry_names = object_store.list_directory(directory)
    marker_path = directory / OWNERSHIP_MARKER_FILE
    marker = json.dumps({"format": _MARKER_FORMAT, "kind": kind}).encode() + b"\n"
    if OWNERSHIP_MARKER_FILE in entry_names:
        if marker_path.read_bytes() == marker:
            return
    elif any(not name.startswith(".") for name in entry_names):
        raise UserError(
            f"{directory} holds files that webseg did not create; "
            f"set {argument_name} to a new or empty directory"
        )
    files.write_bytes(marker_path, marker, durable=True)
