import base64

import numpy as np
import pytest

from data_prep.errors import UserError
from data_prep.importers import import_dataset
from tests.support.dataset_files import (
    assert_single_mask,
    get_skipped,
    get_tags,
    make_blob,
    make_mask,
    make_noise,
    read_masks,
    write_files,
)

BITMAP = base64.b64encode(make_blob(np.ones((8, 12), np.uint8)).data).decode()


def make_document(shapes, **changes):
    return {"shapes": shapes, "imagePath": "..\\images\\a.jpg", "imageHeight": 24, "imageWidth": 32} | changes


@pytest.mark.parametrize("annotation_name", ["images/a.json", "annotations/1.json"])
@pytest.mark.parametrize(
    "shape",
    [
        {"points": [[2, 4], [13, 4], [13, 11], [2, 11]]},
        {"shape_type": "rectangle", "points": [[13, 11], [2, 4]]},
        {"shape_type": "mask", "points": [[2, 4], [13, 11]], "mask": BITMAP},
    ],
)
def test_read_labelme_dataset_draws_shapes_with_their_outline(tmp_directory, annotation_name, shape):
    ignored = {"label": "__ignore__", "shape_type": "rectangle", "points": [[18, 10], [29, 21]]}
    document = make_document([shape | {"label": "kite"}, ignored])
    write_files(
        tmp_directory, {annotation_name: document, "images/a.jpg": make_noise(), "images/b.jpg": make_noise()}
    )
    dataset = assert_single_mask(tmp_directory, make_mask((1, 255)), ("background", "kite"))
    assert get_skipped(dataset) == {"images/b.jpg": "has no labelme JSON file"}


def test_read_labelme_dataset_draws_circle(tmp_directory):
    document = make_document([{"label": "ball", "shape_type": "circle", "points": [[16, 12], [16, 20]]}])
    write_files(tmp_directory, {"a.json": document, "a.jpg": make_noise()})
    assert read_masks(import_dataset(tmp_directory))["a.jpg"].sum() == pytest.approx(np.pi * 8.5**2, rel=0.05)


def test_read_labelme_dataset_reads_flags_as_tags(tmp_directory):
    write_files(
        tmp_directory, {"a.json": make_document([], flags={"cat": True, "dog": False}), "a.jpg": make_noise()}
    )
    assert get_tags(import_dataset(tmp_directory)) == {"a.jpg": ["cat"]}


def test_read_labelme_dataset_requires_split_when_there_are_several(tmp_directory):
    for split in ("train", "val"):
        write_files(tmp_directory / split, {"a.json": make_document([]), "a.jpg": make_noise()})
    with pytest.raises(UserError, match="pick one"):
        import_dataset(tmp_directory)
    assert len(import_dataset(f"{tmp_directory}@val")) == 1
