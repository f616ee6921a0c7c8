import re

import pytest

from data_prep.errors import UserError
from data_prep.importers import import_dataset, import_images
from tests.support.dataset_files import make_mask, make_noise, write_files, write_images

UNCLAIMED_FILES = {
    "photos/a1.xml": "<annotation><object><name>cat</name></object></annotation>",
    "annotations.xml": "<?xml version='1.0'?>\n<annotations>\n</annotations>",
    "via.json": {"a1.jpg": {"regions": []}},
    "ann/a1.jpg.json": {"objects": []},
    "metadata.jsonl": {"file_name": "a1.jpg", "label": "cat"},
    "labels/a1.txt": "0 0.5 0.5 0.2 0.2\n",
    "answers.csv": "file,species\nphotos/a1.jpg,cat\n",
    "result.json": "",
    "labels.xlsx": "PK",
    "arrays/a1.npy": "",
    "masks/a1.png": make_mask(),
    "outlines/a1.png": make_mask(),
    "gtFine/a1_gtFine_labelIds.png": make_mask(),
    "photos/a1_mask.jpg": make_mask((255, 255)),
    "photos/a1_L.png": make_mask(),
    "photos/a1.png": make_mask(),
}
UNRELATED_FILES = {
    "cat/1.jpg.json": {"title": "1.jpg", "photoTakenTime": {}},
    "cat/1.txt": "a cat on 2 sofas",
    "cat/1.xmp": "<x:xmpmeta/>",
    "captions.jsonl": {"image": "cat/1.jpg", "caption": "a cat"},
    "metadata.csv": "file_name,text,iso\ncat/1.jpg,a cat,200\n",
    "budget.csv": "name,category\nrent,home\n",
    "mask/1.jpg": make_noise(5),
    "cat/1_mask.jpg": make_noise(5),
}


@pytest.mark.parametrize("name", UNCLAIMED_FILES)
def test_import_dataset_rejects_unclaimed_annotations(tmp_directory, name):
    write_images(tmp_directory, "photos/a1.jpg")
    write_files(tmp_directory, {name: UNCLAIMED_FILES[name]})
    with pytest.raises(UserError, match=f"{re.escape(name)}.*COCO.*YOLO"):
        import_dataset(tmp_directory)
    assert [record.name for record in import_images(tmp_directory).records] == ["photos/a1.jpg"]


@pytest.mark.parametrize("name", UNRELATED_FILES)
def test_import_dataset_accepts_unrelated_files(tmp_directory, name):
    write_images(tmp_directory, "cat/1.jpg", "dog/1.jpg")
    write_files(tmp_directory, {name: UNRELATED_FILES[name]})
    assert import_dataset(tmp_directory).layout == "class-directories"


def test_import_dataset_accepts_classes_of_uniform_images(tmp_directory):
    write_files(tmp_directory, {"cannon/1.png": make_mask(), "segway/1.png": make_mask((9, 9))})
    assert import_dataset(tmp_directory).classes == ("background", "cannon", "segway")
