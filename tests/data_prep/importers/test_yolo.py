import numpy as np
import pytest

from data_prep.errors import UserError
from data_prep.importers import import_dataset
from tests.support.dataset_files import (
    KITE_BOX,
    assert_single_mask,
    get_tags,
    make_noise,
    make_polygon,
    write_files,
    write_images,
)

POLYGON = " ".join(f"{value:.6f}" for value in np.divide(make_polygon(KITE_BOX), [32, 24] * 4))
LABELS = f"0 {POLYGON}\r\n\r\n1 0.75 0.666667 0.375 0.5\n"
NAMES = "names: [kite, boot]\n"


@pytest.mark.parametrize(
    ("contents", "image_name", "suffix"),
    [
        (
            {"data.yaml": "train: images/train\nnames:\n  0: kite\n  1: boot\n"},
            "images/train/a.jpg",
            "@train",
        ),
        (
            {"data.yaml": f"val: ../valid/images\ntest: ../test/images\n{NAMES}"},
            "valid/images/a.jpg",
            "@valid",
        ),
        ({"data.yaml": f"train: ../train/images\n{NAMES}"}, "train/images/a.jpg", "/train"),
        (
            {"toys.yml": f"path: /home/me/toys\ntrain: /home/me/toys/images\nval: images\n{NAMES}"},
            "images/a.jpg",
            "/toys.yml",
        ),
        (
            {"data.yaml": f"train: train.txt\n{NAMES}", "train.txt": "data/images/train/a.jpg"},
            "images/train/a.jpg",
            "",
        ),
        (
            {"configs/a.yaml": f"path: ../toys\rtrain: images\r{NAMES}"},
            "toys/images/a.jpg",
            "/configs/a.yaml",
        ),
        ({"data.yaml": NAMES}, "images/val/a.jpg", "@val"),
        ({"classes.txt": "kite\nboot\n"}, "images/a.jpg", ""),
    ],
)
def test_read_yolo_dataset_finds_images_and_labels(tmp_directory, contents, image_name, suffix):
    label_name = image_name.replace("images", "labels").replace(".jpg", ".txt")
    write_files(tmp_directory, contents | {image_name: make_noise(), label_name: LABELS})
    assert_single_mask(f"{tmp_directory}{suffix}")


def test_read_yolo_dataset_gives_only_tags_for_boxes(tmp_directory):
    write_images(tmp_directory, "images/a.jpg", "images/b.jpg")
    write_files(
        tmp_directory, {"data.yaml": "names: [no, 007]", "labels/a.txt": "0 .5 .5 .1 .1\n1 .5 .5 .1 .1"}
    )
    dataset = import_dataset(tmp_directory)
    assert get_tags(dataset) == {"images/a.jpg": ["no", "007"], "images/b.jpg": []}
    assert not any(record.mask for record in dataset.records)


@pytest.mark.parametrize(
    "line", ["2 .5 .5 .1 .1", "0 10 10 20 10 20 20", "0 .1 .1 .2 .1 .2", "kite .5 .5 .1 .1"]
)
def test_read_yolo_dataset_rejects_invalid_line(tmp_directory, line):
    write_files(tmp_directory, {"data.yaml": NAMES, "images/a.jpg": make_noise(), "labels/a.txt": line})
    with pytest.raises(UserError, match=r"a\.txt has the invalid line"):
        import_dataset(tmp_directory)
