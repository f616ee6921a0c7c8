import numpy as np
import pytest

from data_prep.errors import UserError
from data_prep.importers import import_dataset, load_dataset_captions
from tests.support.dataset_files import (
    BOOT_BOX,
    KITE_BOX,
    assert_single_mask,
    get_skipped,
    get_tags,
    make_blob,
    make_exif,
    make_mask,
    make_noise,
    make_polygon,
    prepare_dataset,
    read_masks,
    write_files,
    write_images,
)

KITE = {"category_id": 0, "segmentation": [make_polygon(KITE_BOX)]}
BOOT = {"category_id": 7, "segmentation": [make_polygon(BOOT_BOX)]}
CATEGORIES = [{"id": 7, "name": "boot"}, {"id": 0, "name": "kite"}]


def make_coco(file_name="a.jpg", annotations=(KITE, BOOT), categories=CATEGORIES, height=24, width=32):
    return {
        "images": [{"id": 1, "file_name": file_name, "height": height, "width": width}],
        "categories": categories,
        "annotations": [annotation | {"image_id": 1} for annotation in annotations],
    }


def encode_run_lengths(mask):
    boundaries = np.flatnonzero(np.diff(mask.T.ravel() > 0, prepend=False))
    return {"size": list(mask.shape), "counts": np.diff([0, *boundaries, mask.size]).tolist()}


@pytest.mark.parametrize(
    ("annotation_name", "image_name", "file_name", "suffix"),
    [
        ("annotations/instances_val2017.json", "val2017/a.jpg", "a.jpg", "@val"),
        (
            "annotations/instances_default.json",
            "images/default/a.jpg",
            "a.jpg",
            "/annotations/instances_default.json",
        ),
        ("valid/_annotations.coco.json", "valid/a.jpg", "a.jpg", "@val"),
        ("valid/_annotations.coco.json", "valid/a.jpg", "a.jpg", ""),
        ("result.json", "images/a.jpg", "images\\a.jpg", ""),
        ("result.json", "images/a.jpg", "../../label-studio/upload/3/a.jpg", "/result.json"),
        ("export/dataset.json", "my photos/a b.jpg", "C:\\Users\\me\\a%20b.jpg", ""),
        ("annotations.json", "train/a.jpg", "train/a.jpg", "@train"),
    ],
)
def test_read_coco_finds_annotations_and_images(
    tmp_directory, annotation_name, image_name, file_name, suffix
):
    root = tmp_directory / "data [v2]"
    write_files(root, {annotation_name: make_coco(file_name), image_name: make_noise()})
    assert_single_mask(f"{root}{suffix}")


def test_read_coco_requires_split_when_there_are_several(tmp_directory):
    for split in ("train", "valid"):
        write_files(tmp_directory / split, {"_annotations.coco.json": make_coco(), "a.jpg": make_noise()})
    write_images(tmp_directory, "train/b.jpg")
    with pytest.raises(UserError, match="splits train, valid; pick one"):
        import_dataset(tmp_directory)
    dataset = assert_single_mask(f"{tmp_directory}@train")
    assert dataset.records[0].image.path.endswith("train/a.jpg")
    assert list(get_skipped(dataset)) == ["train/b.jpg"]


@pytest.mark.parametrize(
    "changes",
    [
        {"segmentation": make_polygon(BOOT_BOX)},
        {"segmentation": np.reshape(make_polygon(BOOT_BOX), (4, 2)).tolist()},
        {"segmentation": [make_polygon(BOOT_BOX), [0, 0, 9, 9]]},
        {"segmentation": [], "bbox": [18, 10, 12, 12]},
        {"segmentation": [[]], "bbox": [18, 10, 12, 12]},
        {"segmentation": encode_run_lengths(make_mask((0, 1))), "iscrowd": 1},
        {"segmentation": [list(map(str, make_polygon(BOOT_BOX)))]},
        {"area": None, "category_id": "7"},
    ],
)
def test_read_coco_accepts_segmentation_variants(tmp_directory, changes):
    write_files(
        tmp_directory, {"coco.json": make_coco(annotations=[KITE, BOOT | changes]), "a.jpg": make_noise()}
    )
    assert_single_mask(tmp_directory)


