"""Layers shared by all networks. They compute in their input's dtype; parameters are float32.

Flax derives the parameter paths of unnamed submodules from class names, so stored models depend on the names
`Dense`, `Conv`, `Norm` and `ConvNorm`.
"""

import dataclasses
import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from webseg_jax.ops import linear, normalization

DATA_AXIS = "data"
CUE_PERTURBATION = "cue"
HEAD_KERNEL_INIT = nn.initializers.normal(0.01)
TORCH_KERNEL_INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")
_RELU_KERNEL_INIT = nn.initializers.he_normal()
_NORM_MOMENTUM = 0.9

# The outputs of a backbone. Only `map` is required; `SegmentationNetwork` derives the next three if absent.
#   map [B, h, w, D]
#   pooled [B, D]: a descriptor of the whole image
#   saliency [B, h, w]: larger on the main object
#   guide [B, h, w, 3]: the image at the map's size, in 0..255
#   scene [B, h', w', D']: optional input of a head's global branch
# For gradient cues (stages/cues.py), a backbone calls `self.perturb(CUE_PERTURBATION, x)` once.
Features = dict[str, Array]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainingContext:
    """The inputs of a forward pass in training mode. In inference mode, layers receive None instead."""

    dropout_keys: Array  # [B]: one per example, so that results do not depend on the device count
    example_weights: Array  # [B]: 0 for padding examples
    remat: bool = dataclasses.field(default=False, metadata={"static": True})


def apply_with_remat(module: nn.Module, x: Array, training: TrainingContext | None) -> Any:
    """Calls `module(x, training)`. With `training.remat`, only `x` is saved for the backward pass."""
    if training and training.remat:
        return nn.remat(lambda inner, x: inner(x, training))(module, x)
    return module(x, training)


def apply_shared_block(block: nn.Module, x: Array, training: TrainingContext | None) -> Array:
    """`apply_with_remat`, traced and differentiated once for all blocks with equal fields and input shape."""
    if block.is_initializing():
        return block(x, training)
    y, stats = _apply_unbound_block(block.clone(name=None), block.variables, x, training)
    for name, layer_stats in stats.items():
        block.put_variable("stats", name, layer_stats)
    return y


@functools.partial(jax.jit, static_argnums=0)
def _apply_unbound_block(block: nn.Module, variables: Any, x: Array, training: TrainingContext | None) -> Any:
    """Returns the block's output and, in training mode, its updated statistics."""
    mutable = ["stats"] if training else []
    y, updated_variables = block.apply(variables, x, training, method=apply_with_remat, mutable=mutable)
    return y, updated_variables.get("stats", {})


class Dense(nn.Module):
    features: int
    kernel_init: nn.initializers.Initializer = nn.initializers.lecun_normal()
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = linear.matmul(x, self.param("kernel", self.kernel_init, (x.shape[-1], self.features)))
        return _add_bias_parameter(self, y) if self.use_bias else y


class Conv(nn.Module):
    features: int
    size: int = 3
    dilation: int = 1
    kernel_init: nn.initializers.Initializer = _RELU_KERNEL_INIT
    use_bias: bool = True

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", self.kernel_init, (self.size, self.size, x.shape[-1], self.features))
        y = linear.conv(x, kernel, dilation=self.dilation)
        return _add_bias_parameter(self, y) if self.use_bias else y


class Standardize(nn.Module):
    """Batch norm without scale or bias."""

    @nn.compact
    def __call__(self, x: Array, training: TrainingContext | None) -> Array:
        mean, variance = _get_running_moments(self, x.shape[-1])
        if training is not None:
            mean, variance = normalization.compute_batch_moments(x, training.example_weights, DATA_AXIS)
            _update_running_moments(self, mean, variance)
        return ((x - mean) * normalization.compute_inverse_std(variance)).astype(x.dtype)


class Norm(nn.Module):
    """Batch norm over the global batch."""

    @nn.compact
    def __call__(self, x: Array, training: TrainingContext | None) -> Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        moments = _get_running_moments(self, x.shape[-1])
        if training is None:
            return normalization.normalize(x, *moments, scale, bias)
        return _apply_batch_norm(self, x, scale, bias, training)


class ConvNorm(nn.Module):
    """A convolution and a batch norm. In training, the norm uses global batch statistics only if `sync`."""

    features: int
    size: int = 1
    stride: int = 1
    dilation: int = 1
    sync: bool = False
    scale_init: float = 1.0
    depthwise: bool = False

    @nn.compact
    def __call__(self, x: Array, training: TrainingContext | None) -> Array:
        conv = linear.depthwise_conv if self.depthwise else linear.conv
        input_count = 1 if self.depthwise else x.shape[-1]
        kernel = self.param("kernel", _RELU_KERNEL_INIT, (self.size, self.size, input_count, self.features))
        scale = self.param("scale", nn.initializers.constant(self.scale_init), (self.features,))
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        _get_running_moments(self, self.features)
        if training is not None and self.sync:
            return _apply_batch_norm(self, conv(x, kernel, self.stride, self.dilation), scale, bias, training)
        kernel, bias = self.fold_norm()
        return linear.add_bias(conv(x, kernel, self.stride, self.dilation), bias)

    def fold_norm(self) -> tuple[Array, Array]:
        """Returns a kernel and a bias that include the norm with its running statistics."""
        params = self.variables["params"]
        stats = self.variables["stats"]
        inverse_std = normalization.compute_inverse_std(stats["var"])
        return (
            params["kernel"] * (inverse_std * params["scale"]),
            params["bias"] - stats["mean"] * inverse_std * params["scale"],
        )


def dropout(x: Array, rate: float, training: TrainingContext | None, site: int = 0) -> Array:
    """Dropout with one key per example. Each dropout layer of a network needs its own `site` index."""
    if training is None or rate == 0:
        return x

    def generate_random_bytes(key: Array) -> Array:
        # Each 32-bit word yields four bytes, which quarters the generator's cost.
        words = jax.random.bits(jax.random.fold_in(key, site), (-(-x[0].size // 4),))
        return words.view(jnp.uint8)[: x[0].size].reshape(x.shape[1:])

    threshold = round(rate * 256)
    is_kept = jax.vmap(generate_random_bytes)(training.dropout_keys) >= threshold
    return jnp.where(is_kept, x * (256 / (256 - threshold)), 0)


def _add_bias_parameter(module: nn.Module, x: Array) -> Array:
    return linear.add_bias(x, module.param("bias", nn.initializers.zeros, x.shape[-1:]))


def _get_running_moments(module: nn.Module, channel_count: int) -> tuple[Array, Array]:
    """Declares the running mean and variance of `module`, and returns their values."""
    mean = module.variable("stats", "mean", jnp.zeros, (channel_count,))
    variance = module.variable("stats", "var", jnp.ones, (channel_count,))
    return mean.value, variance.value


def _update_running_moments(module: nn.Module, mean: Array, variance: Array) -> None:
    for name, batch_value in (("mean", mean), ("var", variance)):
        running_value: Array = module.get_variable("stats", name)
        module.put_variable(
            "stats", name, running_value + (1 - _NORM_MOMENTUM) * (batch_value - running_value)
        )


def _apply_batch_norm(
    module: nn.Module, x: Array, scale: Array, bias: Array, training: TrainingContext
) -> Array:
    y, mean, variance = normalization.batch_norm(x, scale, bias, training.example_weights, DATA_AXIS)
    _update_running_moments(module, mean, variance)
    return y
