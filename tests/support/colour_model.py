"""A segmenter with known logits: classes 1, 2 and 3 are the red, green and blue pixels of an image."""

import functools

import numpy as np

from webseg_jax.models import pretrained
from webseg_jax.models.network import SegmentationNetwork, initialize_head, merge_variables
from webseg_jax.segmenter import Segmenter
from webseg_jax.settings import BackboneSettings, HeadSettings, InferenceSettings

CLASSES = ("background", "red", "green", "blue")
# `CLASS_COLOURS[mask]` is an image for which the model predicts `mask`.
CLASS_COLOURS = np.uint8([[0, 0, 0], [255, 0, 0], [0, 255, 0], [0, 0, 255]])
BLOCK_MASK = np.kron(np.uint8([[1, 0, 0], [2, 2, 3]]), np.ones((40, 40), np.uint8))


@functools.cache
def build_colour_model():
    """Returns one instance per process, so that all test modules share its compiled functions."""
    weights = pretrained.load_backbone_weights(BackboneSettings("tests.tiny:backbone"))
    head = HeadSettings("tests.tiny:ColourLogitsHead")
    network = SegmentationNetwork(weights.settings, head, len(CLASSES))
    variables = merge_variables(weights.variables, initialize_head(network, 48, 0))
    return Segmenter.from_variables(CLASSES, weights, head, InferenceSettings(size=192), variables)
