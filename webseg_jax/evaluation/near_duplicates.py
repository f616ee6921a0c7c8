"""Finds the validation images that are near-duplicates of a model's training images."""

import dataclasses
import functools
from collections.abc import Mapping

from data_prep.datasets import validation
from data_prep.datasets.dataset import Dataset, Record
from data_prep.errors import wrap_parse_errors
from data_prep.execution import process_group
from data_prep.execution.parallel import thread_map
from data_prep.imaging.perceptual_hash import NearDuplicateIndex
from data_prep.storage import files
from webseg_jax.paths import TRAINING_HASHES_FILE
from webseg_jax.segmenter import Segmenter


def load_training_hashes(model: Segmenter) -> dict[str, str]:
    """Maps the perceptual hash of each training image to its name.

    The result is empty if `model` was not loaded from its work directory.
    """
    if model.workdir is None:
        return {}
    path = model.workdir / TRAINING_HASHES_FILE
    with wrap_parse_errors(f"{path} is malformed ({{}}); restore the file"):
        content = files.read_json(path)
        return dict(content["looks"]) if content["model"] == model.digest else {}


def exclude_near_duplicates(
    dataset: Dataset, training_hashes: Mapping[str, str]
) -> tuple[Dataset, dict[str, str]]:
    """Returns `dataset` without near-duplicates, and the matching training image's name for each of those."""
    training_index = NearDuplicateIndex(training_hashes.items())

    def find_training_image(record: Record) -> str:
        return training_index.find_duplicate(validation.add_image_metadata(record).perceptual_hash) or ""

    matches = process_group.flat_map_shards(
        functools.partial(thread_map, find_training_image), dataset.records
    )
    pairs = list(zip(dataset.records, matches, strict=True))
    remaining = dataclasses.replace(dataset, records=tuple(record for record, match in pairs if not match))
    return remaining, {record.name: match for record, match in pairs if match}
