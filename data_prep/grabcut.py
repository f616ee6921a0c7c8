"""GrabCut voting (Shen 2018, Eq. 3): foreground pixels that few GrabCut runs select are set to void."""

import dataclasses
import functools

import cv2
import numpy as np
from etils import epath

from data_prep.datasets import validation
from data_prep.datasets.dataset import Dataset, Record
from data_prep.datasets.manifest import load_dataset, save_dataset
from data_prep.datasets.shards import LabelledRecord, relabel_dataset
from data_prep.errors import UserError, format_list, require
from data_prep.execution import process_group
from data_prep.execution.parallel import thread_map
from data_prep.imaging import images, masks
from data_prep.importers import import_dataset
from data_prep.storage import files
from data_prep.storage.ownership import OutputKind, claim_output_directory

# The constants of the paper's released code.
_MIN_AREA_FRACTION = 0.04
_MIN_BOX_SIDE_FRACTION = 0.2
_MAX_JITTER_FRACTION = 0.05
_BORDER_PIXELS = 4
_BOX_COUNT = 100
_BOX_SAMPLE_COUNT = 499

_CONVERGED_RUN_COUNT = 2
_GMM_SHAPE = (1, 65)  # OpenCV's colour model: 5 components of 13 parameters.


@dataclasses.dataclass(frozen=True)
class GrabCutSettings:
    """The paper's released code corresponds to `runs=100, iterations=5, side=0, settled=0`."""

    threshold: float = 0.7  # t of Eq. 3, as a fraction of the highest vote count in the image.
    runs: int = 5  # Maximum number of GrabCut runs, each with its own jittered box.
    iterations: int = 4  # Per run.
    side: int = 500  # Maximum length in pixels of the longer side during GrabCut; 0 disables resizing.
    settled: float = 0.004  # Stop after two consecutive runs that change less than this fraction of pixels.

    def __post_init__(self) -> None:
        require(1 <= self.runs <= _BOX_COUNT, f"grabcut.runs must be 1 to {_BOX_COUNT}, got {self.runs}")
        require(self.iterations >= 1, f"grabcut.iterations must be at least 1, got {self.iterations}")
        require(self.side >= 0, f"grabcut.side must be at least 0, got {self.side}")
        require(0 <= self.threshold <= 1, f"grabcut.threshold must be 0 to 1, got {self.threshold}")


class ImageRejectedError(Exception):
    """The mask of an image cannot be refined. The message is the rejection reason."""


def refine_mask(
    image: np.ndarray, mask: np.ndarray, query_classes: list[int], settings: GrabCutSettings, seed: int = 0
) -> np.ndarray:
    """Returns `mask` [H, W] with its low-vote foreground set to void.

    `image` is uint8 [H, W, 3]. The boxes are sampled around the pixels of `query_classes`.
    """
    boxes = sample_jittered_boxes(np.isin(mask, query_classes), np.random.default_rng(seed))
    shape = images.limit_longer_side(mask.shape, settings.side or max(mask.shape))
    boxes = np.rint(boxes[: settings.runs] * np.tile(np.divide(shape, mask.shape), 2)).astype(int)
    resized_image = images.resize_image(image, shape)
    is_foreground = masks.resize_mask(mask, shape) % masks.VOID > 0
    votes = np.zeros(shape, np.float32)
    is_kept = is_foreground
    converged_run_count = 0
    cv2.setRNGSeed(seed)  # Seeds the k-means of the colour models. The generator is thread-local.
    for box in boxes:
        votes += _run_grabcut(resized_image, is_foreground, box, settings.iterations)
        was_kept = is_kept
        is_kept = is_foreground & (votes >= settings.threshold * votes.max())
        converged_run_count = (
            converged_run_count + 1 if (was_kept != is_kept).mean() < settings.settled else 0
        )
        if converged_run_count == _CONVERGED_RUN_COUNT:
            break
    if not votes.any():
        raise ImageRejectedError("GrabCut found no foreground")
    return ignore_low_vote_pixels(mask, cv2.resize(votes, mask.shape[::-1]), settings.threshold)


