import pathlib

import numpy as np
import pytest

from data_prep.datasets.manifest import save_dataset
from data_prep.errors import UserError
from data_prep.importers import import_dataset
from tests.support.dataset_files import prepare_dataset, write_files


def test_load_dataset_reads_moved_directory(synthetic_data_directory, tmp_directory):
    dataset = prepare_dataset(synthetic_data_directory / "val", tmp_directory / "old")
    save_dataset(dataset, tmp_directory / "old")
    expected = dataset.read_mask(dataset.records[0])
    pathlib.Path(tmp_directory / "old").rename(tmp_directory / "new")
    moved = import_dataset(tmp_directory / "new")
    assert moved.fingerprint == dataset.fingerprint
    np.testing.assert_array_equal(moved.read_mask(moved.records[0]), expected)


def test_load_dataset_rejects_newer_format(tmp_directory):
    write_files(tmp_directory, {"manifest.jsonl": {"image": "a.jpg"}, "dataset.json": {"format": 99}})
    with pytest.raises(UserError, match="format version 99"):
        import_dataset(tmp_directory)
