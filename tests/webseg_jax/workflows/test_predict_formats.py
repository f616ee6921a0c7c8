"""The COCO and YOLO layouts, and the class list and table of every layout."""

import csv
import dataclasses
import io
import json

import numpy as np
import pytest
import yaml
from PIL import ExifTags, Image
from pycocotools.coco import COCO

import webseg_jax
from data_prep.errors import UserError
from data_prep.exporters.output_index import OutputIndex
from data_prep.imaging.transforms import LazyImage
from data_prep.importers import import_dataset
from tests import tiny
from tests.support.colour_model import BLOCK_MASK, CLASS_COLOURS, CLASSES, build_colour_model
from tests.support.fake_object_store import create_bucket
from webseg_jax.cli import main

# Class 1 has a hole that contains class 2, and a second part.
RING_MASK = np.kron(
    np.uint8([[1, 1, 1, 1, 0, 3], [1, 0, 2, 1, 0, 0], [1, 0, 0, 1, 0, 1], [1, 1, 1, 1, 0, 1]]),
    np.ones((20, 20), np.uint8),
)
DATASET_FORMATS = ["coco", "yolo"]


@pytest.fixture
def model():
    return build_colour_model()


@pytest.fixture
def output_directory(tmp_directory):
    return tmp_directory / "out"


@pytest.fixture
def save_input(tmp_directory):
    def save(name, mask=RING_MASK, **options):
        return tiny.save_image(tmp_directory / "in" / name, CLASS_COLOURS[mask], **options)

    return save


def import_masks(directory):
    dataset = import_dataset(directory)
    assert dataset.classes == CLASSES
    return {record.image.path: LazyImage(record).read_ground_truth(dataset) for record in dataset.records}


def read_table(directory):
    return list(csv.DictReader(io.StringIO((directory / "predictions.csv").read_bytes().decode("utf-8-sig"))))


def read_visible_files(directory):
    paths = (path for depth in ("*", "*/*", "*/*/*") for path in directory.glob(depth))
    return {path: path.read_bytes() for path in paths if path.is_file() and "/.webseg" not in str(path)}


@pytest.mark.parametrize("layout_name", DATASET_FORMATS)
def test_importer_reads_exactly_the_predicted_masks(model, save_input, output_directory, layout_name):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    paths = [
        save_input("plain.JPG"),
        save_input("rotated.jpg", exif=exif),
        save_input("a/same name.png"),
        save_input("b/same name.bmp", BLOCK_MASK),
        save_input("empty.png", RING_MASK * 0),
    ]
    result = webseg_jax.predict(model, paths[0].parent, output_directory, overlay=True, format=layout_name)
    imported_masks = import_masks(output_directory)
    assert len(imported_masks) == len(paths)
    for path in paths:
        np.testing.assert_array_equal(imported_masks[result.masks[str(path)]], model.predict(path))
        with Image.open(result.masks[str(path)]) as copy:  # Without EXIF rotation.
            assert copy.format in ("JPEG", "PNG") and copy.size[::-1] == model.predict(path).shape
    with open(result.masks[str(paths[0])], "rb") as copy:
        assert copy.read() == paths[0].read_bytes()
    summary = webseg_jax.inspect(output_directory)
    assert (summary["layout"], summary["images"], summary["skipped"]) == (layout_name, len(paths), [])


def test_pycocotools_reads_exactly_the_predicted_mask(model, save_input, output_directory):
    path = save_input("a.png")
    webseg_jax.predict(model, path, output_directory, format="coco")
    coco = COCO(output_directory / "annotations/instances_default.json")
    expected = model.predict(path)
    assert [category["name"] for category in coco.cats.values()] == list(CLASSES[1:])
    assert list(coco.imgs.values()) == [{"id": 1, "file_name": "a.png", "height": 80, "width": 120}]
    assert [annotation["category_id"] for annotation in coco.anns.values()] == [1, 2, 3]
    for annotation in coco.anns.values():
        region = expected == annotation["category_id"]
        np.testing.assert_array_equal(coco.annToMask(annotation), region)
        ys, xs = region.nonzero()
        assert annotation["bbox"] == [xs.min(), ys.min(), np.ptp(xs) + 1, np.ptp(ys) + 1]
        assert annotation["area"] == region.sum()


