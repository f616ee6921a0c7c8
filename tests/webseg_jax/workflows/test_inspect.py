import json

import pytest

import webseg_jax
from data_prep.errors import UserError
from tests.support.dataset_files import make_mask, make_noise, write_files, write_images
from webseg_jax.cli import main

MASK_DATASET = {
    "classes.txt": "background\nkite\n<b>boot",
    "images/a.jpg": make_noise(0),
    "masks/a.png": make_mask(),
    "images/b.jpg": make_noise(1),
    "masks/b.png": make_mask((1, 255)),
    "images/bad.jpg": "<html>",
    "masks/bad.png": make_mask(),
}


def test_inspect_command_prints_json(tmp_directory, capsys):
    write_files(tmp_directory, MASK_DATASET)
    assert main(["inspect", str(tmp_directory), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    (skipped_file,) = summary.pop("skipped")
    assert skipped_file["file"] == "bad.jpg"
    assert skipped_file["reason"].startswith("bad.jpg is not an image")
    assert summary == {
        "layout": "masks",
        "classes": ["background", "kite", "<b>boot"],
        "images": 2,
        "tags": {"a.jpg": ["kite", "<b>boot"], "b.jpg": ["kite"]},
        "class_images": {"kite": 2, "<b>boot": 1},
        "pixels": {"background": 2 * (768 - 96 - 144), "kite": 2 * 96, "<b>boot": 144},
        "ignored_pixels": 144,
    }


def test_inspect_command_prints_classes_and_skipped_files(tmp_directory, capsys):
    write_images(tmp_directory, "cat/1.jpg", "dog/1.jpg", "cover.jpg")
    assert main(["inspect", str(tmp_directory)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"layout: class-directories", "images: 2", "cat 1", "cover.jpg: not in a class directory"} <= set(
        lines
    )
    assert webseg_jax.inspect(tmp_directory)["tags"] == {"cat/1.jpg": ["cat"], "dog/1.jpg": ["dog"]}


def test_inspect_writes_escaped_page_without_local_paths(tmp_directory):
    write_files(tmp_directory, MASK_DATASET)
    for _ in range(2):
        webseg_jax.inspect(tmp_directory, tmp_directory / "page.html")
    page = (tmp_directory / "page.html").read_text()
    assert page.count("data:image/jpeg") == 2
    assert "&lt;b&gt;boot" in page
    assert "<b>boot" not in page
    assert str(tmp_directory) not in page


def test_inspect_does_not_replace_other_file(tmp_directory):
    write_files(tmp_directory, MASK_DATASET)
    with pytest.raises(UserError, match="did not write it"):
        webseg_jax.inspect(tmp_directory, tmp_directory / "classes.txt")
