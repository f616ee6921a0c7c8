"""The table of backbones. A user's `module:function` maps BackboneSettings to a Backbone, as these do."""

import dataclasses
import functools
from collections.abc import Callable

import flax.linen as nn
import numpy as np
from jax import Array

from webseg_jax.models import efficientnet, resnet, vgg, vit
from webseg_jax.registry import resolve_component
from webseg_jax.settings import BackboneSettings

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclasses.dataclass(frozen=True)
class Backbone:
    """A backbone's module, with the description of its input and of its pretrained weights.

    Attributes:
        module: Maps (normalized images [B, H, W, 3], training) to Features.
        multiple: The image height and width must be multiples of this many pixels.
        default_weights: The weights that are used when `backbone.weights` is empty.
        key_patterns: Pairs of a regular expression for Flax paths and a template for checkpoint keys.
        ignored_key_pattern: A regular expression for the checkpoint keys that the module does not use.
        convert_tensor: Maps (checkpoint key, tensor) to a tensor of the shape that the module expects.
        mean: The per-channel RGB mean that the weights were trained with, for pixel values in [0, 1].
        std: The corresponding standard deviation.
        supports_float16: Whether the activations stay in float16's range during inference.
    """

    module: nn.Module
    multiple: int = 1
    default_weights: str = "random"
    key_patterns: tuple[tuple[str, str], ...] = ()
    ignored_key_pattern: str = ""
    convert_tensor: Callable[[str, np.ndarray], np.ndarray] = lambda _, tensor: tensor
    mean: tuple[float, float, float] = IMAGENET_MEAN
    std: tuple[float, float, float] = IMAGENET_STD
    supports_float16: bool = False


def normalize_images(images: Array, mean: tuple[float, ...], std: tuple[float, ...]) -> Array:
    """Maps uint8 [..., 3] to float32 (images / 255 - mean) / std."""
    return (images - np.array(mean, np.float32) * 255) / (np.array(std, np.float32) * 255)


def _build_resnet(depth: int, block_counts: tuple[int, ...], settings: BackboneSettings) -> Backbone:
    return Backbone(
        module=resnet.ResNet(block_counts, depth >= 50, settings),
        multiple=settings.stride,
        default_weights=f"timm/resnet{depth}.a1_in1k",
        key_patterns=resnet.CHECKPOINT_KEY_PATTERNS,
        ignored_key_pattern=resnet.IGNORED_KEY_PATTERN,
    )


def _build_vgg16(settings: BackboneSettings) -> Backbone:
    return Backbone(
        module=vgg.VGG16(settings),
        multiple=settings.stride,
        default_weights="timm/vgg16.tv_in1k",
        key_patterns=vgg.CHECKPOINT_KEY_PATTERNS,
        ignored_key_pattern=vgg.IGNORED_KEY_PATTERN,
        convert_tensor=vgg.subsample_fc_weights,
    )


def _build_efficientnet(domain: str, settings: BackboneSettings) -> Backbone:
    return Backbone(
        module=efficientnet.EfficientNet(domain, settings.norm == "sync"),
        multiple=32 * (1 if domain == "pixels" else efficientnet.SPECTRUM_POOL_SIZE),
        default_weights="timm/efficientnet_b0.ra_in1k",
        key_patterns=efficientnet.CHECKPOINT_KEY_PATTERNS,
        ignored_key_pattern=efficientnet.IGNORED_KEY_PATTERN,
    )


def _build_dinov2(
    repository: str, width: int, register_count: int, _: BackboneSettings, depth: int = 12
) -> Backbone:
    module = vit.ViT(width, depth, register_count=register_count, antialias_positions=register_count > 0)
    return Backbone(
        module=module,
        multiple=module.patch_size,
        default_weights=repository,
        key_patterns=vit.CHECKPOINT_KEY_PATTERNS,
        ignored_key_pattern=vit.IGNORED_KEY_PATTERN,
        supports_float16=True,
    )


BACKBONES: dict[str, Callable[[BackboneSettings], Backbone]] = {
    "resnet18": functools.partial(_build_resnet, 18, (2, 2, 2, 2)),
    "resnet50": functools.partial(_build_resnet, 50, (3, 4, 6, 3)),
    "resnet101": functools.partial(_build_resnet, 101, (3, 4, 23, 3)),
    "vgg16": _build_vgg16,
    "efficientnet-pixels": functools.partial(_build_efficientnet, "pixels"),
    "efficientnet-amplitude": functools.partial(_build_efficientnet, "amplitude"),
    "efficientnet-phase": functools.partial(_build_efficientnet, "phase"),
    "dinov2-small": functools.partial(_build_dinov2, "facebook/dinov2-small", 384, 0),
    "dinov2-base": functools.partial(_build_dinov2, "facebook/dinov2-base", 768, 0),
    "dinov2-small-registers": functools.partial(
        _build_dinov2, "facebook/dinov2-with-registers-small", 384, 4
    ),
    "dinov2-base-registers": functools.partial(_build_dinov2, "facebook/dinov2-with-registers-base", 768, 4),
    "dinov2-large-registers": functools.partial(
        _build_dinov2, "facebook/dinov2-with-registers-large", 1024, 4, depth=24
    ),
}


def build_backbone(settings: BackboneSettings) -> Backbone:
    return resolve_component("backbone", settings.name, BACKBONES)(settings)
