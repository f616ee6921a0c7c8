"""Reading a dataset with a corrupt annotation file either succeeds or raises a UserError."""

import contextlib
import json
import random

import pytest

from data_prep.errors import UserError
from data_prep.importers import import_dataset, load_dataset_captions
from tests.support.dataset_files import make_mask, make_noise, read_masks, write_files

MANIFEST_ROW = {
    "image": "images/a.jpg",
    "tags": ["cat"],
    "mask": "masks/a.png",
    "web": True,
    "name": "a",
    "height": 12,
}
SEGMENTATIONS = [[[1, 1, 9, 1, 9, 9]], {"size": [24, 32], "counts": [50, 100, 618]}, []]
COCO = {
    "categories": [{"id": 3, "name": "cat"}],
    "images": [{"id": 1, "file_name": "a.jpg", "height": 24, "width": 32}],
    "annotations": [
        {"image_id": 1, "category_id": 3, "bbox": [1, 1, 4, 4], "segmentation": segmentation}
        for segmentation in SEGMENTATIONS
    ],
}
LABELME_SHAPES = [
    {"label": "cat", "shape_type": kind, "points": [[1, 1], [9, 5]]}
    for kind in ("polygon", "rectangle", "circle")
]
LAYOUTS = {
    "table": {
        "labels.csv": 'image,labels\na.jpg,"cat;dog"\n',
        "captions.jsonl": {"image": "a.jpg", "caption": "a"},
    },
    "masks": {"classes.txt": "background\ncat\n"},
    "labelmap": {"labelmap.txt": "background:0,0,0::\ncat:128,0,0::\n"},
    "values": {"_classes.csv": "Pixel Value,Class\n0,background\n1,cat\n"},
    "prepared": {
        "manifest.jsonl": MANIFEST_ROW,
        "dataset.json": {"format": 1, "classes": ["background", "cat"]},
    },
    "coco": {"annotations/instances_images.json": COCO},
    "yolo": {"data.yaml": "train: images\nnames: {0: cat}\n", "labels/a.txt": "0 .1 .1 .9 .1 .9 .9\n"},
    "labelme": {
        "images/a.json": {"shapes": LABELME_SHAPES, "imagePath": "a.jpg", "imageHeight": 24, "imageWidth": 32}
    },
    "voc": {
        "ImageSets/Main/val.txt": "a\n",
        "Annotations/a.xml": "<?xml version='1.0' encoding='utf-8'?><a><object><name>cat</name></object></a>",
    },
}
INVALID_VALUES = [None, -1, 0, 2.5, 10**12, "", "x", "\0", [], [None], [[]], [1, 2, 3], {}, {"a": 1}, True]
SEED_COUNT = 100


def corrupt_content(content, rng):
    """Returns a copy of text with one edit, or of JSON with one value removed or replaced."""
    if isinstance(content, str):
        index = rng.randrange(len(content))
        return (
            content[:index]
            + rng.choice(['"', "\0", "\n", ",", "<", "../", ""])
            + content[index + rng.randrange(3) :]
        )
    if not (isinstance(content, dict | list) and content) or rng.random() < 0.15:
        return rng.choice(INVALID_VALUES)
    copy = content.copy()
    key = rng.choice(list(content) if isinstance(content, dict) else range(len(content)))
    if rng.random() < 0.2:
        del copy[key]
    else:
        copy[key] = (
            rng.choice(INVALID_VALUES) if isinstance(copy[key], str) else corrupt_content(copy[key], rng)
        )
    return copy


@pytest.mark.parametrize("layout", LAYOUTS)
def test_import_dataset_raises_only_user_error_for_corrupt_annotations(tmp_directory, layout):
    valid_contents = LAYOUTS[layout]
    image_name = "JPEGImages/a.jpg" if layout == "voc" else "images/a.jpg"
    write_files(
        tmp_directory, {image_name: make_noise(), "masks/a.png": make_mask((1, 1)), "rejected.jsonl": ""}
    )

    def read_dataset(contents):
        for name, content in contents.items():
            write_files(
                tmp_directory,
                {name: content if isinstance(valid_contents[name], str) else json.dumps(content)},
            )
        load_dataset_captions(tmp_directory)
        dataset = import_dataset(tmp_directory)
        dataset.build_tag_matrix()
        read_masks(dataset.filter_records(lambda record: record.mask))
        return dataset

    assert "cat" in read_dataset(valid_contents).classes
    for seed in range(SEED_COUNT):
        rng = random.Random(seed)
        name = rng.choice(list(valid_contents))
        with contextlib.suppress(UserError):
            read_dataset(valid_contents | {name: corrupt_content(valid_contents[name], rng)})