def test_yolo_layout_follows_conventions_of_ultralytics(model, save_input, output_directory):
    model = dataclasses.replace(model, classes=("background", "no", "007", "é: b"))
    webseg_jax.predict(model, save_input("a.png"), output_directory, format="yolo")
    config = yaml.safe_load((output_directory / "data.yaml").read_bytes())
    assert config == {"train": "images/train", "val": "images/train", "names": {0: "no", 1: "007", 2: "é: b"}}
    assert (output_directory / "images/train/a.png").exists()
    rows = [line.split() for line in (output_directory / "labels/train/a.txt").read_text().splitlines()]
    assert [row[0] for row in rows] == ["0", "0", "1", "2"]
    assert all(len(row) % 2 and 0 <= float(value) <= 1 for row in rows for value in row[1:])


@pytest.mark.parametrize("layout_name", DATASET_FORMATS)
def test_later_predictions_keep_earlier_annotations(model, save_input, output_directory, layout_name):
    paths = [save_input("1/a.png"), save_input("b.png", BLOCK_MASK), save_input("2/a.jpg", 3 - BLOCK_MASK)]
    copies = {}
    for path in [*paths, paths[0]]:
        copies |= webseg_jax.predict(model, path, output_directory, format=layout_name).masks
    imported_masks = import_masks(output_directory)
    assert len(imported_masks) == len({row["output"] for row in read_table(output_directory)}) == 3
    for path in paths:
        np.testing.assert_array_equal(imported_masks[copies[str(path)]], model.predict(path))


@pytest.mark.parametrize(
    ("layout_name", "annotation_file"),
    [("coco", "annotations/instances_default.json"), ("yolo", "labels/train/a.txt")],
)
def test_changed_image_supersedes_its_annotations(
    model, save_input, output_directory, layout_name, annotation_file
):
    first_image = save_input("a.png").read_bytes()
    webseg_jax.predict(model, save_input("a.png"), output_directory, format=layout_name)
    first_annotations = (output_directory / annotation_file).read_bytes()
    path = save_input("a.png", BLOCK_MASK)
    assert len(webseg_jax.predict(model, path, output_directory, format=layout_name).superseded) == 2
    assert set(read_visible_files(output_directory / "superseded").values()) == {
        first_image,
        first_annotations,
    }
    np.testing.assert_array_equal(*import_masks(output_directory).values(), model.predict(path))


@pytest.mark.parametrize(
    ("layout_name", "file_name"),
    [
        ("coco", "annotations/instances_default.json"),
        ("coco", "images/default/a.png"),
        ("yolo", "labels/train/a.txt"),
        ("yolo", "data.yaml"),
        ("model", "predictions.csv"),
        ("model", "classes.txt"),
    ],
)
def test_edited_file_is_refused_before_anything_is_written(
    model, save_input, output_directory, layout_name, file_name
):
    path = save_input("a.png")
    webseg_jax.predict(model, path, output_directory, format=layout_name)
    (output_directory / file_name).write_bytes((output_directory / file_name).read_bytes() + b"edit")
    expected_files = read_visible_files(output_directory)
    with pytest.raises(UserError, match=f"{file_name} exists, and webseg did not write it or it was edited"):
        webseg_jax.predict(model, [save_input("0.png"), path], output_directory, format=layout_name)
    assert read_visible_files(output_directory) == expected_files


@pytest.mark.parametrize("layout_name", DATASET_FORMATS)
def test_interrupted_prediction_can_be_repeated(
    model, save_input, output_directory, layout_name, monkeypatch
):
    path = save_input("a.png")

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(OutputIndex, "add_entries", interrupt)
        webseg_jax.predict(model, path, output_directory, format=layout_name, threshold=1)
    webseg_jax.predict(model, path, output_directory, format=layout_name)
    np.testing.assert_array_equal(*import_masks(output_directory).values(), model.predict(path))


def test_output_directory_holds_one_format(model, save_input, output_directory):
    webseg_jax.predict(model, save_input("a.png"), output_directory, format="coco")
    with pytest.raises(UserError, match="holds predictions with --format coco"):
        webseg_jax.predict(model, save_input("a.png"), output_directory, format="yolo")


