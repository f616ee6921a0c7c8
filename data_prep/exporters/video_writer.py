"""Writes the outputs for a video as its frames are predicted, by the rules of `MaskWriter`."""

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from data_prep.execution.parallel import thread_map
from data_prep.exporters import class_areas, output_directory, provenance
from data_prep.exporters.mask_writer import MAX_PENDING_PIXELS, WrittenMask
from data_prep.exporters.output_directory import FileState, FileStates, OutputDirectory
from data_prep.imaging import masks, video
from data_prep.imaging.video import VideoFrame
from data_prep.storage import files, object_store

_FRAME_FILE_PATTERN = re.compile(r"\d{6,}\.png")

FramePrediction = tuple[VideoFrame, np.ndarray, np.ndarray]  # A frame, its mask and its confidence sums [C].


class WrittenVideo(NamedTuple):
    masks: WrittenMask  # Its path is the directory of the frames' masks.
    frame_count: int
    pixel_counts: np.ndarray  # [C], over all frames.
    confidence_sums: np.ndarray  # [C], over all frames.


class VideoWriter:
    """Writes `NAME.masks/`, with a mask for each frame and a table, and optionally `NAME.overlay.mp4`."""

    def __init__(
        self, root: epath.Path, classes: tuple[str, ...], writes_overlay: bool, path: epath.Path, name: str
    ) -> None:
        self.path = path
        self.name = name
        self._directory = OutputDirectory(root)
        self._classes = classes
        self._writes_overlay = writes_overlay

    def check_conflicts(self) -> tuple[str, bool]:
        """Like `MaskWriter.check_conflicts`."""
        name, stale_paths = self._resolve_conflicts()
        return name, bool(stale_paths)

    def write_outputs(self, predictions: Iterable[FramePrediction]) -> WrittenVideo:
        """Consumes `predictions` in constant memory. The table and the overlay appear at the end."""
        name, stale_paths = self._resolve_conflicts()
        mask_directory, table_path, overlay_path = self._get_paths(name)
        superseded_paths = [
            self._directory.move_to_superseded(path, "" if path == overlay_path else mask_directory.name)
            for path in stale_paths
        ]
        totals = np.zeros((2, len(self._classes)))
        frame_count = 0

        def write_mask(prediction: FramePrediction) -> tuple[VideoFrame, np.ndarray | None, np.ndarray]:
            frame, mask, confidence_sums = prediction
            png = provenance.embed_source(masks.encode_mask(mask), self._source)
            files.write_bytes(mask_directory / f"{frame.index:06d}.png", png)
            overlay = masks.draw_overlay(frame.pixels, mask) if self._writes_overlay else None
            pixel_counts = masks.count_pixels_per_class(mask)[: len(self._classes)]
            return frame, overlay, np.stack([pixel_counts, confidence_sums])

        def iterate_rows(encoder: video.VideoEncoder | None) -> Iterator[tuple[Any, ...]]:
            nonlocal frame_count, totals
            yield "frame", "seconds", *class_areas.AREA_COLUMNS
            for frame, overlay, frame_totals in thread_map(
                write_mask,
                predictions,
                object_store.get_io_thread_count(mask_directory),
                get_size=lambda prediction: prediction[1].size,
                max_size=MAX_PENDING_PIXELS,
            ):
                if encoder and overlay is not None:
                    encoder.write_frame(overlay, frame)
                frame_count += 1
                totals += frame_totals
                seconds = round(float(frame.timestamp * frame.properties.time_base), 4)
                areas = class_areas.list_class_areas(*frame_totals)
                for row in class_areas.iterate_area_rows(areas, self._classes):
                    yield frame.index, seconds, *row

        with contextlib.ExitStack() as stack:
            staged_table_path = stack.enter_context(self._directory.stage_recorded(table_path, self._source))
            encoder = None
            if self._writes_overlay:
                staged_path = stack.enter_context(self._directory.stage_recorded(overlay_path, self._source))
                encoder = stack.enter_context(video.open_encoder(staged_path))
            files.write_csv(staged_table_path, iterate_rows(encoder))
        return WrittenVideo(WrittenMask(name, str(mask_directory), superseded_paths), frame_count, *totals)

    @functools.cached_property
    def _source(self) -> provenance.ImageSource:
        return provenance.ImageSource(
            path_digest=files.hash_bytes(os.fsencode(self.path)),
            content_digest=output_directory.hash_file(self.path),
        )

    def _get_paths(self, name: str) -> tuple[epath.Path, epath.Path, epath.Path]:
        """Returns the directory of the masks, the table and the overlay."""
        mask_directory = self._directory.root / f"{name}.masks"
        overlay_path = self._directory.root / f"{name}.overlay.mp4"
        return mask_directory, mask_directory / class_areas.TABLE_FILE, overlay_path

    def _resolve_conflicts(self) -> tuple[str, list[epath.Path]]:
        return output_directory.resolve_conflicts(
            self._get_file_states, self.name, self._source, str(self.path)
        )

    def _get_file_states(self, name: str) -> FileStates:
        """Returns only the files that cannot simply be replaced, because a video has many."""
        mask_directory, table_path, overlay_path = self._get_paths(name)
        states = {table_path: self._directory.get_recorded_state(table_path, self._source)}
        for file_name in filter(_FRAME_FILE_PATTERN.fullmatch, object_store.list_directory(mask_directory)):
            state = output_directory.get_embedded_state(mask_directory / file_name, self._source)
            if state != FileState.REPLACEABLE:
                states[mask_directory / file_name] = state
        overlay_state = self._directory.get_recorded_state(overlay_path, self._source)
        if self._writes_overlay or overlay_state == FileState.STALE:
            states[overlay_path] = overlay_state
        return states
