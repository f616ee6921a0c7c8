"""Writes the outputs for each image without losing any file that is already in the output directory."""

import functools
import os
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from etils import epath

from data_prep.datasets.class_names import build_class_lookup_table
from data_prep.datasets.dataset import Record
from data_prep.errors import UserError
from data_prep.execution.parallel import thread_map
from data_prep.exporters import output_directory, provenance
from data_prep.exporters.mask_names import get_image_path
from data_prep.exporters.output_directory import FileState, FileStates, OutputDirectory, get_embedded_state
from data_prep.exporters.png import PngLayout
from data_prep.imaging import images, masks
from data_prep.imaging.signatures import OVERLAY_SUFFIX
from data_prep.imaging.transforms import LazyImage
from data_prep.storage import files, object_store

# Bounds the images that are being written at once. Drawing an overlay takes 7 bytes per pixel.
MAX_PENDING_PIXELS = 64_000_000


class WrittenMask(NamedTuple):
    name: str  # The file name without suffix.
    path: str  # The mask or, in a layout without mask files, the copy of the image.
    superseded_paths: list[str]  # The copies of earlier outputs that had this name.


class MaskWriter:
    """Applies these rules to a file that has the name of a new output:

    - An unedited output for the same image content is replaced.
    - An unedited output for a different image stays, and the new output's name gets a digest as suffix.
    - An output for earlier content of the same path, or for an unknown image, moves to `superseded/`.
    - Any other file causes a `UserError`.
    """

    def __init__(self, layout: PngLayout, model_classes: tuple[str, ...], writes_overlays: bool) -> None:
        self._layout = layout
        self._directory = OutputDirectory(layout.root)
        self._writes_overlays = writes_overlays
        self._lookup_table = (
            None
            if layout.classes == model_classes
            else build_class_lookup_table(model_classes, layout.classes)
        )

    def check_conflicts(self, named_records: Sequence[tuple[Record, str]]) -> list[tuple[str, bool]]:
        """Raises the `UserError` that `write_outputs` would raise, before any work is done.

        Returns (final name, whether files move to `superseded/`) for each record whose name is in use.
        """
        layout = self._layout
        existing_names = {
            output_directory.split_suffix(file_name.casefold())[0]
            for directory in {*layout.mask_directories, *layout.dataset_directories, layout.overlay_directory}
            for file_name in object_store.list_directory(directory)
        }

        def check_record(named_record: tuple[Record, str]) -> tuple[str, bool] | None:
            record, name = named_record
            try:
                source = _identify_source(record)
            except UserError:  # The predictor reports the unreadable image, and nothing is written for it.
                return None
            name, stale_paths = self._resolve_conflicts(record, name, source)
            return name, bool(stale_paths)

        conflicts = (item for item in named_records if item[1].casefold() in existing_names)
        results = thread_map(check_record, conflicts, object_store.get_io_thread_count(layout.root))
        return list(filter(None, results))

    def write_outputs(self, image: LazyImage, mask: np.ndarray, name: str) -> WrittenMask:
        """Writes `mask`, uint8 [H, W] of the model's class indices, and its overlay. Thread-safe."""
        source = _identify_source(image.record)
        name, stale_paths = self._resolve_conflicts(image.record, name, source)
        superseded_paths = [self._directory.move_to_superseded(path) for path in stale_paths]
        if self._lookup_table is not None:
            mask = cv2.LUT(mask, self._lookup_table)
        if mask_paths := self._get_mask_paths(name):
            png = provenance.embed_source(masks.encode_mask(mask), source)
            for path in mask_paths:
                files.write_bytes(path, png)
        dataset_files = self._layout.encode_dataset_files(image, mask, name)
        for path, data in dataset_files.items():
            self._directory.write_recorded(path, data, source)
        if self._writes_overlays:
            jpeg = images.encode_jpeg(masks.draw_overlay(image.pixels, mask))
            files.write_bytes(self._get_overlay_path(name), provenance.embed_source(jpeg, source))
        image.release_pixels()
        return WrittenMask(name, str([*mask_paths, *dataset_files][0]), superseded_paths)

    def _get_mask_paths(self, name: str) -> list[epath.Path]:
        return [directory / f"{name}.png" for directory in self._layout.mask_directories]

    def _get_overlay_path(self, name: str) -> epath.Path:
        return self._layout.overlay_directory / f"{name}{OVERLAY_SUFFIX}"

    def _resolve_conflicts(
        self, record: Record, name: str, source: provenance.ImageSource
    ) -> tuple[str, list[epath.Path]]:
        get_states = functools.partial(self._get_file_states, source=source)
        return output_directory.resolve_conflicts(
            get_states, name, source, get_image_path(record), self._layout.allows_renaming
        )

    def _get_file_states(self, name: str, source: provenance.ImageSource) -> FileStates:
        states = {path: get_embedded_state(path, source) for path in self._get_mask_paths(name)}
        for path in self._layout.list_dataset_paths(name):
            states[path] = self._directory.get_recorded_state(path, source)
        outdated_states = {FileState.STALE, FileState.UNKNOWN_IMAGE}.intersection(states.values())
        if self._writes_overlays or outdated_states:
            overlay_path = self._get_overlay_path(name)
            state = get_embedded_state(overlay_path, source)
            # Editors keep a JPEG's signature, and may drop its source segment. So an overlay without one
            # counts as unedited only if its mask has none either.
            if state == FileState.UNKNOWN_IMAGE and state not in outdated_states:
                state = FileState.USER_FILE
            if self._writes_overlays or state in outdated_states:
                states[overlay_path] = state
        return states


def _identify_source(record: Record) -> provenance.ImageSource:
    return provenance.ImageSource(
        path_digest=files.hash_bytes(os.fsencode(get_image_path(record))),
        content_digest=files.hash_json(files.hash_bytes(record.image.read()), record.image.page_index),
    )
