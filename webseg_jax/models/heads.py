"""Heads, which map a backbone's features to `logits` [B, h, w, C], image-level `tags` [B, C], or both."""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from webseg_jax.models.layers import (
    HEAD_KERNEL_INIT,
    TORCH_KERNEL_INIT,
    Conv,
    ConvNorm,
    Dense,
    Features,
    Norm,
    Standardize,
    TrainingContext,
    dropout,
)
from webseg_jax.models.localizer import Localizer
from webseg_jax.ops.activation import relu
from webseg_jax.settings import HeadSettings

Outputs = dict[str, Array]

_GLOBAL_BRANCH_DROPOUT = 0.5


class Head(nn.Module):
    """A base class, with an optional global branch (Shen 2018, Eq. 6). Subclasses define `dense`."""

    settings: HeadSettings
    classes: int  # The number of classes, with background.
    stride: int  # Of the features, in pixels.
    # Whether the input is standardized and also returned, for affinity smoothing by cosine similarity.
    standardises: ClassVar[bool] = False

    def dense(self, x: Array, training: TrainingContext | None) -> Outputs:
        """Maps the features [B, h, w, D] to the head's outputs."""
        raise NotImplementedError

    @nn.compact
    def __call__(self, features: Features, training: TrainingContext | None) -> Outputs:
        x = Standardize(name="norm")(features["map"], training) if self.standardises else features["map"]
        outputs = self.dense(x, training)
        if self.settings.global_width:
            hidden = _global_max_pool(features.get("scene", x))
            for index in (1, 2):
                hidden = relu(
                    Dense(self.settings.global_width, HEAD_KERNEL_INIT, name=f"global{index}")(hidden)
                )
                hidden = dropout(hidden, _GLOBAL_BRANCH_DROPOUT, training, site=100 + index)
            tags = Dense(self.classes, HEAD_KERNEL_INIT, name="global_classifier")(hidden).astype(jnp.float32)
            outputs = {"logits": outputs["logits"] + tags[:, None, None], "tags": tags}
        if self.settings.localizer:
            width, kernel_size = self.settings.localizer
            outputs |= Localizer(width, kernel_size, self.classes, name="localizer")(x, training)
        return outputs | ({"standardised": x} if self.standardises else {})

    def rate(self, at_stride_8: int) -> int:
        """Converts a dilation for features of stride 8 to one with the same extent at this head's stride."""
        return max(round(at_stride_8 * 8 / self.stride), 1)

    def drop(self, x: Array, training: TrainingContext | None, site: int = 0) -> Array:
        """Applies dropout at the configured rate. Each call needs its own `site` index."""
        return dropout(x, self.settings.dropout, training, site)

    def classify(self, x: Array) -> Array:
        """Applies the linear classifier: [..., D] -> [..., C]."""
        return Dense(self.classes, HEAD_KERNEL_INIT, name="classifier")(x)

    def activation_maps(self, x: Array, saliency: Array | None = None) -> Outputs:
        """Applies a linear classifier to the mean feature, weighted by exp(`saliency`) if that is not None.

        `logits` are the class activation maps (Zhou et al. 2016), which omit the bias.
        """
        maps = Dense(self.classes, HEAD_KERNEL_INIT, use_bias=False, name="classifier")(x)
        weights = nn.softmax(jnp.zeros(x.shape[:3]) if saliency is None else saliency, (1, 2))
        bias = self.param("bias", nn.initializers.zeros, (self.classes,))
        return {"logits": maps, "tags": (weights[..., None] * maps).sum((1, 2)) + bias}


def _global_max_pool(x: Array) -> Array:
    """[B, h, w, D] -> [B, D]."""
    # The gradient of `x.max` divides by count(x == max), which is 0 if XLA recomputes x with other rounding.
    x = x.reshape(len(x), -1, x.shape[-1])
    is_maximum = x.argmax(1, keepdims=True) == jnp.arange(x.shape[1])[:, None]
    return jnp.where(is_maximum, x, 0).sum(1)


def _global_mean_pool(x: Array) -> Array:
    """[B, h, w, D] -> float32 [B, 1, 1, D]."""
    return x.mean((1, 2), jnp.float32, keepdims=True)


class LinearMlpHead(Head):
    """For frozen features: a per-position linear classifier of the input and of one hidden layer."""

    standardises: ClassVar[bool] = True

    def dense(self, x: Array, training: TrainingContext | None) -> Outputs:
        hidden = self.drop(relu(Dense(self.settings.width, name="hidden")(x)), training)
        classifier = Dense(self.classes, nn.initializers.zeros, name="classifier")
        return {"logits": classifier(jnp.concatenate([x, hidden], -1))}


class LinearHead(Head):
    def dense(self, x: Array, training: TrainingContext | None) -> Outputs:
        return {"logits": self.classify(self.drop(x, training))}


class MlpHead(Head):
    """A per-position classifier with one hidden layer."""

    def dense(self, x: Array, training: TrainingContext | None) -> Outputs:
        x = relu(Dense(self.settings.width, HEAD_KERNEL_INIT, name="hidden")(self.drop(x, training)))
        return {"logits": self.classify(self.drop(x, training, site=1))}


