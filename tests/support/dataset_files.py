"""Writes small datasets as other tools would, and reads them back."""

import io
import json
import pathlib

import numpy as np
from PIL import Image

from data_prep.datasets import validation
from data_prep.importers import import_dataset
from data_prep.storage.files import Blob

SHAPE = (24, 32)
# Two objects as (left, top, right, bottom), without the right and bottom edges.
KITE_BOX = (2, 4, 14, 12)
BOOT_BOX = (18, 10, 30, 22)
CLASSES = ("background", "kite", "boot")


def make_noise(seed=0, shape=(*SHAPE, 3)):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def make_mask(values=(1, 2)):
    """Returns a mask with KITE_BOX and BOOT_BOX filled with `values`."""
    mask = np.zeros(SHAPE, np.uint8)
    for (left, top, right, bottom), value in zip((KITE_BOX, BOOT_BOX), values, strict=True):
        mask[top:bottom, left:right] = value
    return mask


def make_polygon(box):
    left, top, right, bottom = box
    return [left, top, right, top, right, bottom, left, bottom]


def make_exif(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def make_blob(image, image_format="PNG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, image_format, **options)
    return Blob("x.png", data=buffer.getvalue())


def write_files(root, contents):
    """Writes each value by its type: an array or a Pillow image, a Blob, bytes, text, or JSON."""
    for name, content in contents.items():
        path = pathlib.Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, np.ndarray | Image.Image):
            content = make_blob(content, Image.registered_extensions()[path.suffix.lower()])
        if isinstance(content, dict | list):
            content = json.dumps(content)
        if isinstance(content, str):
            content = content.encode()
        path.write_bytes(content.data if isinstance(content, Blob) else content)


def write_images(root, *names):
    write_files(root, {name: make_noise(seed) for seed, name in enumerate(names)})


def get_tags(dataset):
    return {
        record.name: None
        if record.tags is None
        else [dataset.classes[index] for index in dataset.get_class_indices(record.tags)]
        for record in dataset.records
    }


def get_skipped(dataset):
    return {file.name: file.reason for file in dataset.skipped_files}


def read_masks(dataset):
    return {
        record.name: dataset.read_mask(validation.add_image_metadata(record)) for record in dataset.records
    }


def assert_single_mask(dataset_spec, expected=None, classes=CLASSES):
    """Checks that DATA has `classes` and one image, with the mask `expected` (default: `make_mask()`)."""
    dataset = import_dataset(dataset_spec)
    (actual,) = read_masks(dataset).values()
    assert dataset.classes == classes
    np.testing.assert_array_equal(actual, make_mask() if expected is None else expected)
    return dataset


def prepare_dataset(dataset_spec, directory, classes=None, keep_masks=True):
    dataset = validation.add_content_digests(import_dataset(dataset_spec), keep_masks)
    return validation.validate_dataset(
        directory, dataset, classes=classes or dataset.classes, keep_masks=keep_masks
    )
