"""Drawn scenes, with a backbone and an image-text prior whose features are each patch's colour."""

import types

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from data_prep.datasets import validation
from data_prep.datasets.dataset import Dataset, Record
from data_prep.imaging.masks import VOID, read_mask
from data_prep.storage.files import Blob
from tests.tiny import save_image
from webseg_jax.models.backbones import Backbone
from webseg_jax.models.pretrained import BackboneWeights
from webseg_jax.settings import BackboneSettings

SIZE = 48
PATCH_SIZE = 4
NAMES = ("ground", "sky", "ball", "box", "cone")
COLOURS = np.uint8([(128, 128, 128), (0, 0, 255), (255, 0, 0), (0, 255, 0), (255, 255, 0)])
SALIENCY = np.float32([0.2, 0, 1, 1, 1])


class ColourFeatures(nn.Module):
    def __call__(self, images, training=None):
        pixels = 255 * images[:, 1::PATCH_SIZE, 1::PATCH_SIZE].astype(jnp.float32)
        indices = jnp.abs(pixels[..., None, :] - COLOURS).sum(-1).argmin(-1)
        return {"map": jnp.eye(len(NAMES))[indices], "saliency": jnp.asarray(SALIENCY)[indices]}


def backbone(settings):
    return Backbone(ColourFeatures(), multiple=PATCH_SIZE, mean=(0, 0, 0), std=(1, 1, 1))


WEIGHTS = BackboneWeights(BackboneSettings(f"{__name__}:backbone", dtype="float32"), "colours", dict)


def create_prior(class_names):
    """A name in `NAMES` matches its colour, and any other name matches nothing."""
    phrases = [*class_names, *(name for name in NAMES if name not in class_names)]
    class_indices = [index + 1 if phrase in class_names else 0 for index, phrase in enumerate(phrases)]
    embeddings = np.float32([[10 * (phrase == name) for name in NAMES] for phrase in phrases])
    return types.SimpleNamespace(
        image_encoder=WEIGHTS,
        model=types.SimpleNamespace(image_tower=types.SimpleNamespace(image_size=SIZE)),
        phrase_table=(embeddings, np.array(class_indices)),
    )


def write_scenes(directory, classes, contents, tags):
    """Returns a dataset with one image for each list of `NAMES` in `contents`, and its masks of `NAMES`."""
    rng = np.random.default_rng(0)
    records = []
    masks = []
    for index, (names, image_tags) in enumerate(zip(contents, tags, strict=True)):
        mask = np.zeros((SIZE, SIZE), np.uint8)
        mask[:16] = "sky" in names
        objects = [name for name in names if name != "sky"]
        for name, left in zip(objects, rng.permutation([4, 28]), strict=False):
            mask[24:40, left : left + 16] = NAMES.index(name)
        pixels = COLOURS[mask] ^ rng.integers(4, size=(SIZE, SIZE, 3), dtype=np.uint8)
        records.append(
            Record(f"{index}", Blob(str(save_image(directory / f"{index}.png", pixels))), image_tags)
        )
        masks.append(mask)
    dataset = validation.add_content_digests(Dataset(("background", *classes), tuple(records)), False)
    in_order = sorted(dataset.records, key=lambda record: int(record.name))
    return dataset.replace(records=tuple(map(validation.add_image_metadata, in_order))), np.array(masks)


def compute_class_iou(dataset, true_masks, class_name, true_name):
    """A void pixel counts as not predicted."""
    masks = np.array([read_mask(record.mask) for record in dataset.records])
    assert (masks == VOID).mean() < 0.2
    is_predicted = masks == dataset.classes.index(class_name)
    is_true = true_masks == NAMES.index(true_name)
    return (is_predicted & is_true).sum() / (is_predicted | is_true).sum()
