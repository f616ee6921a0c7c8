import functools

import flax.linen as nn
import jax
import numpy as np
import pytest

from tests.tiny import make_random_image
from webseg_jax.models import backbones, pretrained
from webseg_jax.models.heads import HEADS
from webseg_jax.models.network import SegmentationNetwork, initialize_head, merge_variables
from webseg_jax.ops.platform import override_target_platform
from webseg_jax.settings import BackboneSettings, HeadSettings

IMAGES = make_random_image(0, (2, 30, 42, 3))


class Subsample(nn.Module):
    """Returns its normalized input, and the size in bytes of that input's dtype."""

    def __call__(self, images, training=None):
        return {"map": images[:, ::4, ::4], "item_size": np.array([images.dtype.itemsize])}


@pytest.fixture
def encode_images(monkeypatch):
    def encode(settings, **backbone_fields):
        backbone = backbones.Backbone(Subsample(), **backbone_fields)
        monkeypatch.setitem(backbones.BACKBONES, "subsample", lambda _: backbone)
        network = SegmentationNetwork(BackboneSettings("subsample", **settings))
        return jax.jit(functools.partial(network.apply, method="encode_images"))({}, IMAGES)

    return encode


@pytest.fixture(scope="module")
def tiny_weights():
    return pretrained.load_backbone_weights(BackboneSettings("tests.tiny:backbone"))


def test_encode_images_uses_backbone_mean_and_std(encode_images):
    mean = (0.1, 0.5, 0.9)
    std = (0.5, 0.25, 1.0)
    features = encode_images({"dtype": "float32", "frozen": False}, mean=mean, std=std)
    np.testing.assert_allclose(features["map"], (IMAGES[:, ::4, ::4] / 255 - mean) / std, atol=1e-5)


def test_encode_images_resizes_guide_bilinearly(encode_images):
    guide = encode_images({"dtype": "float32"})["guide"]
    expected = jax.image.resize(IMAGES.astype(np.float32), (2, 8, 11, 3), "linear", antialias=False)
    np.testing.assert_allclose(guide, expected, atol=0.501)


@pytest.mark.parametrize(
    ("frozen", "supports_float16", "item_size"), [(True, True, 2), (False, True, 4), (True, False, 4)]
)
def test_encode_images_uses_float16_on_t4_only_for_frozen_backbone_that_supports_it(
    encode_images, frozen, supports_float16, item_size
):
    with override_target_platform("cuda", (7, 5)):
        features = encode_images({"frozen": frozen}, supports_float16=supports_float16)
    assert features["item_size"] == item_size


@pytest.mark.parametrize("head", sorted(set(HEADS) - {"flat", "pooled"}))
@pytest.mark.integration
def test_network_gives_same_logits_for_cached_features(tiny_weights, head):
    network = SegmentationNetwork(tiny_weights.settings, HeadSettings(head, width=8), num_classes=3)
    head_variables = jax.tree.map(lambda leaf: np.asarray(leaf) + 0.1, initialize_head(network, 48, 0))
    variables = merge_variables(tiny_weights.variables, head_variables)
    encode = jax.jit(
        functools.partial(SegmentationNetwork(tiny_weights.settings).apply, method="encode_images")
    )
    features = encode(tiny_weights.variables, IMAGES)
    expected = jax.jit(network.apply)(variables, {"image": IMAGES})["logits"]
    actual = jax.jit(network.apply)(variables, {"features": features})["logits"]
    np.testing.assert_array_equal(actual, expected)
