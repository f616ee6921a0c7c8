"""The `predict` workflow: writes the masks or annotations of images and videos."""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

from etils import epath

from data_prep.arguments import as_list
from data_prep.datasets.dataset import Record
from data_prep.errors import UserError, capture_user_error, require, require_choice
from data_prep.execution import process_group
from data_prep.execution.parallel import thread_map
from data_prep.execution.progress import track_progress
from data_prep.exporters import MASK_LAYOUTS
from data_prep.exporters.mask_names import assign_mask_names, get_image_path
from data_prep.exporters.mask_writer import MAX_PENDING_PIXELS, MaskWriter, WrittenMask
from data_prep.exporters.output_index import OutputIndex, parse_entry
from data_prep.exporters.video_writer import FramePrediction, VideoWriter
from data_prep.imaging import masks, video
from data_prep.imaging.transforms import LazyImage
from data_prep.importers import import_images
from data_prep.storage import files, object_store
from webseg_jax.inference.mask_decoder import DecodedMask
from webseg_jax.inference.predictor import MaskOptions
from webseg_jax.segmenter import Segmenter, load

# The result for one input, in JSON values. It has either `error`, or `path`, `written` (a `WrittenMask`),
# `entry` (an `IndexEntry`), `is_renamed` and, for a video, `frame_count`.
_Outcome = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Predictions:
    # Maps the path of each image to the path of its mask or, for COCO and YOLO, of its annotated copy. A
    # video maps to the directory of its masks.
    masks: dict[str, str]
    unreadable: list[str]  # One error message for each image or video without a result.
    classes: tuple[str, ...]  # The class of each mask value.
    renamed: list[str]  # The inputs whose usual output name holds the output for a different input.
    superseded: list[str]  # The new paths of earlier outputs that were moved instead of replaced.
    frame_counts: dict[str, int]  # Maps the path of each video to its number of frames.


def predict(
    model: Segmenter | epath.PathLike,
    inputs: epath.PathLike | Iterable[epath.PathLike],
    out: epath.PathLike,
    overlay: bool = False,
    format: str = "model",
    *,
    threshold: float = 0.0,
    allow_code: bool = False,
) -> Predictions:
    """Writes to the directory `out` a mask for each image and video frame of `inputs` (files or DATA).

    `model` is a `Segmenter`, or a path that `load` opens with `allow_code`. With `overlay`, each mask is also
    drawn over its image. `format` is a key of `MASK_LAYOUTS`. A pixel whose class has a probability below
    `threshold` becomes background. `MaskWriter` documents how existing files in `out` are treated.
    """
    require_choice("format", format, MASK_LAYOUTS)
    MaskOptions(threshold=threshold)  # Validates the value before anything is written.
    specs = as_list(inputs)
    require(bool(specs), "inputs is empty; pass at least one image file or directory")
    root = files.resolve_path(out)
    require(
        root.is_dir() or not video.is_video_path(root),
        f"{out} names a video; set --out to a directory, which receives NAME.overlay.mp4 with --overlay",
    )
    named_records, named_videos = _list_inputs(specs)
    require(not named_videos or format == "model", f"--format {format} takes no video; omit --format")
    segmenter = load(model, allow_code)
    index = OutputIndex(root, format, segmenter.classes, str(specs[0]))
    writer = MaskWriter(index.layout, segmenter.classes, writes_overlays=overlay)
    video_writers = [VideoWriter(root, segmenter.classes, overlay, *item) for item in named_videos]

    process_group.run_on_main_process(index.check_directory)
    conflicts = [
        *process_group.flat_map_shards(writer.check_conflicts, named_records),
        *process_group.flat_map_shards(lambda shard: map(VideoWriter.check_conflicts, shard), video_writers),
    ]
    superseded_paths = process_group.run_on_main_process(lambda: index.begin_prediction(conflicts))

    job = _Job(segmenter, threshold, index)
    encoded_outcomes = [
        *process_group.flat_map_shards(
            lambda shard: map(json.dumps, job.predict_images(writer, shard)), named_records
        ),
        *process_group.flat_map_shards(
            lambda shard: map(json.dumps, job.predict_videos(shard)), video_writers
        ),
    ]
    outcomes = list(map(json.loads, encoded_outcomes))
    results = {outcome["path"]: outcome for outcome in outcomes if "error" not in outcome}
    entries = [parse_entry(result["entry"]) for result in results.values()]
    process_group.run_on_main_process(lambda: index.add_entries(entries))
    written_masks = {path: WrittenMask(*result["written"]) for path, result in results.items()}
    return Predictions(
        masks={path: mask.path for path, mask in written_masks.items()},
        unreadable=[outcome["error"] for outcome in outcomes if "error" in outcome],
        classes=index.layout.classes,
        renamed=[path for path, result in results.items() if result["is_renamed"]],
        superseded=superseded_paths
        + [path for mask in written_masks.values() for path in mask.superseded_paths],
        frame_counts={
            path: result["frame_count"] for path, result in results.items() if "frame_count" in result
        },
    )


