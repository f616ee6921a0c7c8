"""The list of a finished run's images that `webseg review` shows. Reading it does not import JAX."""

import dataclasses
from typing import Any

from etils import epath

from data_prep.datasets.dataset import Record
from data_prep.datasets.manifest import parse_record, serialize_record
from data_prep.errors import require, wrap_parse_errors
from data_prep.storage import files
from webseg_jax import paths

FORMAT = 1


@dataclasses.dataclass(frozen=True, slots=True)
class ReviewImage:
    record: Record  # It has the tags that the run trained on, or a `rejection_reason`.
    is_restorable: bool = False  # Whether a decision can override the rejection.
    has_true_mask: bool = False  # Whether the user's data has a mask that the run trained on.


@dataclasses.dataclass(frozen=True)
class ReviewIndex:
    model_digest: str
    classes: tuple[str, ...]
    feature_size: int  # The input size at which features are cached, or 0 for a fine-tuned backbone.
    engine: dict[str, Any]  # The run's `EngineSettings`, which locate the feature cache.
    images: dict[str, ReviewImage]  # By the image's digest or, if it is unreadable, that of its path.


def get_index_path(workdir: epath.Path) -> epath.Path:
    return workdir / paths.REVIEW_DIRECTORY / paths.REVIEW_INDEX_FILE


def save_review_index(workdir: epath.Path, index: ReviewIndex) -> None:
    """Writes a header line, and then one manifest line for each image."""
    header = {
        "format": FORMAT,
        "model": index.model_digest,
        "classes": index.classes,
        "feature_size": index.feature_size,
        "engine": index.engine,
    }
    directory = str(workdir)
    rows = (
        serialize_record(image.record, directory)
        | {"id": image_id, "restorable": image.is_restorable, "true_mask": image.has_true_mask}
        for image_id, image in index.images.items()
    )
    files.write_jsonl(get_index_path(workdir), [header, *rows])


def load_review_index(workdir: epath.Path) -> ReviewIndex:
    path = get_index_path(workdir)
    require(
        path.exists(),
        f"{workdir} has no finished run to review; give the --workdir of `webseg learn` or `extend`, and "
        "run that command again if it was interrupted or an earlier version ran it",
    )
    rows = files.iterate_jsonl(path)
    header: dict[str, Any] = next(rows, {})
    files.check_format_version(header, FORMAT, path)
    directory = str(workdir)
    with wrap_parse_errors(f"{path} is incomplete; run the same `webseg learn` command again"):
        images = {
            row["id"]: ReviewImage(parse_record(row, directory, {}), row["restorable"], row["true_mask"])
            for row in rows
        }
        return ReviewIndex(
            header["model"], tuple(header["classes"]), header["feature_size"], header["engine"], images
        )
