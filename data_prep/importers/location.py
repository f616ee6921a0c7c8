"""The parsed DATA argument, and the names of splits."""

import dataclasses
import re
from collections.abc import Collection

from etils import epath

from data_prep.errors import UserError, format_list
from data_prep.importers.file_discovery import FileTree
from data_prep.storage import files

_SPLIT_ALIASES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


class SplitError(UserError):
    """The requested split does not exist, or none was requested and there are several."""

    def __init__(self, location: "DatasetLocation", available_splits: Collection[str]) -> None:
        self.available_splits = sorted(filter(None, available_splits))
        if not self.available_splits:
            super().__init__(f"{location.path} has no split {location.split!r}; omit @{location.split}")
            return
        cause = f"no split {location.split!r}, but " if location.split else ""
        super().__init__(
            f"{location.path} has {cause}the splits {format_list(self.available_splits, limit=12)}; "
            f"pick one, as in {location.path}@{self.available_splits[0]}"
        )


@dataclasses.dataclass(frozen=True)
class DatasetLocation:
    """The argument of every importer."""

    path: epath.Path
    split: str | None
    tree: FileTree  # Of `path`, or of its parent if it is a file. It is listed on first use.

    @classmethod
    def from_spec(cls, dataset_spec: epath.PathLike) -> "DatasetLocation":
        """Parses `PATH` or `PATH@SPLIT`."""
        path = files.resolve_path(dataset_spec)
        split = None
        if not path.exists() and "@" in str(path):
            prefix, suffix = str(path).rsplit("@", 1)
            if "/" not in suffix or files.resolve_path(prefix).exists():
                path = files.resolve_path(prefix)
                split = suffix or None
        if not path.exists():
            raise UserError(f"{path} does not exist; check the path")
        return cls(path, split, FileTree(path if path.is_dir() else path.parent))

    @property
    def is_file(self) -> bool:
        return self.path != self.tree.root

    def get_subdirectory(self, directory: str) -> "DatasetLocation":
        """Returns the location of a subdirectory, with no split."""
        subtree = self.tree.get_subtree(directory)
        return DatasetLocation(subtree.root, None, subtree)

    def select_split(self, available_splits: Collection[str]) -> str:
        """Returns the requested one of `available_splits` or, if none was requested, the only one."""
        if self.split is None and len(available_splits) == 1:
            return next(iter(available_splits))
        if self.split is not None and (split := find_split(self.split, available_splits)) is not None:
            return split
        raise SplitError(self, available_splits)


def get_canonical_split(name: str) -> str | None:
    """Returns "train", "val" or "test" for a name such as `Valid` or `train2017`, and else None."""
    return _SPLIT_ALIASES.get(re.sub(r"20\d\d$", "", name.lower()))


def find_split(requested_split: str, available_splits: Collection[str]) -> str | None:
    """Returns the available split with the requested name, or else the only one with an equivalent name."""
    if requested_split in available_splits:
        return requested_split
    requested_name = _SPLIT_ALIASES.get(requested_split.lower(), requested_split.lower())
    matches = [
        name for name in available_splits if requested_name in (name.lower(), get_canonical_split(name))
    ]
    return matches[0] if len(matches) == 1 else None


def extract_split(name: str) -> str | None:
    """Returns the last word of a path that names a split, such as `train` in `train/labels.json`."""
    return next((word for word in reversed(re.split(r"[/_.\s-]", name)) if get_canonical_split(word)), None)
