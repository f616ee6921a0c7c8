"""Finds the image file to which an annotation refers."""

import collections
import functools
import itertools
import os
import posixpath
import unicodedata
import urllib.parse
from collections.abc import Sequence

from data_prep.errors import UserError, format_list
from data_prep.importers.file_discovery import FileTree, get_basename, get_parent, strip_suffix


class ImageResolver:
    """Resolves paths that may have backslashes, another machine's prefix, another case, or no extension."""

    def __init__(self, tree: FileTree) -> None:
        self._tree = tree
        self._names = set(tree.names)

    def find_image(
        self, reference: str, annotation_name: str, directories: Sequence[str] = ("",)
    ) -> str | None:
        """Returns the name in the tree, or the path outside of it, of the image `reference`; or None.

        A relative reference is tried in each of `directories`, which also break ties between equal names.
        """
        path = reference.replace("\\", "/")
        joined_paths = [posixpath.normpath(posixpath.join(directory, path)) for directory in directories]
        for name in joined_paths:
            if name in self._names:
                return name
        for name in joined_paths:
            if name.startswith(("/", "../")) and os.path.isfile(self._tree.get_path(name)):
                return name
        matches = self._match_trailing_parts(path) or self._match_trailing_parts(urllib.parse.unquote(path))
        for directory in filter(None, directories):
            matches = [name for name in matches if name.startswith(f"{directory}/")] or matches
        if len(matches) > 1:
            raise UserError(
                f"{reference!r} in {self._tree.get_path(annotation_name)} may be {format_list(matches)}; "
                "give its whole path"
            )
        return matches[0] if matches else None

    def _match_trailing_parts(self, path: str) -> list[str]:
        """Returns the images with the file name of `path` that share the most parent directories with it."""
        *parents, file_name = _normalize_path(posixpath.normpath(path)).split("/")
        names = self._names_by_file_name.get(file_name, [])
        scores = [_count_common_parents(parents, _normalize_path(name).split("/")[:-1]) for name in names]
        best_score = max(scores, default=0)
        # `cat/1.jpg` is missing, and is not `dog/1.jpg`, if the directory `cat` exists.
        if not best_score and "/".join(parents) in self._normalized_directories:
            return [name for name in names if not get_parent(name)]
        return [name for name, score in zip(names, scores, strict=True) if score == best_score]

    @functools.cached_property
    def _normalized_directories(self) -> set[str]:
        return {
            _normalize_path(get_parent(name)) for names in self._names_by_file_name.values() for name in names
        } - {""}

    @functools.cached_property
    def _names_by_file_name(self) -> dict[str, list[str]]:
        """Indexes each image by its file name with and without the extension."""
        index = collections.defaultdict(list)
        for name in self._tree.list_images():
            file_name = _normalize_path(get_basename(name))
            index[file_name].append(name)
            index[strip_suffix(file_name)].append(name)
        return index


def _normalize_path(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()


def _count_common_parents(first: list[str], second: list[str]) -> int:
    """Returns the length of the common suffix of two lists of directory names."""
    pairs = zip(reversed(first), reversed(second), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
