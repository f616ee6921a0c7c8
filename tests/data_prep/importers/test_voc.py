import threading

import numpy as np
import pytest
import scipy.io

from data_prep.errors import UserError
from data_prep.execution import process_group
from data_prep.importers import import_dataset, voc
from tests.support.dataset_files import (
    SHAPE,
    assert_single_mask,
    get_skipped,
    get_tags,
    make_blob,
    make_mask,
    make_noise,
    prepare_dataset,
    write_files,
    write_images,
)
from tests.support.fake_object_store import create_bucket


def make_xml(name):
    details = "<difficult>1</difficult><part><name>head</name></part>"
    return f"<annotation><object><name>{name}</name>{details}</object></annotation>"


def write_voc(root):
    write_images(root, *(f"JPEGImages/{image_id}.jpg" for image_id in "abc"))
    for image_id, split in (("a", "train"), ("b", "val")):
        write_files(
            root,
            {
                f"ImageSets/Segmentation/{split}.txt": f"{image_id}\r\n\r\n",
                f"SegmentationClass/{image_id}.png": make_mask((8, 8)),
                f"Annotations/{image_id}.xml": make_xml("cat"),
            },
        )


def test_read_voc_dataset_selects_split_with_brackets_in_path(tmp_directory):
    root = tmp_directory / "data [v2]"
    write_voc(root / "VOCdevkit/VOC2012")
    dataset = import_dataset(f"{root}@train")
    assert (dataset.classes, get_tags(dataset)) == (voc.CLASSES, {"a.jpg": ["cat"]})
    assert list(get_skipped(dataset)) == ["JPEGImages/c.jpg"]
    with pytest.raises(UserError, match="pick one"):
        import_dataset(root)


def test_read_voc_dataset_adds_sbd_to_train_aug(tmp_directory):
    root = tmp_directory / "VOCdevkit/VOC2012"
    write_voc(root)
    with pytest.raises(UserError, match="needs SBD"):
        import_dataset(f"{root}@train_aug")
    (sbd_directory := tmp_directory / "benchmark_RELEASE/dataset/cls").mkdir(parents=True)
    for image_id in "abc":
        scipy.io.savemat(
            str(sbd_directory / f"{image_id}.mat"), {"GTcls": {"Segmentation": np.full(SHAPE, 12, np.uint8)}}
        )
    assert get_tags(prepare_dataset(f"{root}@train_aug", tmp_directory / "out")) == {
        "a.jpg": ["cat"],
        "c.jpg": ["dog"],
    }


@pytest.mark.parametrize(
    ("name", "text", "split"),
    [
        ("Main/my_list.txt", "b\n", "my_list"),
        ("Main/train.txt", "b.jpg\n", "Main/train"),
        ("Main/cat_train.txt", "a -1\nb  0\n", "cat_train"),
        ("Layout/people.txt", "b 1\nb 2\n", "people"),
        ("Segmentation/train_aug.txt", "/JPEGImages/b.jpg /SegmentationClassAug/b.png\n", "train_aug"),
    ],
)
def test_read_voc_dataset_reads_any_image_set(tmp_directory, name, text, split):
    write_voc(tmp_directory)
    write_files(tmp_directory, {f"ImageSets/{name}": text})
    assert list(get_tags(import_dataset(f"{tmp_directory}@{split}"))) == ["b.jpg"]


def test_read_voc_dataset_reads_export_without_image_sets(tmp_directory):
    write_images(
        tmp_directory, "JPEGImages/a.jpg", "JPEGImages/b.jpg", "SegmentationClassVisualization/a.jpg"
    )
    write_files(
        tmp_directory, {"SegmentationClass/a.png": make_mask(), "class_names.txt": "_background_\nkite\nboot"}
    )
    assert get_skipped(assert_single_mask(tmp_directory)) == {"JPEGImages/b.jpg": "has no mask"}


@pytest.mark.parametrize(
    "contents",
    [{}, {"Annotations/000001.xml": make_xml("dog")}, {"Annotations/000001.xml": make_xml("kite")}],
)
def test_read_voc_dataset_does_not_apply_voc_names_to_other_masks(tmp_directory, contents):
    root = tmp_directory / "VOC2007"
    write_files(
        root, contents | {"JPEGImages/000001.jpg": make_noise(), "SegmentationClass/000001.png": make_mask()}
    )
    with pytest.raises(UserError, match=r"add a classes\.txt"):
        import_dataset(root)


def test_read_voc_dataset_reads_own_shard_of_xml_files_concurrently(tmp_directory, monkeypatch):
    bucket = create_bucket(tmp_directory / "bucket", monkeypatch)
    for image_id in "abcdef":
        (bucket / f"JPEGImages/{image_id}.jpg").write_bytes(make_blob(make_noise()).data)
        (bucket / f"Annotations/{image_id}.xml").write_bytes(make_xml("cat").encode())
    barrier = threading.Barrier(3, timeout=10)
    read_object_names = voc._read_object_names
    paths = []

    def read_concurrently(blob):
        barrier.wait()
        paths.append(blob.path)
        return read_object_names(blob)

    group = process_group.ProcessGroup(0, 2, all_gather=lambda value: [value, value])
    monkeypatch.setattr(process_group, "get_process_group", lambda: group)
    monkeypatch.setattr(voc, "_read_object_names", read_concurrently)
    assert list(get_tags(import_dataset(bucket)).values()) == [["cat"]] * 6
    assert len(paths) == 3


def test_read_voc_dataset_recognizes_real_voc(real_data_directory):
    assert import_dataset(f"{real_data_directory}/voc@val").classes == voc.CLASSES