def test_class_list_changes_only_if_all_remaining_masks_keep_their_meaning(
    model, save_input, output_directory
):
    paths = [save_input("a.png"), save_input("b.png", BLOCK_MASK)]
    webseg_jax.predict(model, paths, output_directory)
    other_model = dataclasses.replace(model, classes=("background", "x", "y", "z"))
    with pytest.raises(UserError, match=r"other classes \(b.png\)"):
        webseg_jax.predict(other_model, paths[0], output_directory)
    assert (output_directory / "classes.txt").read_text().split() == list(CLASSES)
    webseg_jax.predict(other_model, paths, output_directory)
    assert (output_directory / "classes.txt").read_text() == "background\nx\ny\nz\n"
    (output_directory / "b.png").unlink()
    webseg_jax.predict(model, paths[0], output_directory)
    assert {(row["output"], row["class"]) for row in read_table(output_directory)} == {
        ("a.png", name) for name in CLASSES
    }


def test_users_class_list_with_same_names_is_not_rewritten(model, save_input, tmp_directory):
    data = "\r\n".join(CLASSES).encode("utf-8-sig")
    (tmp_directory / "classes.txt").write_bytes(data)
    webseg_jax.predict(model, save_input("a.png"), tmp_directory)
    assert (tmp_directory / "classes.txt").read_bytes() == data


def test_edited_splits_of_yolo_config_are_kept(model, save_input, output_directory):
    webseg_jax.predict(model, save_input("a.png"), output_directory, format="yolo")
    config = (output_directory / "data.yaml").read_text().replace("val: images/train", "val: ../held-out")
    (output_directory / "data.yaml").write_text(config)
    webseg_jax.predict(model, save_input("b.png"), output_directory, format="yolo")
    assert "held-out\nnames" in (output_directory / "data.yaml").read_text()


def test_command_applies_threshold_and_writes_table(model, tmp_directory, output_directory):
    image = CLASS_COLOURS[BLOCK_MASK]
    image[BLOCK_MASK == 3] = 0, 0, 132  # Blue has a probability of 0.62.
    path = tiny.save_image(tmp_directory / "=1+1.png", image)
    dataclasses.replace(model, classes=("background", "@red", "green", "blue")).save(tmp_directory / "model")
    command = ["predict", tmp_directory / "model", path, "--out", output_directory, "--allow-code"]
    assert main([*map(str, command), "--threshold", "0.7"]) == 0
    mask = np.asarray(Image.open(output_directory / "=1+1.png"))
    probabilities = model.predict_probabilities(image)
    rows = read_table(output_directory)
    assert [row["class"] for row in rows] == ["background", "'@red", "green"]
    for index, row in enumerate(rows):
        assert row["image"] == row["output"] == "'=1+1.png"
        assert int(row["pixels"]) == (mask == index).sum()
        assert float(row["area_fraction"]) == pytest.approx((mask == index).mean(), abs=1e-6)
        assert float(row["confidence"]) == pytest.approx(probabilities[mask == index, index].mean(), abs=1e-3)


def test_table_of_voc_layout_has_voc_classes(model, save_input, output_directory):
    model = dataclasses.replace(model, classes=("background", "TV", "zebra", "cat"))
    webseg_jax.predict(model, save_input("a.png"), output_directory, format="voc")
    mask = np.asarray(Image.open(output_directory / "SegmentationClass/a.png"))
    pixel_counts = {row["class"]: int(row["pixels"]) for row in read_table(output_directory)}
    assert pixel_counts == {
        "background": (mask == 0).sum(),
        "cat": (mask == 8).sum(),
        "tvmonitor": (mask == 20).sum(),
    }


def test_outputs_in_image_directory_do_not_change_its_import(model, save_input, tmp_directory):
    paths = [save_input(name) for name in ("cat/a.jpg", "dog/b.jpg")]
    expected = import_dataset(tmp_directory / "in").records
    for directory in ("in", "in/masks"):
        webseg_jax.predict(model, paths, tmp_directory / directory)
    assert import_dataset(tmp_directory / "in").records == expected


def test_predictions_accumulate_in_a_bucket(model, save_input, tmp_directory, monkeypatch):
    directory = create_bucket(tmp_directory / "bucket", monkeypatch) / "out"
    for name in ("a.png", "b.png", "a.png"):
        webseg_jax.predict(model, save_input(name), directory, format="coco")
    content = json.loads((directory / "annotations/instances_default.json").read_bytes())
    assert [row["file_name"] for row in content["images"]] == ["a.png", "b.png"]
