"""Lists the files of a dataset directory, locally or in an object store."""

import functools
import os
import re
from collections.abc import Collection, Iterable, Iterator
from typing import TypeVar

from etils import epath

from data_prep.datasets.dataset import SkippedFile
from data_prep.execution.parallel import thread_map
from data_prep.imaging import images, signatures
from data_prep.storage import files, object_store
from data_prep.storage.files import Blob
from data_prep.storage.ownership import OWNERSHIP_MARKER_FILE

T = TypeVar("T")

_HIDDEN_NAME = re.compile(r"(^|/)(\.|__MACOSX|@eaDir)")
_MARKER_SUFFIX = f"/{OWNERSHIP_MARKER_FILE}"


class FileTree:
    """The files under `root`, listed once. A name is a path relative to `root`, with `/` as separator.

    Hidden files and the output directories of webseg are excluded.
    """

    def __init__(self, root: epath.Path, listing: list[str] | None = None) -> None:
        self.root = root
        self._root_path = str(root)
        self._listing = listing

    def _get_listing(self) -> list[str]:
        if self._listing is None:
            is_remote = object_store.is_remote(self.root)
            self._listing = sorted(
                object_store.list_file_sizes(self.root) if is_remote else _walk(self._root_path)
            )
        return self._listing

    @functools.cached_property
    def output_directories(self) -> list[str]:
        """The subdirectories that have webseg's ownership marker."""
        return [
            name.removesuffix(_MARKER_SUFFIX) for name in self._get_listing() if name.endswith(_MARKER_SUFFIX)
        ]

    @functools.cached_property
    def names(self) -> list[str]:
        """The sorted names of all files."""
        prefixes = tuple(f"{directory}/" for directory in self.output_directories)
        return [
            name
            for name in self._get_listing()
            if not (name.startswith(prefixes) or _HIDDEN_NAME.search(name))
        ]

    @functools.cached_property
    def directories(self) -> set[str]:
        """The names of the directories that contain a file at any depth."""
        directories = set()
        for directory in {get_parent(name) for name in self.names}:
            while directory:
                directories.add(directory)
                directory = get_parent(directory)
        return directories

    def get_path(self, name: str) -> str:
        return os.path.join(self._root_path, name)

    def get_blob(self, name: str) -> Blob:
        return Blob(self.get_path(name))

    def get_subtree(self, directory: str) -> "FileTree":
        """Returns the tree of a subdirectory, without listing it again."""
        prefix = f"{directory}/"
        listing = [name[len(prefix) :] for name in self._get_listing() if name.startswith(prefix)]
        return FileTree(self.root / directory, listing)

    def find_directory(self, *candidates: str) -> str | None:
        """Returns the first of `candidates` that is a directory, ignoring letter case."""
        directories = {directory.lower(): directory for directory in sorted(self.directories)}
        return next((directories[name.lower()] for name in candidates if name.lower() in directories), None)

    def list_files(self, suffixes: tuple[str, ...], directory: str = "") -> list[str]:
        """Returns the names under `directory` that end with one of the lower-case `suffixes`."""
        prefix = f"{directory}/" if directory else ""
        return [name for name in self.names if name.startswith(prefix) and name.lower().endswith(suffixes)]

    def list_images(self, directory: str = "") -> list[str]:
        """Returns the image names under `directory`, without the masks and overlays that webseg wrote."""
        names = self.list_files(images.SUFFIXES, directory)
        candidates = [name for name in names if name.endswith((".png", signatures.OVERLAY_SUFFIX))]
        paths = list(map(self.get_path, candidates))
        if thread_count := object_store.get_io_thread_count(self.root):
            flags = thread_map(signatures.is_prediction_output, paths, thread_count)
        else:
            flags = map(signatures.is_prediction_output, paths)
        outputs = {name for name, is_output in zip(candidates, flags, strict=True) if is_output}
        return [name for name in names if name not in outputs]

    def list_unused_images(
        self, used_names: Collection[str], reason: str, directory: str = "", siblings_only: bool = False
    ) -> tuple[SkippedFile, ...]:
        """Returns the files with an image suffix under `directory` that are not in `used_names`.

        `siblings_only` restricts them to the directories of `used_names`, which excludes other splits.
        """
        used_names = set(used_names)
        used_directories = set(map(get_parent, used_names))
        return tuple(
            SkippedFile(name, "an output of webseg")
            if signatures.is_prediction_output(self.get_path(name))
            else SkippedFile(name, reason, self.get_blob(name))
            for name in self.list_files(images.SUFFIXES, directory)
            if name not in used_names and (not siblings_only or get_parent(name) in used_directories)
        )


def _walk(directory: str, ancestors: tuple[str, ...] = ()) -> Iterator[str]:
    """Yields relative file paths. It follows symbolic links, except those that form a cycle."""
    if (real_path := os.path.realpath(directory)) in ancestors:
        return
    entries = list(os.scandir(directory))
    if ancestors and any(entry.name == OWNERSHIP_MARKER_FILE for entry in entries):
        yield OWNERSHIP_MARKER_FILE
        return
    for entry in entries:
        if entry.is_dir() and not _HIDDEN_NAME.search(entry.name):
            yield from (f"{entry.name}/{name}" for name in _walk(entry.path, (*ancestors, real_path)))
        else:
            yield entry.name


def list_images(directory: epath.Path) -> list[str]:
    """Returns the sorted relative paths of the images under `directory`."""
    return FileTree(directory).list_images()


def find_child_ignoring_case(directory: epath.Path, names: Iterable[str]) -> epath.Path | None:
    """Returns the entry of `directory` that has the first of `names`, ignoring letter case."""
    entries = {entry.lower(): entry for entry in object_store.list_directory(directory)}
    return next((directory / entries[name.lower()] for name in names if name.lower() in entries), None)


def get_parent(name: str) -> str:
    """Returns the directory part of a relative path, or "" for a top-level name."""
    return name.rpartition("/")[0]


def get_basename(name: str) -> str:
    return name.rpartition("/")[2]


def strip_suffix(name: str) -> str:
    """Returns a path without its file extension."""
    return os.path.splitext(name)[0]


def sample_items(items: list[T], max_count: int) -> list[T]:
    """Returns at most `max_count` of `items` at equal intervals."""
    return items[:: max(-(-len(items) // max_count), 1)]


def read_lines(path: epath.Path) -> list[str]:
    """Returns the non-empty lines of a text file, without surrounding whitespace."""
    return [line.strip() for line in files.read_text(path).splitlines() if line.strip()]
