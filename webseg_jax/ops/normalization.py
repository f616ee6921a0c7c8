"""Batch normalization over the examples of all devices."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from webseg_jax.ops.cpu import normalization as cpu_normalization
from webseg_jax.ops.platform import get_kernel_platform, is_accelerator_kernel_target

_EPSILON = 1e-5
# The CPU kernels round each product to the input's dtype, which is negligible in a sum of this many terms.
_MIN_CPU_KERNEL_POSITIONS = 256


def compute_batch_moments(x: Array, example_weights: Array, axis_name: str) -> tuple[Array, Array]:
    """[B, H, W, N] -> float32 mean [N] and variance [N], over the examples of weight 1 along `axis_name`."""
    if _can_use_cpu_kernel(x):
        position_count = x.shape[1] * x.shape[2]
        sums = [total / position_count for total in cpu_normalization.compute_moment_sums(x, example_weights)]
    else:
        x = x.astype(jnp.float32)
        sums = [(example_weights[:, None] * power.mean((1, 2))).sum(0) for power in (x, x * x)]
    (first_sum, second_sum), example_count = _sum_over_devices((sums, example_weights.sum()), axis_name)
    mean = first_sum / example_count
    return mean, jnp.maximum(second_sum / example_count - mean**2, 0)


def compute_inverse_std(variance: Array) -> Array:
    return lax.rsqrt(variance + _EPSILON)


def normalize(x: Array, mean: Array, variance: Array, scale: Array, bias: Array) -> Array:
    """(x [B, H, W, N] - mean) / sqrt(variance + eps) * scale + bias, in the dtype of `x`."""
    factor = compute_inverse_std(variance) * scale
    if _can_use_cpu_kernel(x):
        return cpu_normalization.scale_and_shift(x, factor, bias - mean * factor)
    return ((x - mean) * factor + bias).astype(x.dtype)


def batch_norm(
    x: Array, scale: Array, bias: Array, example_weights: Array, axis_name: str
) -> tuple[Array, Array, Array]:
    """Returns `normalize` of x by its `compute_batch_moments`, and those moments without gradient."""
    if is_accelerator_kernel_target():
        return _fused_batch_norm(x, scale, bias, example_weights, axis_name)
    mean, variance = compute_batch_moments(x, example_weights, axis_name)
    return normalize(x, mean, variance, scale, bias), *lax.stop_gradient((mean, variance))


def _sum_over_devices(tree: Any, axis_name: str) -> Any:
    # On one device, XLA's CPU backend would still compile and run two all-reduces per layer.
    return lax.psum(tree, axis_name) if lax.axis_size(axis_name) > 1 else tree


def _can_use_cpu_kernel(x: Array) -> bool:
    return get_kernel_platform() == "cpu" and x.shape[1] * x.shape[2] >= _MIN_CPU_KERNEL_POSITIONS


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _fused_batch_norm(
    x: Array, scale: Array, bias: Array, example_weights: Array, axis_name: str
) -> tuple[Array, Array, Array]:
    """`batch_norm` with one reduction and one elementwise pass over the activations in each direction."""
    return _fused_batch_norm_forward(x, scale, bias, example_weights, axis_name)[0]


def _fused_batch_norm_forward(
    x: Array, scale: Array, bias: Array, example_weights: Array, axis_name: str
) -> tuple[tuple[Array, Array, Array], tuple[Array, ...]]:
    mean, variance = compute_batch_moments(x, example_weights, axis_name)
    return (normalize(x, mean, variance, scale, bias), mean, variance), (
        x,
        scale,
        example_weights,
        mean,
        variance,
    )


def _fused_batch_norm_backward(
    axis_name: str, residuals: tuple[Array, ...], gradients: tuple[Array, ...]
) -> tuple[Array, Array, Array, None]:
    """With c = x - mean, r = 1 / sqrt(variance + eps), and n positions of weight w = 1:

    dx = scale r (dy - w (sum(dy) + c r^2 sum(dy c)) / n)
    """
    x, scale, example_weights, mean, variance = residuals
    dy = gradients[0].astype(jnp.float32)
    centred = x - mean
    inverse_std = compute_inverse_std(variance)
    dbias = dy.sum((0, 1, 2))
    dscale = (dy * centred).sum((0, 1, 2)) * inverse_std
    global_dbias, global_dscale, example_count = _sum_over_devices(
        (dbias, dscale, example_weights.sum()), axis_name
    )
    position_weights = example_weights / (example_count * x.shape[1] * x.shape[2])
    moment_term = position_weights[:, None, None, None] * (
        global_dbias + centred * (inverse_std * global_dscale)
    )
    return ((scale * inverse_std) * (dy - moment_term)).astype(x.dtype), dscale, dbias, None


_fused_batch_norm.defvjp(_fused_batch_norm_forward, _fused_batch_norm_backward)
