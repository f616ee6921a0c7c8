"""The area and the confidence of each class in a predicted mask, and the index entry that stores them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

TABLE_FILE = "predictions.csv"
AREA_COLUMNS = ("class", "pixels", "area_fraction", "confidence")


class ClassArea(NamedTuple):
    class_index: int
    pixel_count: int
    confidence: float  # The mean probability of the class over its pixels.


class IndexEntry(NamedTuple):
    """The result for one image or video. All fields are JSON values."""

    name: str  # The stem of its output files.
    input_name: str  # The path within its dataset.
    output_path: str  # `WrittenMask.path`, relative to the output directory.
    areas: Sequence[ClassArea]
    annotations: dict[str, Any]  # The result of the layout's `encode_annotations`.


def list_class_areas(pixel_counts: np.ndarray, confidence_sums: np.ndarray) -> list[ClassArea]:
    """Returns the classes that have pixels. Both arguments are indexed by class."""
    return [
        ClassArea(
            index, int(pixel_counts[index]), round(float(confidence_sums[index] / pixel_counts[index]), 4)
        )
        for index in np.flatnonzero(pixel_counts).tolist()
    ]


def iterate_area_rows(areas: Sequence[ClassArea], classes: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    """Yields the `AREA_COLUMNS` of each of the `areas` of one mask."""
    total_count = sum(area.pixel_count for area in areas)
    for class_index, pixel_count, confidence in areas:
        yield classes[class_index], pixel_count, f"{pixel_count / total_count:.6f}", confidence
