"""Convolutions for CPUs, as matrix products, and the heuristic that selects among them."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from webseg_jax.ops.cpu import winograd
from webseg_jax.ops.cpu.matmul import matmul, matmul_float32, transpose_with_barrier
from webseg_jax.ops.layout import apply_bitcast
from webseg_jax.ops.platform import get_kernel_choices
from webseg_jax.ops.sparse_conv import compute_valid_tap_fraction, is_sparse_conv, sparse_conv
from webseg_jax.ops.window_slices import extract_window_slices

# Below these sizes, Winograd's algorithm does not repay its kernel transform and its compile time.
_WINOGRAD_MIN_POSITIONS = 1024
_WINOGRAD_MIN_PRODUCT_SIZE = 10**8  # positions x input channels x output channels


def conv(x: Array, w: Array, stride: int, dilation: int) -> Array:
    """`linear.conv`, in the form that is fastest for the shapes."""
    choices = get_kernel_choices()
    size = len(w)
    map_shape = x.shape[1:3]
    if size == 1:
        return matmul(x[:, ::stride, ::stride], w[0, 0])
    valid_fraction = compute_valid_tap_fraction(map_shape, size, dilation)
    if (
        choices.winograd
        and (size, stride) == (3, 1)
        and x.size // x.shape[-1] >= _WINOGRAD_MIN_POSITIONS
        and x.size * w.shape[-1] >= _WINOGRAD_MIN_PRODUCT_SIZE
        and winograd.count_multiplications(map_shape, dilation) < 9 * valid_fraction
    ):
        return winograd.conv(x, w, dilation)
    if choices.dilated_conv != "convolution" and is_sparse_conv(map_shape, size, stride, dilation):
        if valid_fraction <= 1 / 3:
            return sparse_conv(x, w, dilation, matmul)
        # Summing one input gradient per tap costs more than the skipped multiplications save.
        y = sparse_conv(lax.stop_gradient(x), w, dilation, matmul)
        return _attach_input_gradient(y, x, w, dilation)
    if stride == 1 and x.shape[-1] > 3:
        return _row_conv(x, w, dilation)
    patches = jnp.concatenate(extract_window_slices(x, size, stride, dilation), -1)
    return matmul(patches, w.reshape(-1, w.shape[-1]))


def depthwise_conv(x: Array, w: Array, stride: int, dilation: int) -> Array:
    """`linear.depthwise_conv` as a weighted sum of shifted maps, which XLA fuses into one loop."""
    taps = zip(extract_window_slices(x, len(w), stride, dilation), w.reshape(-1, w.shape[-1]), strict=True)
    return functools.reduce(jnp.add, (values * weight for values, weight in taps)).astype(x.dtype)


def _extract_window_rows(x: Array, size: int, dilation: int) -> list[Array]:
    """[B, H, W, C] -> `size` arrays [B, H, W, size * C]: each row of every position's window."""
    _, height, width, _ = x.shape
    padding = dilation * (size // 2)
    starts = range(0, size * dilation, dilation)

    def extract_rows(bits: Array) -> list[Array]:
        padded = jnp.pad(bits, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
        rows = jnp.concatenate([padded[:, :, left : left + width] for left in starts], -1)
        return [rows[:, top : top + height] for top in starts]

    return apply_bitcast(extract_rows, x)


def _convolve_rows(rows: list[Array], w: Array) -> Array:
    products = map(matmul_float32, rows, w.reshape(len(w), -1, w.shape[-1]))
    return functools.reduce(jnp.add, products).astype(rows[0].dtype)


def _compute_input_gradient(gradient_rows: list[Array], w: Array) -> Array:
    return _convolve_rows(gradient_rows, w[::-1, ::-1].swapaxes(2, 3))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _row_conv(x: Array, w: Array, dilation: int) -> Array:
    """Convolution at stride 1, as one product per kernel row."""
    return _convolve_rows(_extract_window_rows(x, len(w), dilation), w)


def _row_conv_backward(dilation: int, residuals: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    # Both gradients use the windows of dy, so the windows of x need not be saved.
    x, w = residuals
    rows = _extract_window_rows(dy, len(w), dilation)
    transposed_x = transpose_with_barrier(x)
    dw = jnp.stack([matmul_float32(transposed_x, row.reshape(-1, row.shape[-1])) for row in rows])
    dw = dw.reshape(len(w), -1, len(w), w.shape[-1]).swapaxes(1, 2)[::-1, ::-1]
    return _compute_input_gradient(rows, w), dw.astype(w.dtype)


_row_conv.defvjp(lambda x, w, dilation: (_row_conv(x, w, dilation), (x, w)), _row_conv_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _attach_input_gradient(y: Array, x: Array, w: Array, dilation: int) -> Array:
    """Returns `y`, a convolution of stop_gradient(x), with the gradient for `x` that `_row_conv` has."""
    return y


_attach_input_gradient.defvjp(
    lambda y, x, w, dilation: (y, w),
    lambda dilation, w, dy: (
        dy,
        _compute_input_gradient(_extract_window_rows(dy, len(w), dilation), w),
        None,
    ),
)
