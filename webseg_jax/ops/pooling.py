"""Max pooling, with PyTorch's padding for an odd window and none for an even one."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from webseg_jax.ops.platform import get_kernel_choices, get_kernel_platform
from webseg_jax.ops.window_slices import accumulate_window_slices, extract_window_slices


def max_pool(x: Array, size: int = 3, stride: int = 2) -> Array:
    """[B, H, W, C] -> [B, h, w, C]. Among equal values in a window, the first receives the gradient."""
    if get_kernel_platform() == "cpu" or get_kernel_choices().sliced_max_pool:
        return _sliced_max_pool(x, size, stride, x.shape[1:3])
    padding = [(0, 0), *[((size - 1) // 2,) * 2] * 2, (0, 0)]
    return lax.reduce_window(x, -jnp.inf, lax.max, (1, size, size, 1), (1, stride, stride, 1), padding)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _sliced_max_pool(x: Array, size: int, stride: int, map_shape: tuple[int, ...]) -> Array:
    """Max pooling as a maximum of shifted maps. Unlike `reduce_window`, its gradient has no scatter."""
    return _max_pool_forward(x, size, stride, map_shape)[0]


def _max_pool_forward(x: Array, size: int, stride: int, map_shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Returns each window's maximum, and the uint8 index of the first tap that equals it."""
    slices = extract_window_slices(x, size, stride, fill_value=-jnp.inf)
    maximum = slices[0]
    argmax = jnp.zeros(maximum.shape, jnp.uint8)
    for tap_index, values in enumerate(slices[1:], 1):
        argmax = jnp.where(values > maximum, jnp.uint8(tap_index), argmax)
        maximum = jnp.maximum(maximum, values)
    return maximum, argmax


def _max_pool_backward(
    size: int, stride: int, map_shape: tuple[int, ...], argmax: Array, dy: Array
) -> tuple[Array]:
    slices = [jnp.where(argmax == tap_index, dy, 0) for tap_index in range(size**2)]
    return (accumulate_window_slices(slices, size, stride, dilation=1, map_shape=map_shape),)


_sliced_max_pool.defvjp(_max_pool_forward, _max_pool_backward)