class LargeFovHead(Head):
    """DeepLab's large field of view (Chen et al. 2015), which Shen et al. use on a ResNet."""

    def dense(self, x: Array, training: TrainingContext | None) -> Outputs:
        x = relu(Conv(self.settings.width, 3, self.rate(12), HEAD_KERNEL_INIT, name="fc6")(x))
        x = relu(Dense(self.settings.width, HEAD_KERNEL_INIT, name="fc7")(self.drop(x, training)))
        return {"logits": self.classify(x)}


class AsppHead(Head):
    """DeepLabv3's atrous pyramid (Chen et al. 2017). Its norms always use batch statistics."""

    def dense(self, x: Array, training: TrainingContext | None) -> Outputs:
        width = self.settings.width
        branches = [
            ConvNorm(width, 3 if rate else 1, dilation=self.rate(rate), sync=True, name=f"rate{rate}")(
                x, training
            )
            for rate in (0, 12, 24, 36)
        ]
        # This branch has no norm: with one value per image, a small batch has no usable statistics.
        scene = Dense(width, name="scene")(_global_mean_pool(x).astype(x.dtype))
        x = relu(jnp.concatenate([*branches, jnp.broadcast_to(scene, branches[0].shape)], -1))
        x = relu(ConvNorm(width, sync=True, name="project")(x, training))
        return {"logits": self.classify(self.drop(x, training))}


class DeepLabV3Head(Head):
    """WILSON's DeepLabv3: one norm for all rates, an additive global path, and leaky ReLUs."""

    def dense(self, x: Array, training: TrainingContext | None) -> Outputs:
        kernel_init = nn.initializers.variance_scaling(2, "fan_avg", "normal")

        def conv(x: Array, name: str, rate: int = 0) -> Array:
            size = 3 if rate else 1
            return Conv(self.settings.width, size, self.rate(rate), kernel_init, use_bias=False, name=name)(x)

        def normalize(x: Array, name: str) -> Array:
            return nn.leaky_relu(Norm(name=name)(x, training))

        local = jnp.concatenate([conv(x, f"rate{rate}", rate) for rate in (0, 12, 24, 36)], -1)
        scene = conv(_global_mean_pool(x).astype(x.dtype), "scene")
        x = conv(normalize(local, "local_norm"), "project") + conv(
            normalize(scene, "scene_norm"), "scene_project"
        )
        return {"logits": Dense(self.classes, TORCH_KERNEL_INIT, name="classifier")(normalize(x, "norm"))}


class PooledClassifierHead(Head):
    """A linear classifier of the mean feature."""

    def dense(self, x: Array, training: TrainingContext | None) -> Outputs:
        x = Standardize(name="norm")(_global_mean_pool(x), training)
        return {"tags": self.classify(self.drop(x, training))[:, 0, 0]}


class CamHead(Head):
    """SEC's classifier for foreground cues."""

    def dense(self, x: Array, training: TrainingContext | None) -> Outputs:
        for index in (6, 7):
            x = relu(Conv(self.settings.width, 3, 1, HEAD_KERNEL_INIT, name=f"fc{index}")(x))
            x = self.drop(x, training, site=index)
        return self.activation_maps(x)


class SaliencyCamHead(Head):
    """A classifier for both kinds of cue on small datasets: one hidden layer, pooled by saliency.

    Every DINOv2 token encodes the whole image, so an unweighted mean would assign a class to its context.
    """

    @nn.compact
    def __call__(self, features: Features, training: TrainingContext | None) -> Outputs:
        x = Standardize(name="norm")(features["map"], training)
        x = self.drop(relu(Dense(self.settings.width, name="hidden")(x)), training)
        return self.activation_maps(x, jax.lax.stop_gradient(features["saliency"]))


class FullyConnectedHead(Head):
    """SEC's classifier for background cues: fully connected on the map, reduced to 512 channels."""

    def dense(self, x: Array, training: TrainingContext | None) -> Outputs:
        if x.shape[-1] > 512:
            x = relu(Dense(512, HEAD_KERNEL_INIT, name="reduce")(x))
        x = x.reshape(len(x), -1)
        for index in (6, 7):
            x = self.drop(
                relu(Dense(self.settings.width, HEAD_KERNEL_INIT, name=f"fc{index}")(x)), training, site=index
            )
        return {"tags": self.classify(x)}


HEADS: dict[str, type[Head]] = {
    "light": LinearMlpHead,
    "linear": LinearHead,
    "hidden": MlpHead,
    "largefov": LargeFovHead,
    "aspp": AsppHead,
    "deeplab3": DeepLabV3Head,
    "pooled": PooledClassifierHead,
    "cam": CamHead,
    "lightcam": SaliencyCamHead,
    "flat": FullyConnectedHead,
}
POINTWISE_HEADS = ("light", "linear", "hidden")  # They classify each position from its own feature.
