"""The segmentation network: a backbone and a head, applied to images or to cached backbone features."""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from webseg_jax.models import backbones
from webseg_jax.models.heads import HEADS, Outputs
from webseg_jax.models.layers import CUE_PERTURBATION, Features, TrainingContext
from webseg_jax.ops.precision import resolve_compute_dtype
from webseg_jax.registry import resolve_component
from webseg_jax.settings import BackboneSettings, HeadSettings

# {"params" or "stats": {"backbone" or "head": subtree}}
Variables = dict[str, Any]
VARIABLE_COLLECTIONS = ("params", "stats")
ACTIVATIONS = {"softmax": jax.nn.softmax, "sigmoid": jax.nn.sigmoid}


class SegmentationNetwork(nn.Module):
    """Maps {"image": uint8 [B, H, W, 3]} or {"features": Features} to the outputs of the head."""

    backbone_settings: BackboneSettings
    head_settings: HeadSettings = HeadSettings()
    num_classes: int = 1
    remat: bool = False

    def setup(self) -> None:
        self.backbone_spec = backbones.build_backbone(self.backbone_settings)
        self.backbone = self.backbone_spec.module.clone(parent=self, name="backbone")
        head_class = resolve_component("head", self.head_settings.name, HEADS)
        self.head = head_class(self.head_settings, self.num_classes, self.backbone_spec.multiple)

    def encode_images(self, images: Array, training: TrainingContext | None = None) -> Features:
        """Maps uint8 [B, H, W, 3] to features, deriving those that the backbone does not return."""
        settings = self.backbone_settings
        training = training and dataclasses.replace(training, remat=self.remat)
        allow_float16 = settings.frozen and self.backbone_spec.supports_float16
        dtype = resolve_compute_dtype(settings.dtype, allow_float16)
        normalized = backbones.normalize_images(images, self.backbone_spec.mean, self.backbone_spec.std)
        backbone_features = self.backbone(normalized.astype(dtype), training)
        feature_map = backbone_features["map"].astype(jnp.float32)
        guide = _sample_bilinear(images, feature_map.shape[1:3])
        features = {
            "pooled": feature_map.mean((1, 2)),
            "saliency": jnp.log((feature_map**2).mean(-1) + 1e-9),
            "guide": jnp.round(guide),
        } | backbone_features
        if settings.frozen:
            # The feature cache stores float16, and results must not depend on a cache hit.
            return {name: value.astype(jnp.float16) for name, value in features.items()}
        return features

    def get_features(self, inputs: dict[str, Any], training: TrainingContext | None = None) -> Features:
        """Returns the head's inputs: "map" and "scene" in the compute dtype, the others in float32."""
        encoded = (
            inputs["features"] if "features" in inputs else self.encode_images(inputs["image"], training)
        )
        features = {name: value.astype(jnp.float32) for name, value in encoded.items()}
        if self.backbone_settings.frozen:
            features["map"] = self.perturb(CUE_PERTURBATION, features["map"])
        dtype = resolve_compute_dtype(self.backbone_settings.dtype)
        return features | {
            name: features[name].astype(dtype) for name in ("map", "scene") if name in features
        }

    def __call__(self, inputs: dict[str, Any], training: TrainingContext | None = None) -> Outputs:
        """Returns the outputs of the head, the feature map and the guide image, in float32."""
        features = self.get_features(inputs, training)
        outputs = {name: features[name] for name in ("map", "guide")} | self.head(features, training)
        return {name: value.astype(jnp.float32) for name, value in outputs.items()}


def _sample_bilinear(images: Array, shape: tuple[int, ...]) -> Array:
    """Resizes [B, H, W, 3] to float32 [B, *shape, 3] without antialiasing.

    It reads four pixels per output, where `jax.image.resize` converts and multiplies the whole image.
    """
    for axis, size in enumerate(shape, start=1):
        last_index = images.shape[axis] - 1
        coordinates = np.clip((np.arange(size) + 0.5) * images.shape[axis] / size - 0.5, 0, last_index)
        lower_indices = coordinates.astype(np.int32)
        fractions = (coordinates - lower_indices).astype(np.float32).reshape(-1, *[1] * (3 - axis))
        lower, upper = (
            jnp.take(images, indices, axis, mode="clip") for indices in (lower_indices, lower_indices + 1)
        )
        images = lower * (1 - fractions) + upper * fractions
    return images


@functools.cache
def infer_feature_shapes(settings: BackboneSettings, shape: tuple[int, int]) -> tuple[Features, Variables]:
    """Returns the abstract features of a batch of one image of `shape`, and the backbone's variables."""
    initialize = functools.partial(
        SegmentationNetwork(settings).init_with_output, method="encode_images", mutable=VARIABLE_COLLECTIONS
    )
    images = jax.ShapeDtypeStruct((1, *shape, 3), jnp.uint8)
    return jax.eval_shape(lambda images: initialize(jax.random.key(0), images), images)


def merge_variables(*parts: Variables) -> Variables:
    """Merges the variables of submodules. A later part replaces a submodule of the same name."""
    collections = {collection for part in parts for collection in part}
    return {
        collection: {name: tree for part in parts for name, tree in part.get(collection, {}).items()}
        for collection in collections
    }


def select_variables(variables: Variables, name: str) -> Variables:
    """Returns the variables of the submodule `name`, "backbone" or "head"."""
    return {collection: {name: trees[name]} for collection, trees in variables.items() if name in trees}


def initialize_head(network: SegmentationNetwork, size: int, seed: int) -> Variables:
    """Returns random variables for the head, for input images of `size` x `size` pixels."""
    feature_shapes, _ = infer_feature_shapes(network.backbone_settings, (size, size))

    def initialize(key: Array) -> Variables:
        inputs = {"features": jax.tree.map(jnp.zeros_like, feature_shapes)}
        return dict(network.init(key, inputs, mutable=VARIABLE_COLLECTIONS))

    return jax.jit(initialize)(jax.random.key(seed))
