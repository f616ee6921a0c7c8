"""The files that describe a whole output directory: its class list, its table and any annotation file.

They are generated from an index of all results in the directory, to which each prediction adds.
"""

import contextlib
import functools
import itertools
import json
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from etils import epath

from data_prep.datasets.class_names import match_classes
from data_prep.errors import UserError, format_list, require, wrap_parse_errors
from data_prep.exporters import MASK_LAYOUTS, class_areas
from data_prep.exporters.class_areas import ClassArea, IndexEntry
from data_prep.exporters.mask_writer import WrittenMask
from data_prep.exporters.output_directory import ALL_INPUTS, OutputDirectory, reject_user_file
from data_prep.storage import files, locks, object_store

FORMAT = 1


class _StoredIndex(NamedTuple):
    layout_name: str
    classes: tuple[str, ...]
    entries: list[IndexEntry]  # Only those whose output still exists.


class OutputIndex:
    """Only the main process calls `check_directory`, `begin_prediction` and `add_entries`."""

    def __init__(
        self, root: epath.Path, layout_name: str, model_classes: tuple[str, ...], dataset_spec: str
    ) -> None:
        self.layout = MASK_LAYOUTS[layout_name](root, model_classes, dataset_spec)
        self._layout_name = layout_name
        self._directory = OutputDirectory(root)
        self._index_path = self._directory.state_directory / "index.json"
        is_identity = model_classes == self.layout.classes
        self._mask_values = (
            list(range(len(model_classes)))
            if is_identity
            else match_classes(model_classes, self.layout.classes)
        )

    def check_directory(self) -> None:
        """Raises a `UserError` if the directory has another format, or an index file that was edited."""
        stored = self._read_index()
        require(
            stored.layout_name == self._layout_name or not stored.entries,
            f"{self.layout.root} holds predictions with --format {stored.layout_name}; "
            "set --out to another directory",
        )
        self.layout.prepare_directory()
        self._check_index_files()

    def begin_prediction(self, conflicts: Sequence[tuple[str, bool]]) -> list[str]:
        """Writes the class list. `conflicts` are the results of `check_conflicts` for all inputs.

        Returns the path of a copy of the annotation file, if the image of one of its annotations has changed.
        """
        replaced_names = {name for name, is_stale in conflicts if not is_stale}
        self._check_classes(self._read_index(), replaced_names)
        with self._lock_index():
            for path, text in self._list_outdated_class_files():
                self._directory.write_recorded(path, text.encode(errors="replace"), ALL_INPUTS)
        annotation_path = self.layout.root / self.layout.annotation_file
        if any(is_stale for _, is_stale in conflicts) and annotation_path.is_file():
            return [self._directory.copy_to_superseded(annotation_path)]
        return []

    def build_entry(
        self,
        input_name: str,
        written: WrittenMask,
        pixel_counts: np.ndarray,
        confidence_sums: np.ndarray,
        mask: np.ndarray | None = None,
    ) -> IndexEntry:
        """Describes one result. `pixel_counts` and `confidence_sums` are indexed by the model's classes."""
        totals = (
            np.bincount(self._mask_values, values[: len(self._mask_values)])
            for values in (pixel_counts, confidence_sums)
        )
        return IndexEntry(
            name=written.name,
            input_name=os.path.basename(input_name) if os.path.isabs(input_name) else input_name,
            output_path=written.path.removeprefix(str(self.layout.root)).lstrip("/"),
            areas=class_areas.list_class_areas(*totals),
            annotations={} if mask is None else self.layout.encode_annotations(mask),
        )

    def add_entries(self, new_entries: Sequence[IndexEntry]) -> None:
        """Adds `new_entries` to the index, and generates the table and the annotation file again."""
        layout = self.layout
        with self._lock_index():
            stored = self._read_index()
            # Both checks are repeated, because the user or another run may have changed the directory.
            self._check_classes(stored, {entry.name for entry in new_entries})
            entries = list({entry.output_path: entry for entry in [*stored.entries, *new_entries]}.values())
            content = {"format": FORMAT, "layout": self._layout_name, "classes": layout.classes}
            files.write_bytes(self._index_path, json.dumps(content | {"entries": entries}).encode())
            self._check_index_files()
            rows = (
                (entry.input_name, entry.output_path, *row)
                for entry in entries
                for row in class_areas.iterate_area_rows(entry.areas, layout.classes)
            )
            with self._directory.stage_recorded(layout.root / class_areas.TABLE_FILE, ALL_INPUTS) as path:
                files.write_csv(path, itertools.chain([("image", "output", *class_areas.AREA_COLUMNS)], rows))
            if layout.annotation_file:
                data = layout.encode_annotation_file(entries)
                self._directory.write_recorded(layout.root / layout.annotation_file, data, ALL_INPUTS)
            layout.write_index([entry.name for entry in new_entries])

    def _lock_index(self) -> contextlib.AbstractContextManager[None]:
        return locks.lock_directory(self._directory.state_directory, wait=True)

    def _check_classes(self, stored: _StoredIndex, replaced_names: set[str]) -> None:
        """Earlier outputs that stay must keep the meaning of their values, as they do after `extend`."""
        remaining_paths = [entry.output_path for entry in stored.entries if entry.name not in replaced_names]
        if remaining_paths and stored.classes != self.layout.classes[: len(stored.classes)]:
            raise UserError(
                f"{self.layout.root} holds predictions with other classes "
                f"({format_list(remaining_paths, 3)}); set --out to another directory"
            )

    def _check_index_files(self) -> None:
        names = filter(None, (class_areas.TABLE_FILE, self.layout.annotation_file))
        paths = [*(self.layout.root / name for name in names), *dict(self._list_outdated_class_files())]
        for path in paths:
            reject_user_file(path, self._directory.get_recorded_state(path, ALL_INPUTS))

    def _list_outdated_class_files(self) -> list[tuple[epath.Path, str]]:
        """Returns the class files to write. A file that already lists the right classes stays as it is."""
        parse = self.layout.parse_class_file
        outdated_files = []
        for name, text in self.layout.build_class_files().items():
            path = self.layout.root / name
            existing_text = path.read_bytes().decode("utf-8-sig", "replace") if path.exists() else ""
            if parse(name, existing_text) != parse(name, text):
                outdated_files.append((path, text))
        return outdated_files

    def _read_index(self) -> _StoredIndex:
        if not self._index_path.exists():
            return _StoredIndex(self._layout_name, (), [])
        content = files.read_json(self._index_path)
        files.check_format_version(content, FORMAT, self._index_path)
        list_names = functools.cache(
            lambda parent: set(object_store.list_directory(self.layout.root / parent))
        )
        with wrap_parse_errors(f"{self._index_path} is damaged ({{}}); set --out to another directory"):
            entries = [
                entry
                for entry in map(parse_entry, content["entries"])
                if os.path.basename(entry.output_path) in list_names(os.path.dirname(entry.output_path))
            ]
            return _StoredIndex(content["layout"], tuple(content["classes"]), entries)


def parse_entry(fields: Sequence[object]) -> IndexEntry:
    """Returns the entry whose JSON form is `fields`."""
    entry = IndexEntry._make(fields)
    return entry._replace(areas=list(map(ClassArea._make, entry.areas)))
