import zlib

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from data_prep.datasets.dataset import Record
from data_prep.errors import UserError
from data_prep.exporters import MASK_LAYOUTS
from data_prep.exporters.mask_writer import MaskWriter
from data_prep.imaging.transforms import LazyImage
from data_prep.storage.files import Blob
from tests.support.fake_object_store import create_bucket

CLASSES = ("background", "cat", "dog")
SHAPE = (6, 8)


def save_input_image(path, grey_level):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", SHAPE[::-1], (grey_level,) * 3).save(path)
    return Record(path.name, Blob(str(path)))


def write_outputs(directory, record, class_index, writes_overlays=True, layout_name="model"):
    writer = MaskWriter(MASK_LAYOUTS[layout_name](directory, CLASSES, ""), CLASSES, writes_overlays)
    writer.check_conflicts([(record, "a")])
    return writer.write_outputs(LazyImage(record), np.full(SHAPE, class_index, np.uint8), "a")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if not path.is_dir()}


def read_class_index(path):
    with Image.open(path) as mask:
        return mask.getpixel((0, 0))


def save_png_with_comment(image, path, comment):
    metadata = PngImagePlugin.PngInfo()
    metadata.add_text("comment", comment)
    image.save(path, pnginfo=metadata)


@pytest.fixture
def output_directory(tmp_directory):
    return tmp_directory / "out"


@pytest.fixture
def record(tmp_directory):
    return save_input_image(tmp_directory / "trip1" / "a.jpg", 10)


@pytest.fixture
def other_record(tmp_directory):
    return save_input_image(tmp_directory / "trip2" / "a.jpg", 200)


def test_write_outputs_replaces_output_for_same_content_at_any_path(record, output_directory, tmp_directory):
    write_outputs(output_directory, record, 1)
    written = write_outputs(output_directory, save_input_image(tmp_directory / "moved" / "a.jpg", 10), 2)
    assert written == ("a", str(output_directory / "a.png"), [])
    assert set(read_files(output_directory)) == {"a.png", "a.overlay.jpg"}
    assert read_class_index(written.path) == 2


@pytest.mark.parametrize("is_remote", [False, True])
def test_write_outputs_keeps_output_for_other_image(
    record, other_record, tmp_directory, monkeypatch, is_remote
):
    directory = (create_bucket(tmp_directory / "bucket", monkeypatch) if is_remote else tmp_directory) / "out"
    write_outputs(directory, record, 1)
    first_files = read_files(directory)
    written = write_outputs(directory, other_record, 2)
    assert write_outputs(directory, other_record, 2) == written
    all_files = read_files(directory)
    assert first_files.items() < all_files.items()
    assert all_files.keys() - first_files.keys() == {f"{written.name}.png", f"{written.name}.overlay.jpg"}


def test_write_outputs_refuses_other_image_with_same_voc_id(record, other_record, output_directory):
    write_outputs(output_directory, record, 1, layout_name="voc")
    with pytest.raises(UserError, match=r"image other than .*trip2"):
        write_outputs(output_directory, other_record, 2, layout_name="voc")


def test_write_outputs_moves_outputs_for_earlier_content_of_same_path(
    record, output_directory, tmp_directory
):
    write_outputs(output_directory, record, 1)
    first_files = read_files(output_directory)
    changed_record = save_input_image(tmp_directory / "trip1" / "a.jpg", 200)
    written = write_outputs(output_directory, changed_record, 2, writes_overlays=False)
    assert set(read_files(output_directory)) == {"a.png"}
    assert read_class_index(output_directory / "a.png") == 2
    assert {Blob(path).read() for path in written.superseded_paths} == set(first_files.values())


def test_write_outputs_moves_outputs_without_source_segment(record, output_directory):
    output_directory.mkdir()
    mask = Image.new("P", SHAPE[::-1], 1)
    mask.putpalette(bytes(range(256)) * 3)
    save_png_with_comment(mask, output_directory / "a.png", f"webseg {zlib.crc32(mask.tobytes()):08x}")
    Image.new("RGB", SHAPE[::-1]).save(output_directory / "a.overlay.jpg", comment="webseg")
    first_files = read_files(output_directory)
    write_outputs(output_directory, record, 2)
    assert read_class_index(output_directory / "a.png") == 2
    assert set(read_files(output_directory / "superseded").values()) == set(first_files.values())


def edit_mask_pixel(directory):
    mask = Image.open(directory / "a.png").copy()
    mask.putpixel((0, 0), 2)
    save_png_with_comment(mask, directory / "a.png", mask.info["comment"])


def edit_overlay_pixel(directory):
    overlay = Image.open(directory / "a.overlay.jpg").copy()
    overlay.putpixel((0, 0), (1, 2, 3))
    overlay.save(directory / "a.overlay.jpg", comment=overlay.info["comment"])


def append_to_overlay(directory):
    (directory / "a.overlay.jpg").write_bytes((directory / "a.overlay.jpg").read_bytes() + b"note")


def replace_mask_with_user_file(directory):
    Image.new("L", SHAPE[::-1]).save(directory / "a.png")


@pytest.mark.parametrize(
    "edit_output", [edit_mask_pixel, edit_overlay_pixel, append_to_overlay, replace_mask_with_user_file]
)
def test_check_conflicts_refuses_edited_output(record, output_directory, edit_output):
    write_outputs(output_directory, record, 1)
    edit_output(output_directory)
    edited_files = read_files(output_directory)
    with pytest.raises(UserError, match="webseg did not write it or it was edited"):
        write_outputs(output_directory, record, 2)
    assert read_files(output_directory) == edited_files
