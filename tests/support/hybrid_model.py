"""A small random segmenter with the operations of both kinds of backbone, and the default head."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from webseg_jax.models.backbones import Backbone
from webseg_jax.models.layers import ConvNorm
from webseg_jax.models.network import VARIABLE_COLLECTIONS, SegmentationNetwork
from webseg_jax.models.pretrained import BackboneWeights
from webseg_jax.models.vit import ViT
from webseg_jax.ops.pooling import max_pool
from webseg_jax.segmenter import Segmenter
from webseg_jax.settings import BackboneSettings, HeadSettings, InferenceSettings

CLASSES = ("background", 'a "quoted", name', "猫", "dog")


class HybridNet(nn.Module):
    @nn.compact
    def __call__(self, x, training=None):
        x = max_pool(nn.relu(ConvNorm(3, 3, dilation=2)(x, training)))
        return ViT(16, depth=1, head_width=8, patch_size=4, register_count=1, position_grid_size=3)(x)


def backbone(_settings):
    return Backbone(HybridNet(), multiple=8)


class CallbackNet(nn.Module):
    """It calls Python, so no other runtime can run it."""

    def __call__(self, x, training=None):
        x = x[:, ::8, ::8]
        return {"map": jax.pure_callback(np.tanh, jax.ShapeDtypeStruct(x.shape, x.dtype), x)}


def callback_backbone(_settings):
    return Backbone(CallbackNet(), multiple=8)


def build_hybrid_model(backbone_name="backbone", **inference):
    settings = BackboneSettings(f"{__name__}:{backbone_name}", dtype="float32")
    head = HeadSettings("light", width=8, smoothing=0.1)
    network = SegmentationNetwork(settings, head, len(CLASSES))
    inputs = {"image": np.zeros((1, 48, 48, 3), np.uint8)}
    shapes = jax.eval_shape(lambda: network.init(jax.random.key(0), inputs, mutable=VARIABLE_COLLECTIONS))
    generator = np.random.default_rng(0)

    def generate_variable(path, leaf):
        mean = path[-1].key in ("var", "scale")
        return generator.normal(mean, 0.2 if leaf.ndim > 1 else 0.05, leaf.shape).astype(jnp.float32)

    variables = jax.tree.map_with_path(generate_variable, shapes)
    weights = BackboneWeights(settings, "random", lambda: variables)
    return Segmenter.from_variables(
        CLASSES, weights, head, InferenceSettings(size=48, **inference), variables
    )
