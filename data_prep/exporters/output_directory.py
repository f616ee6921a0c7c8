"""Recognizes the files that `predict` wrote, so that it never replaces a file that it may not.

A mask or an overlay identifies its input in a metadata segment (`provenance`). Any other file has a record
in `STATE_DIRECTORY`, which maps the digest of its content to its input.
"""

import contextlib
import enum
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator

from etils import epath

from data_prep.errors import require
from data_prep.exporters import provenance
from data_prep.exporters.provenance import ImageSource
from data_prep.imaging import images
from data_prep.imaging.signatures import OVERLAY_SUFFIX
from data_prep.storage import files, object_store

STATE_DIRECTORY = ".webseg-predictions"
SUPERSEDED_DIRECTORY = "superseded"
ALL_INPUTS = ImageSource("", "")  # The source of a file that describes the whole directory.
_DIGEST_LENGTH_IN_NAME = 8


class FileState(enum.Enum):
    """The relation between an existing file and the input whose output would replace it."""

    REPLACEABLE = enum.auto()  # Absent, or an unedited output for the same content.
    STALE = enum.auto()  # An unedited output for the same path, whose content has changed since.
    OTHER_IMAGE = enum.auto()  # An unedited output for another path and other content.
    UNKNOWN_IMAGE = enum.auto()  # An output of webseg without a source segment.
    USER_FILE = enum.auto()  # Not written by webseg, or edited since.


FileStates = dict[epath.Path, FileState]


class OutputDirectory:
    def __init__(self, root: epath.Path) -> None:
        self.root = root
        self.state_directory = root / STATE_DIRECTORY

    def get_recorded_state(self, path: epath.Path, source: ImageSource) -> FileState:
        """Returns the state of a file that `write_recorded` or `stage_recorded` would write."""
        if not path.exists():
            return FileState.REPLACEABLE
        return _compare_sources(self._find_source(path), source)

    def write_recorded(self, path: epath.Path, data: bytes, source: ImageSource) -> None:
        self._record_source(path, files.hash_bytes(data), source)
        files.write_bytes(path, data)

    @contextlib.contextmanager
    def stage_recorded(self, path: epath.Path, source: ImageSource) -> Iterator[epath.Path]:
        """Yields a local path to write, whose content replaces `path` if the block raises no exception."""
        parent = None if object_store.is_remote(self.root) else self.state_directory
        if parent is not None:
            parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=parent) as directory:
            staged_path = epath.Path(directory) / path.name
            yield staged_path
            self._record_source(path, hash_file(staged_path), source)
            _copy_file(staged_path, path)

    def copy_to_superseded(self, path: epath.Path, subdirectory: str = "") -> str:
        """Returns the path of the copy, whose name has a digest of its content."""
        name, suffix = split_suffix(path.name)
        file_name = f"{name}_{hash_file(path)[:_DIGEST_LENGTH_IN_NAME]}{suffix}"
        target_path = self.root / SUPERSEDED_DIRECTORY / subdirectory / file_name
        _copy_file(path, target_path, durable=True)
        return str(target_path)

    def move_to_superseded(self, path: epath.Path, subdirectory: str = "") -> str:
        target_path = self.copy_to_superseded(path, subdirectory)
        path.unlink()
        return target_path

    def _get_record_path(self, path: epath.Path) -> epath.Path:
        return self.state_directory / f"{path.relative_to(self.root)}.source"

    def _find_source(self, path: epath.Path) -> ImageSource | None:
        record_path = self._get_record_path(path)
        fields = files.read_json(record_path).get(hash_file(path)) if record_path.exists() else None
        return ImageSource(*fields) if fields else None

    def _record_source(self, path: epath.Path, digest: str, source: ImageSource) -> None:
        """Also keeps the record of the current content, because the process may end before it is replaced."""
        sources_by_digest = {}
        if path.exists() and (current_source := self._find_source(path)):
            sources_by_digest[hash_file(path)] = current_source
        files.write_json(self._get_record_path(path), sources_by_digest | {digest: source})


def get_embedded_state(path: epath.Path, source: ImageSource) -> FileState:
    """Returns the state of a mask or an overlay image."""
    if not path.exists():
        return FileState.REPLACEABLE
    data = files.Blob(str(path)).read()
    if not provenance.has_source_segment(data):
        is_signed = images.has_webseg_signature(files.Blob(str(path), data=data))
        return FileState.UNKNOWN_IMAGE if is_signed else FileState.USER_FILE
    return _compare_sources(provenance.read_verified_source(data), source)


def resolve_conflicts(
    get_states: Callable[[str], FileStates],
    name: str,
    source: ImageSource,
    input_path: str,
    allows_renaming: bool = True,
) -> tuple[str, list[epath.Path]]:
    """Returns the name for the outputs of one input, and the files that must first move to `superseded/`.

    `get_states` returns the state of each file that the outputs would replace under a given name.
    """
    states = get_states(name)
    if allows_renaming and FileState.OTHER_IMAGE in states.values():
        # The path digest keeps the name the same in every run and on every host.
        name = f"{name}_{source.path_digest[:_DIGEST_LENGTH_IN_NAME]}"
        states = get_states(name)
    for path, state in states.items():
        reject_user_file(path, state)
        require(
            state != FileState.OTHER_IMAGE,
            f"{path} is the output for an image other than {input_path}; set --out to another directory",
        )
    return name, [path for path, state in states.items() if state != FileState.REPLACEABLE]


def reject_user_file(path: epath.Path, state: FileState) -> None:
    require(
        state != FileState.USER_FILE,
        f"{path} exists, and webseg did not write it or it was edited since; "
        "move it, or set --out to another directory",
    )


def split_suffix(file_name: str) -> tuple[str, str]:
    if file_name.endswith(OVERLAY_SUFFIX):
        return file_name.removesuffix(OVERLAY_SUFFIX), OVERLAY_SUFFIX
    return os.path.splitext(file_name)


def hash_file(path: epath.Path) -> str:
    """Returns `files.hash_bytes` of the content of `path`, in constant memory."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]  # type: ignore[arg-type]


def _copy_file(source_path: epath.Path, target_path: epath.Path, durable: bool = False) -> None:
    with source_path.open("rb") as source_file, files.open_atomic_writer(target_path, durable) as target_file:
        shutil.copyfileobj(source_file, target_file)  # type: ignore[misc]


def _compare_sources(stored_source: ImageSource | None, source: ImageSource) -> FileState:
    if stored_source is None:
        return FileState.USER_FILE
    if stored_source.content_digest == source.content_digest:
        return FileState.REPLACEABLE
    return FileState.STALE if stored_source.path_digest == source.path_digest else FileState.OTHER_IMAGE
