import dataclasses

import numpy as np
import pytest
from PIL import Image

import webseg_jax
from data_prep.errors import UserError
from data_prep.storage.ownership import OutputKind, claim_output_directory
from tests import tiny
from tests.support.colour_model import BLOCK_MASK, CLASS_COLOURS, build_colour_model
from webseg_jax.cli import main


@pytest.fixture
def model():
    return build_colour_model()


@pytest.fixture
def run_predict_command(model, tmp_directory):
    """Provides a function that runs `webseg predict` into `tmp_directory/out` and returns its status."""
    model.save(tmp_directory / "model")
    command = ["predict", str(tmp_directory / "model"), "--allow-code", "--out", str(tmp_directory / "out")]
    return lambda *arguments: main([*command, *map(str, arguments)])


def save_uniform_image(path, class_index):
    return tiny.save_image(path, CLASS_COLOURS[np.full((9, 7), class_index)])


def read_class_indices(directory):
    """Maps the name of each mask in `directory` to its highest value."""
    return {path.name: np.asarray(Image.open(path)).max() for path in directory.glob("*.png")}


def test_predict_command_continues_after_unreadable_image(run_predict_command, tmp_directory, capsys):
    for class_index, name in enumerate(["a.png", "A.bmp", "sub/a.png", "a_png.png"]):
        save_uniform_image(tmp_directory / "in" / name, class_index)
    (tmp_directory / "in/bad.jpg").write_bytes(b"x")
    assert run_predict_command(tmp_directory / "in", "--overlay") == 2
    assert "bad.jpg is not an image" in capsys.readouterr().err
    output_directory = tmp_directory / "out"
    expected = {"a_png_2.png": 0, "A_bmp.png": 1, "sub_a_png.png": 2, "a_png.png": 3}
    assert read_class_indices(output_directory) == expected
    assert {(mask.mode, mask.size) for mask in map(Image.open, output_directory.glob("*.png"))} == {
        ("P", (7, 9))
    }
    assert len(list(output_directory.glob("*.overlay.jpg"))) == 4


def test_predict_command_reports_oversized_image_in_one_line(
    run_predict_command, tmp_directory, capsys, recwarn
):
    (tmp_directory / "huge.pgm").write_bytes(b"P5 17000 17000 255 ")
    assert run_predict_command(tmp_directory / "huge.pgm") == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert "250 megapixels" in message
    assert not recwarn


def test_predict_command_keeps_mask_of_other_image_with_same_name(run_predict_command, tmp_directory, capsys):
    assert run_predict_command(save_uniform_image(tmp_directory / "trip1/IMG_0001.jpg", 1)) == 0
    assert run_predict_command(save_uniform_image(tmp_directory / "trip2/IMG_0001.jpg", 2)) == 0
    class_indices = read_class_indices(tmp_directory / "out")
    assert class_indices.pop("IMG_0001.png") == 1
    ((second_name, class_index),) = class_indices.items()
    assert class_index == 2
    assert second_name in capsys.readouterr().out


def test_predict_is_idempotent_in_the_input_directory(model, tmp_directory):
    save_uniform_image(tmp_directory / "a.jpg", 1)
    first_result = webseg_jax.predict(model, tmp_directory, tmp_directory, overlay=True)
    assert webseg_jax.predict(model, tmp_directory, tmp_directory, overlay=True) == first_result
    assert first_result.masks == {str(tmp_directory / "a.jpg"): str(tmp_directory / "a.png")}


def test_predict_writes_nothing_if_an_output_name_is_a_user_file(model, tmp_directory):
    save_uniform_image(tmp_directory / "a.jpg", 1)
    image_data = save_uniform_image(tmp_directory / "b.png", 2).read_bytes()
    with pytest.raises(UserError, match=r"b\.png exists, and webseg did not write it"):
        webseg_jax.predict(model, tmp_directory, tmp_directory)
    assert {path.name: path.read_bytes() for path in tmp_directory.glob("*.png")} == {"b.png": image_data}


@pytest.mark.parametrize("layout_name", ["model", "voc"])
@pytest.mark.parametrize(
    ("kind", "subdirectory"), [(OutputKind.CRAWL, ""), (OutputKind.CRAWL, "cat"), (OutputKind.RUN, "stages")]
)
def test_predict_refuses_output_of_another_command(model, tmp_directory, kind, subdirectory, layout_name):
    model = dataclasses.replace(model, classes=("background", "cat", "dog", "cow"))
    image_path = save_uniform_image(tmp_directory / "a.jpg", 1)
    claim_output_directory(tmp_directory / "other", kind)
    with pytest.raises(UserError, match="set --out to a new or empty directory"):
        webseg_jax.predict(model, image_path, tmp_directory / "other" / subdirectory, format=layout_name)
    assert len(list((tmp_directory / "other").iterdir())) == 1


def test_predict_accepts_model_path_iterator_and_home_directory(model, tmp_directory, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_directory))
    claim_output_directory(tmp_directory / "run", OutputKind.RUN)
    model.save(tmp_directory / "run/model")
    save_uniform_image(tmp_directory / "a.jpg", 1)
    save_uniform_image(tmp_directory / "b.jpg", 3)
    webseg_jax.predict("~/run", (f"~/{stem}.jpg" for stem in "ab"), "~/run/masks", allow_code=True)
    assert read_class_indices(tmp_directory / "run/masks") == {"a.png": 1, "b.png": 3}


def test_predict_rejects_empty_inputs(model, tmp_directory):
    with pytest.raises(UserError, match="inputs is empty"):
        webseg_jax.predict(model, tmp_directory.glob("*.jpg"), tmp_directory)


def test_predict_rejects_voc_format_for_model_without_voc_classes(model, tmp_directory):
    image_path = save_uniform_image(tmp_directory / "a.jpg", 1)
    with pytest.raises(UserError, match="none of VOC's classes"):
        webseg_jax.predict(model, image_path, tmp_directory / "out", format="voc")


def test_predict_writes_voc_indices_directories_and_id_list(model, tmp_directory):
    model = dataclasses.replace(model, classes=("background", "TV", "zebra", "cat"))
    output_directory = tmp_directory / "out"
    image_path = tiny.save_image(tmp_directory / "in/val/2007_1.png", CLASS_COLOURS[BLOCK_MASK])
    webseg_jax.predict(model, tmp_directory / "in@val", output_directory, format="voc")
    image_path.rename(image_path.with_name("2007_2.png"))
    webseg_jax.predict(model, tmp_directory / "in@val", output_directory, format="voc")
    assert (output_directory / "ImageSets/Segmentation/val.txt").read_text() == "2007_1\n2007_2\n"
    assert (output_directory / "classes.txt").read_text().split()[20] == "tvmonitor"
    for directory in ("SegmentationClass", "results/VOC2012/Segmentation/comp6_val_cls"):
        mask = np.asarray(Image.open(output_directory / directory / "2007_1.png"))
        assert (mask == np.uint8([0, 20, 0, 8])[BLOCK_MASK]).mean() > 0.96