def _list_inputs(
    specs: Sequence[epath.PathLike],
) -> tuple[list[tuple[Record, str]], list[tuple[epath.Path, str]]]:
    """Returns the distinct images and the distinct videos of `specs`, each with its output name."""
    image_records: dict[files.Blob, Record] = {}
    video_records = {}
    for spec in specs:
        if video.is_video_path(spec) and (path := files.resolve_path(spec)).is_file():
            video.require_video_support()
            video_records[path] = Record(path.name, files.Blob(str(path)))
        else:
            image_records |= {record.image: record for record in import_images(spec).records}
    records = list(image_records.values())
    video_names = assign_mask_names(list(video_records.values()))
    return (
        list(zip(records, assign_mask_names(records), strict=True)),
        list(zip(video_records, video_names, strict=True)),
    )


@dataclasses.dataclass(frozen=True)
class _Job:
    """Predicts the inputs of one process."""

    model: Segmenter
    threshold: float
    index: OutputIndex

    def predict_images(
        self, writer: MaskWriter, named_records: Sequence[tuple[Record, str]]
    ) -> Iterator[_Outcome]:
        names_by_image = {record.image: name for record, name in named_records}
        errors: list[_Outcome] = []

        def write_prediction(prediction: tuple[LazyImage, DecodedMask]) -> _Outcome:
            image, (mask, confidence_sums) = prediction
            name = names_by_image[image.record.image]
            written = writer.write_outputs(image, mask, name)
            pixel_counts = masks.count_pixels_per_class(mask)
            return {
                "path": get_image_path(image.record),
                "written": written,
                "entry": self.index.build_entry(
                    image.record.name, written, pixel_counts, confidence_sums, mask
                ),
                "is_renamed": written.name != name,
            }

        predictions = self.model.predict_masks_with_confidence(
            (LazyImage(record) for record, _ in named_records),
            self.threshold,
            on_error=lambda _, error: errors.append({"error": str(error)}),
        )
        outcomes = thread_map(
            write_prediction,
            predictions,
            object_store.get_io_thread_count(self.index.layout.root),
            get_size=lambda prediction: prediction[1].mask.size,
            max_size=MAX_PENDING_PIXELS,
        )
        yield from track_progress(outcomes, "predicting", len(named_records))
        yield from errors

    def predict_videos(self, writers: Sequence[VideoWriter]) -> Iterator[_Outcome]:
        for writer in writers:
            outcome = capture_user_error(self._predict_video, writer)
            yield {"error": str(outcome)} if isinstance(outcome, UserError) else outcome

    def _predict_video(self, writer: VideoWriter) -> _Outcome:
        frames = video.iterate_frames(writer.path)
        first_frame = next(frames)  # An unreadable video fails here, before its earlier outputs move.
        results = self.model.predict_masks_with_confidence(
            itertools.chain([first_frame], frames), self.threshold
        )
        predictions = (cast(FramePrediction, (frame, *result)) for frame, result in results)
        written, frame_count, pixel_counts, confidence_sums = writer.write_outputs(
            track_progress(predictions, writer.path.name, first_frame.properties.frame_count, unit="frame")
        )
        return {
            "path": str(writer.path),
            "written": written,
            "entry": self.index.build_entry(writer.path.name, written, pixel_counts, confidence_sums),
            "is_renamed": written.name != writer.name,
            "frame_count": frame_count,
        }
