import io

import pytest
from PIL import Image, PngImagePlugin

from data_prep.crawl.sources import open_source
from data_prep.datasets.class_names import parse_class_queries
from data_prep.errors import UserError
from data_prep.imaging import images, masks
from data_prep.importers import import_dataset, import_images
from tests.support.dataset_files import (
    get_skipped,
    get_tags,
    make_blob,
    make_mask,
    make_noise,
    write_files,
    write_images,
)


def test_import_dataset_reads_class_directories_without_hidden_files(tmp_directory):
    names = ["Cat/a.JPG", "Cat/deep/é b.png", "train/c.png", "background/d.png"]
    write_images(tmp_directory, *names, "__MACOSX/Cat/._a.JPG", "Cat/.x.png")
    write_files(tmp_directory, {"Cat/Thumbs.db": ""})
    dataset = import_dataset(tmp_directory)
    assert get_tags(dataset) == dict(zip(names, [["Cat"], ["Cat"], ["train"], []], strict=True))
    assert get_skipped(dataset) == {"Cat/Thumbs.db": "not a supported image format"}


def test_import_dataset_does_not_read_splits_as_classes(tmp_directory):
    write_images(tmp_directory, "train/cat/a.png", "valid/cat/b.png")
    assert {record.tags for record in import_dataset(tmp_directory).records} == {None}
    assert get_tags(import_dataset(f"{tmp_directory}@val")) == {"cat/b.png": ["cat"]}
    with pytest.raises(UserError, match="no split 'test'"):
        import_dataset(f"{tmp_directory}@test")


def test_import_dataset_keeps_labels_beside_top_level_image(tmp_directory):
    write_images(tmp_directory, "cat/a.jpg", "dog/b.jpg", "cover.jpg")
    dataset = import_dataset(tmp_directory)
    assert get_tags(dataset) == {"cat/a.jpg": ["cat"], "dog/b.jpg": ["dog"]}
    assert get_skipped(dataset) == {"cover.jpg": "not in a class directory"}
    assert len(import_images(tmp_directory)) == 3


def test_import_dataset_reads_mostly_top_level_images_as_unlabelled(tmp_directory):
    write_images(tmp_directory, "a.jpg", "b.jpg", "2019/c.jpg")
    assert get_tags(import_dataset(tmp_directory)) == dict.fromkeys(["a.jpg", "b.jpg", "2019/c.jpg"])


def test_import_dataset_skips_outputs_of_webseg(tmp_directory):
    write_images(tmp_directory, "cat/a.jpg", "dog/b.png", "run/stages/c.jpg")
    png = masks.encode_mask(make_mask())
    text = PngImagePlugin.PngInfo()
    text.add_text("comment", Image.open(io.BytesIO(png)).info["comment"])
    outputs = {
        "cat/a.png": png,
        "masks/edited.png": make_blob(make_mask((2, 2)), pnginfo=text),
        "masks/b.png": png,
        "masks/b.overlay.jpg": images.encode_jpeg(make_noise()),
    }
    write_files(tmp_directory, outputs | {"run/.webseg": ""})
    for dataset in (import_dataset(tmp_directory), import_images(tmp_directory)):
        assert get_tags(dataset) == {"cat/a.jpg": ["cat"], "dog/b.png": ["dog"]}
        assert get_skipped(dataset).keys() == {*outputs, "run/"}


def test_directory_source_reads_directory_of_each_phrase(tmp_directory):
    write_images(tmp_directory, "German_Shepherd/a.png", "dog/b.png", "cat/c.png", "background/d.png")
    dataset = open_source(f"folder:{tmp_directory}").build_dataset(
        parse_class_queries(["dog=german shepherd"])
    )
    assert get_tags(dataset) == {
        "German_Shepherd/a.png": ["dog"],
        "dog/b.png": ["dog"],
        "background/d.png": [],
    }


def test_import_dataset_calls_plugin_importer(tmp_directory, monkeypatch, pytestconfig):
    documentation = (pytestconfig.rootpath / "docs/data.md").read_text()
    write_files(tmp_directory, {"my_data.py": documentation.partition("```python")[2].partition("```")[0]})
    write_images(tmp_directory, "photos/cat_1.jpg", "photos/dog_1.jpg")
    monkeypatch.syspath_prepend(tmp_directory)
    dataset = import_dataset(f"my_data:read_by_prefix:{tmp_directory}/photos")
    assert get_tags(dataset) == {"cat_1.jpg": ["cat"], "dog_1.jpg": ["dog"]}
    with pytest.raises(UserError, match="cannot import the importer my_data:missing"):
        import_dataset("my_data:missing")