def _run_grabcut(
    image: np.ndarray, is_foreground: np.ndarray, box: np.ndarray, iterations: int
) -> np.ndarray:
    """Returns the foreground of one run, initialized by `is_foreground` and confined to `box`."""
    top, left, bottom, right = box
    window = np.s_[top:bottom, left:right]
    labels = np.full(is_foreground.shape, cv2.GC_BGD, np.uint8)
    labels[window] = np.where(is_foreground[window], cv2.GC_PR_FGD, cv2.GC_PR_BGD)
    background_gmm, foreground_gmm = np.zeros((2, *_GMM_SHAPE))
    try:
        cv2.grabCut(
            image, labels, (0, 0, 0, 0), background_gmm, foreground_gmm, iterations, cv2.GC_INIT_WITH_MASK
        )
    except cv2.error as error:
        raise ImageRejectedError(f"GrabCut failed: {error.err}") from error
    return labels == cv2.GC_PR_FGD


def sample_jittered_boxes(region: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns [100, 4]: the bounding box of `region` as (top, left, bottom, right), with random offsets."""
    if not region.any():
        raise ImageRejectedError("its mask is empty")
    if region.sum() < int(_MIN_AREA_FRACTION * region.size):
        raise ImageRejectedError(f"its class covers under {_MIN_AREA_FRACTION:.0%} of the image")
    left, top, width, height = cv2.boundingRect(region.astype(np.uint8))
    jitter = rng.uniform(-_MAX_JITTER_FRACTION, _MAX_JITTER_FRACTION, (_BOX_SAMPLE_COUNT, 4))
    boxes = np.array([top, left, top + height, left + width]) + np.trunc(
        jitter * [height, width, height, width]
    )
    boxes = np.clip(boxes, _BORDER_PIXELS, np.tile(region.shape, 2) - _BORDER_PIXELS)
    boxes = boxes[(boxes[:, 2:] - boxes[:, :2] >= _MIN_BOX_SIDE_FRACTION * np.array(region.shape)).all(1)]
    if len(boxes) < _BOX_COUNT:
        raise ImageRejectedError(f"its bounding box spans under {_MIN_BOX_SIDE_FRACTION:.0%} of a side")
    return boxes[:_BOX_COUNT]


def ignore_low_vote_pixels(mask: np.ndarray, votes: np.ndarray, threshold: float) -> np.ndarray:
    """Implements Eq. 3: foreground with `votes < threshold * max(votes)` becomes void."""
    return np.where((mask > 0) & (votes < threshold * votes.max()), np.uint8(masks.VOID), mask)


def refine_dataset(dataset: Dataset, directory: epath.Path, settings: GrabCutSettings) -> Dataset:
    """Applies `refine_mask` on all cores. Each image is one shard, so a rerun skips finished images."""

    def label_record(record: Record) -> LabelledRecord:
        assert record.mask
        mask = masks.read_mask(record.mask)
        image = images.resize_image(images.read_image(record.image, mask.shape), mask.shape)
        query_classes = dataset.get_class_indices(record.tags)
        try:
            refined_mask = refine_mask(image, mask, query_classes, settings, seed=int(record.digest[:7], 16))
        except ImageRejectedError as error:
            return record.replace(rejection_reason=str(error)), None
        return record, masks.encode_mask(refined_mask)

    label_records = functools.partial(thread_map, label_record)
    return relabel_dataset(dataset, directory, label_records, "GrabCut", shard_size=1)


def grabcut(
    data: epath.PathLike, out: epath.PathLike, settings: GrabCutSettings = GrabCutSettings()
) -> Dataset:
    """Refines the masks of `data`, and writes a prepared dataset to `out`. Repeating the call resumes it."""
    output_directory = files.resolve_path(out)
    dataset = import_dataset(data)
    if names := [record.name for record in dataset.records if record.mask is None]:
        raise UserError(f"{data} has no masks for {format_list(names, 2)}; add a mask for every image")
    require(
        output_directory != files.resolve_path(data),
        f"--out {out} is the input dataset; pass a new directory to --out",
    )
    process_group.run_on_main_process(lambda: claim_output_directory(output_directory, OutputKind.GRABCUT))

    dataset = validation.add_content_digests(dataset, keep_masks=True)
    image_paths = [record.image.path for record in dataset.records]
    cache_key = files.hash_json(dataset.fingerprint, image_paths, dataclasses.asdict(settings))
    shard_directory = output_directory / f"work-{cache_key[:16]}"
    validated = validation.validate_dataset(
        shard_directory / "input", dataset, classes=dataset.classes, keep_masks=True
    )
    refined = refine_dataset(validated, shard_directory, settings)
    rejected_records = dataset.rejected_records + validated.rejected_records + refined.rejected_records
    refined = dataclasses.replace(refined, rejected_records=rejected_records)
    process_group.run_on_main_process(lambda: save_dataset(refined, output_directory))
    return load_dataset(output_directory)
