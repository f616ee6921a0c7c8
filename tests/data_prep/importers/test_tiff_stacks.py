import numpy as np
import pytest
from PIL import Image

from data_prep.datasets.manifest import save_dataset
from data_prep.errors import UserError
from data_prep.imaging import images
from data_prep.importers import import_dataset, import_images
from tests.support.dataset_files import (
    get_skipped,
    make_blob,
    make_mask,
    make_noise,
    prepare_dataset,
    write_files,
)

PAGES = [make_noise(seed) for seed in range(3)]
MASKS = [make_mask(values) for values in ((1, 0), (0, 2), (1, 2))]


def write_stacks(root, mask_count):
    for name, pages in (("images/a.tif", PAGES), ("masks/a.tif", MASKS[:mask_count])):
        blob = make_blob(pages[0], "TIFF", save_all=True, append_images=list(map(Image.fromarray, pages[1:])))
        write_files(root, {name: blob, "classes.txt": "background\nkite\nboot"})


def test_expand_tiff_stacks_pairs_pages_in_stored_dataset(tmp_directory):
    write_stacks(tmp_directory / "in", mask_count=3)
    save_dataset(prepare_dataset(tmp_directory / "in", tmp_directory / "out"), tmp_directory / "out")
    dataset = import_dataset(tmp_directory / "out")
    records = sorted(dataset.records, key=lambda record: record.name)
    assert [record.name for record in records] == ["a.tif", "a.tif#2", "a.tif#3"]
    assert len({record.digest for record in records}) == 3
    np.testing.assert_array_equal([images.read_image(record.image) for record in records], PAGES)
    np.testing.assert_array_equal([dataset.read_mask(record) for record in records], MASKS)


def test_expand_tiff_stacks_reports_pages_without_mask(tmp_directory):
    write_stacks(tmp_directory, mask_count=1)
    assert list(get_skipped(import_dataset(tmp_directory))) == ["a.tif#2", "a.tif#3"]
    assert len(import_images(tmp_directory)) == 3


def test_expand_tiff_stacks_rejects_different_page_counts(tmp_directory):
    write_stacks(tmp_directory, mask_count=2)
    with pytest.raises(UserError, match=r"has 2 pages but its image a\.tif has 3"):
        import_dataset(tmp_directory)