def test_read_coco_draws_smaller_object_on_top(tmp_directory):
    small = BOOT | {"segmentation": encode_run_lengths(make_mask((0, 1))), "iscrowd": 1, "area": 9999}
    large = KITE | {"segmentation": [make_polygon((0, 0, 32, 24))], "area": 0}
    write_files(tmp_directory, {"coco.json": make_coco(annotations=[small, large]), "a.jpg": make_noise()})
    assert_single_mask(tmp_directory, make_mask((0, 1)) + 1)


def test_read_coco_omits_unused_parent_category(tmp_directory):
    categories = [
        {"id": -1, "name": "kite"},
        *(row | {"supercategory": "toys"} for row in CATEGORIES),
        {"id": 3, "name": "toys"},
    ]
    categories.append({"id": 9, "name": "person", "supercategory": "person"})
    write_files(tmp_directory, {"coco.json": make_coco(categories=categories), "a.jpg": make_noise()})
    assert_single_mask(tmp_directory, classes=("background", "kite", "boot", "person"))


def test_read_coco_gives_only_tags_for_boxes(tmp_directory):
    content = make_coco(annotations=[{"category_id": 7, "bbox": [1, 1, 5, 5]}])
    content["images"].append({"id": 2, "file_name": "b.jpg"})
    write_files(tmp_directory, {"coco.json": content, "a.jpg": make_noise(), "b.jpg": make_noise()})
    dataset = import_dataset(tmp_directory)
    assert get_tags(dataset) == {"a.jpg": ["boot"], "b.jpg": []}
    assert not any(record.mask for record in dataset.records)


def test_read_coco_rotates_polygons_of_stored_pixels(tmp_directory):
    write_files(
        tmp_directory, {"coco.json": make_coco(), "a.jpg": make_blob(make_noise(), "JPEG", exif=make_exif(6))}
    )
    assert_single_mask(tmp_directory, np.rot90(make_mask(), -1))


def test_read_coco_keeps_upright_polygons_when_size_is_swapped(tmp_directory):
    image = make_blob(make_noise(0, (32, 24, 3)), "JPEG", exif=make_exif(6))
    content = make_coco(height=32, width=24)
    # The polygon of the second image fits both orientations.
    content["images"].append(content["images"][0] | {"id": 2, "file_name": "b.jpg"})
    content["annotations"].append(KITE | {"image_id": 2})
    write_files(tmp_directory, {"coco.json": content, "a.jpg": image, "b.jpg": image})
    np.testing.assert_equal(
        read_masks(import_dataset(tmp_directory)), {"a.jpg": make_mask(), "b.jpg": make_mask((1, 0))}
    )


def test_read_coco_names_invalid_annotation(tmp_directory):
    write_files(tmp_directory, {"coco.json": make_coco(annotations=[KITE | {"id": 5, "category_id": 3}])})
    with pytest.raises(UserError, match="annotation 5 of image 1"):
        import_dataset(tmp_directory)


def test_load_dataset_captions_reads_coco_captions_with_brackets_in_path(tmp_directory):
    root = tmp_directory / "data [v2]"
    content = make_coco(annotations=[{"caption": "first"}, {"caption": "second"}])
    write_files(root, {"annotations/captions_val.json": content, "val/a.jpg": make_noise()})
    assert load_dataset_captions(root) == {str(root / "val/a.jpg"): "first"}


def test_read_coco_reads_real_dataset(real_data_directory, tmp_directory):
    dataset = prepare_dataset(real_data_directory / "coco", tmp_directory)
    assert (len(dataset.classes), dataset.rejected_records) == (81, ())
    assert any("person" in record.tags for record in dataset.records)
