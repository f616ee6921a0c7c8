"""Convolutions and biases for GPUs and TPUs, expressed through XLA's convolution."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.layout import Layout, with_layout_constraint

from webseg_jax.ops.platform import get_kernel_platform

_DIMENSION_NUMBERS = ("NHWC", "HWIO", "NHWC")


def standard_conv(x: Array, w: Array, stride: int = 1, dilation: int = 1, group_count: int = 1) -> Array:
    """XLA's convolution with PyTorch's padding. `w` must have the dtype of `x`."""
    return lax.conv_general_dilated(
        x,
        w,
        window_strides=(stride, stride),
        padding=[(dilation * (len(w) // 2),) * 2] * 2,
        rhs_dilation=(dilation, dilation),
        dimension_numbers=_DIMENSION_NUMBERS,
        feature_group_count=group_count,
    )


def cast_kernel(w: Array, dtype: jnp.dtype) -> Array:
    """Casts `w`. On a GPU, the cast kernel and its gradient keep the parameter's row-major layout.

    Otherwise XLA propagates cuDNN's layout into the float32 optimizer update, and then has to transpose and
    copy the parameter and its momentum.
    """
    w = w.astype(dtype)
    return with_layout_constraint(w, Layout((0, 1, 2, 3))) if get_kernel_platform() == "cuda" else w


def space_to_depth_conv(x: Array, w: Array) -> Array:
    """A convolution of 3 channels at stride 2, as one of 16 channels at stride 1, for tensor cores."""
    batch_size, height, width, _ = x.shape
    size = (len(w) + 1) // 2
    padding = len(w) // 2
    rows, columns = ((length + 1) // 2 + size - 1 for length in (height, width))
    y_padding = (padding, 2 * rows - height - padding)
    x_padding = (padding, 2 * columns - width - padding)
    x = jnp.pad(x, [(0, 0), y_padding, x_padding, (0, 1)]).reshape(batch_size, rows, 2, columns, 8)
    w = jnp.pad(w, [(0, 1), (0, 1), (0, 1), (0, 0)]).reshape(size, 2, size, 8, -1)
    x = x.swapaxes(2, 3).reshape(batch_size, rows, columns, 16)
    w = w.swapaxes(1, 2).reshape(size, size, 16, -1)
    return lax.conv_general_dilated(x, w, (1, 1), "VALID", dimension_numbers=_DIMENSION_NUMBERS)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def dilated_conv(x: Array, w: Array, dilation: int) -> Array:
    """`standard_conv` at stride 1, with the kernel gradient computed by an undilated convolution.

    XLA does not map a dilated convolution's kernel gradient to cuDNN's backward-filter routine. It transposes
    both operands, and runs a forward convolution whose window is the whole map.
    """
    return standard_conv(x, w, dilation=dilation)


def _space_to_batch(x: Array, dilation: int) -> Array:
    """[B, H, W, C] -> [B d^2, ceil(H / d), ceil(W / d), C]: each of the d^2 phases as a separate image."""
    batch_size, height, width, channel_count = x.shape
    x = jnp.pad(x, [(0, 0), (0, -height % dilation), (0, -width % dilation), (0, 0)])
    rows, columns = (length // dilation for length in x.shape[1:3])
    x = x.reshape(batch_size, rows, dilation, columns, dilation, channel_count)
    return x.transpose(0, 2, 4, 1, 3, 5).reshape(-1, rows, columns, channel_count)


def _dilated_conv_backward(dilation: int, residuals: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, w = residuals
    (dx,) = jax.linear_transpose(lambda x: standard_conv(x, w, dilation=dilation), x)(dy)
    convolve_phases = functools.partial(standard_conv, _space_to_batch(x, dilation))
    (dw,) = jax.linear_transpose(convolve_phases, w)(_space_to_batch(dy, dilation))
    return dx, dw


dilated_conv.defvjp(lambda x, w, dilation: (dilated_conv(x, w, dilation), (x, w)), _dilated_conv_backward)


@jax.custom_vjp
def concatenated_conv(first: Array, second: Array, w: Array) -> Array:
    """`standard_conv` of two maps that are concatenated along the channels."""
    return standard_conv(jnp.concatenate([first, second], -1), w)


def _concatenated_conv_backward(residuals: tuple[Array, Array, Array], dy: Array) -> tuple[Array, ...]:
    # With one convolution per input gradient, no pass is needed to split the concatenation's gradient.
    first, second, w = residuals
    first_w, second_w = jnp.split(w, [first.shape[-1]], axis=2)
    (dfirst,) = jax.linear_transpose(lambda x: standard_conv(x, first_w), first)(dy)
    (dsecond,) = jax.linear_transpose(lambda x: standard_conv(x, second_w), second)(dy)
    (dw,) = jax.linear_transpose(functools.partial(standard_conv, jnp.concatenate([first, second], -1)), w)(
        dy
    )
    return dfirst, dsecond, dw


concatenated_conv.defvjp(
    lambda *arguments: (concatenated_conv(*arguments), arguments), _concatenated_conv_backward
)


@jax.custom_vjp
def add_bias(x: Array, bias: Array) -> Array:
    """x + bias in the dtype of `x`, which XLA fuses into a convolution. The gradient is summed in float32."""
    return x + bias.astype(x.dtype)


add_bias.defvjp(
    lambda x, bias: (add_bias(x, bias), None),
    lambda _, dy: (dy, dy.sum(tuple(range(dy.ndim - 1)), jnp.float32)),
)
