import collections

import pytest

from data_prep.datasets.dataset import Dataset, Record
from data_prep.storage.files import Blob
from webseg_jax.recipes.fast import combine_masks


def create_dataset(name, count, tags=("cat",)):
    records = tuple(Record(name, Blob(""), tags, digest=str(index)) for index in range(count))
    return Dataset(("background", "cat"), records)


@pytest.mark.parametrize(
    ("true_count", "expected"),
    [(0, {"weak": 100}), (1, {"weak": 99, "true": 8}), (20, {"weak": 80, "true": 80}), (100, {"true": 100})],
)
def test_combine_masks_replaces_weak_masks_and_repeats_true_ones(true_count, expected):
    combined = combine_masks(create_dataset("weak", 100), create_dataset("true", true_count))
    assert collections.Counter(record.name for record in combined.records) == expected


def test_negative_scarcity_falls_gradually_with_negative_images():
    scarcities = [
        (create_dataset("cat", 120) + create_dataset("other", count, ())).compute_negative_scarcity(8)
        for count in (0, 14, 15, 420, 2000)
    ]
    assert scarcities == pytest.approx([1, 0.983, 0.982, 0.5, 0], abs=1e-3)
