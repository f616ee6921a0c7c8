import pytest

from data_prep.errors import UserError
from data_prep.importers import import_dataset
from tests.support.dataset_files import (
    assert_single_mask,
    get_skipped,
    make_mask,
    make_noise,
    write_files,
    write_images,
)

CLASS_LIST = {"classes.txt": "background\nkite\nboot\n"}


@pytest.mark.parametrize(
    ("image_name", "mask_name", "suffix"),
    [
        ("images/a.jpg", "masks/a.png", ""),
        ("Images/x/a.JPG", "Masks/x/a.JPG.png", ""),
        ("img_dir/train/a.jpg", "ann_dir/train/a.png", ""),
        ("images/validation/a.jpg", "annotations/validation/a.png", "@val"),
        ("train/image/a.jpg", "train/label/a.png", "@train"),
        ("train/image/a.jpg", "train/label/a.png", ""),
        ("train/a.jpg", "train_masks/a_mask.gif", "@train"),
        ("val/a.png", "valannot/a.png", ""),
        ("imgs/image_1.jpg", "gt/mask_1.png", ""),
        ("images/a.jpg", "labels/a_L.png", ""),
        ("a.jpg", "a_mask.png", ""),
        ("train/a_jpg.rf.1.jpg", "train/a_jpg.rf.1_mask.png", "@train"),
        ("export/images/a.jpg", "export/masks/a-seg.png", ""),
    ],
)
def test_read_mask_pairs_matches_usual_names(tmp_directory, image_name, mask_name, suffix):
    write_files(tmp_directory, CLASS_LIST | {image_name: make_noise(), mask_name: make_mask()})
    assert not assert_single_mask(f"{tmp_directory}{suffix}").skipped_files


def test_read_mask_pairs_rejects_image_without_mask(tmp_directory):
    write_images(tmp_directory, "images/a.jpg", "images/a_2.jpg")
    write_files(tmp_directory, CLASS_LIST | {"masks/a_2.png": make_mask()})
    with pytest.raises(UserError, match=r"has no mask for a\.jpg"):
        import_dataset(tmp_directory)


def test_read_mask_pairs_reports_mask_without_image(tmp_directory):
    write_files(
        tmp_directory,
        CLASS_LIST | {"images/a.jpg": make_noise(), "masks/a.png": make_mask(), "masks/b.png": make_mask()},
    )
    assert get_skipped(import_dataset(tmp_directory)) == {"masks/b.png": "a mask without an image"}


def test_read_mask_pairs_requires_class_list(tmp_directory):
    write_files(tmp_directory, {"images/a.jpg": make_noise(), "masks/a.png": make_mask()})
    with pytest.raises(UserError, match=r"has no classes\.txt"):
        import_dataset(tmp_directory)


@pytest.mark.parametrize(("values", "expected"), [((0, 255), (0, 1)), ((1, 255), (1, 255))])
def test_read_mask_pairs_reads_255_as_class_unless_1_occurs(tmp_directory, values, expected):
    class_list = {"classes.txt": "\ufeffBackground\r\n\r\n cat \r\n"}
    write_files(tmp_directory, class_list | {"images/a.png": make_noise(), "masks/a.png": make_mask(values)})
    assert_single_mask(tmp_directory, make_mask(expected), ("background", "cat"))
