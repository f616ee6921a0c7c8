"""A finished run for `webseg review` that needs no training: the colour model, and images of its colours."""

import dataclasses

from data_prep.datasets.dataset import Record
from data_prep.storage import files
from tests import tiny
from tests.support.colour_model import BLOCK_MASK, CLASS_COLOURS, CLASSES, build_colour_model
from webseg_jax.pipeline.review_index import ReviewImage, ReviewIndex, save_review_index


def write_image_record(path, mask=BLOCK_MASK, **fields):
    """Returns the record of an image for which the colour model predicts `mask`."""
    blob = files.Blob(str(tiny.save_image(path, CLASS_COLOURS[mask])))
    height, width = mask.shape
    return Record(path.name, blob, digest=files.hash_bytes(blob.read()), height=height, width=width, **fields)


def write_review_run(workdir, images, classes=CLASSES):
    """`images` maps ids to `ReviewImage`s or records."""
    model = dataclasses.replace(build_colour_model(), classes=classes)
    model.save(workdir / "model")
    images = {key: ReviewImage(value) if type(value) is Record else value for key, value in images.items()}
    save_review_index(workdir, ReviewIndex(model.digest, classes, 0, {}, images))
    return workdir
