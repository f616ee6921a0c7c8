"""Convolution with a dilation so large that many taps read only padding."""

import itertools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array

_MIN_DILATION = 5
_MAX_VALID_TAP_FRACTION = 0.75  # Above it, one dense product is faster than skipping the padding.


def compute_valid_tap_fraction(map_shape: Sequence[int], size: int, dilation: int) -> float:
    """Returns the fraction of a convolution's multiplications whose input is not padding."""
    y_count, x_count = (
        sum(max(length - abs(offset), 0) for offset in _list_tap_offsets(size, dilation)) / length
        for length in map_shape
    )
    return y_count * x_count / size**2


def is_sparse_conv(map_shape: Sequence[int], size: int, stride: int, dilation: int) -> bool:
    return (
        stride == 1
        and dilation >= _MIN_DILATION
        and compute_valid_tap_fraction(map_shape, size, dilation) < _MAX_VALID_TAP_FRACTION
    )


def sparse_conv(x: Array, w: Array, dilation: int, matmul: Callable[[Array, Array], Array]) -> Array:
    """Convolution at stride 1 as one `matmul` per tap, over the positions at which the tap is not padding."""
    _, height, width, _ = x.shape
    y = jnp.zeros((*x.shape[:3], w.shape[-1]), jnp.float32)
    for (row, dy), (column, dx) in itertools.product(
        enumerate(_list_tap_offsets(len(w), dilation)), repeat=2
    ):
        if abs(dy) < height and abs(dx) < width:
            window = x[:, max(dy, 0) : height + min(dy, 0), max(dx, 0) : width + min(dx, 0)]
            padding = ((0, 0), (max(-dy, 0), max(dy, 0)), (max(-dx, 0), max(dx, 0)), (0, 0))
            y += jnp.pad(matmul(window, w[row, column]), padding)
    return y.astype(x.dtype)


def _list_tap_offsets(size: int, dilation: int) -> list[int]:
    return [(tap - size // 2) * dilation for tap in range(size)]
