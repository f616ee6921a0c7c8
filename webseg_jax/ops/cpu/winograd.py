"""Winograd's 3 x 3 convolution: 16 multiplications per 2 x 2 outputs instead of 36 (Lavin and Gray 2016).

    Y = A^T [(G w G^T) * (B^T X B)] A

With a dilation, a tile's rows and columns are that far apart. An array of one element of every tile has the
shape [B, tile rows, dilation, tile columns, dilation, C].
"""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from webseg_jax.ops.cpu.matmul import matmul_float32
from webseg_jax.ops.layout import apply_bitcast, interleave_blocks

# B^T, G and A^T. The Kronecker square of each applies it along both axes.
_INPUT_TRANSFORM, _KERNEL_TRANSFORM, _OUTPUT_TRANSFORM = (
    np.kron(*[np.array(matrix, np.float32)] * 2)
    for matrix in (
        [[1, 0, -1, 0], [0, 1, 1, 0], [0, -1, 1, 0], [0, 1, 0, -1]],
        [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]],
        [[1, 1, 1, 0], [0, 1, -1, -1]],
    )
)


def count_multiplications(map_shape: Sequence[int], dilation: int) -> float:
    """Returns the multiplications per output, with padding to whole tiles. A direct convolution has 9."""
    return 4 * np.prod([1 + -length % (2 * dilation) / length for length in map_shape]).item()


def _apply_transform(matrix: np.ndarray, elements: Sequence[Array], dtype: jnp.dtype) -> list[Array]:
    """Returns `matrix` times the vector of arrays `elements`, skipping zero coefficients."""

    def combine_elements(row: np.ndarray) -> Array:
        terms = (
            coefficient * element for coefficient, element in zip(row, elements, strict=True) if coefficient
        )
        return functools.reduce(jnp.add, terms)

    return [combine_elements(row).astype(dtype) for row in matrix]


def _extract_tile_elements(x: Array, dilation: int, halo: int) -> list[Array]:
    """[B, H, W, C] -> the (2 + 2 halo)^2 elements of every tile."""
    rows, columns = (-(-length // (2 * dilation)) for length in x.shape[1:3])
    padding = [(halo * dilation, halo * dilation + -length % (2 * dilation)) for length in x.shape[1:3]]
    blocks = jnp.pad(x, [(0, 0), *padding, (0, 0)])
    blocks = blocks.reshape(len(x), rows + halo, 2, dilation, columns + halo, 2, dilation, -1)
    blocks = lax.optimization_barrier(blocks)
    return [
        blocks[:, i // 2 : i // 2 + rows, i % 2, :, j // 2 : j // 2 + columns, j % 2]
        for i, j in itertools.product(range(2 + 2 * halo), repeat=2)
    ]


def _transform_input(x: Array, dilation: int) -> list[Array]:
    return _apply_transform(_INPUT_TRANSFORM, _extract_tile_elements(x, dilation, halo=1), x.dtype)


def _convolve_transformed(inputs: list[Array], w: Array, map_shape: Sequence[int], axis: int = 0) -> Array:
    """Transformed `inputs` and a kernel [9, I, O], or [9, O, I] with `axis` 1 -> [B, *map_shape, O]."""
    dtype = inputs[0].dtype
    kernels = _apply_transform(_KERNEL_TRANSFORM, list(w), dtype)
    products = [matmul_float32(x, kernel, axis) for x, kernel in zip(inputs, kernels, strict=True)]
    y = interleave_blocks(_apply_transform(_OUTPUT_TRANSFORM, products, dtype), y_axis=2, x_axis=4)
    return y.reshape(len(y), np.prod(y.shape[1:4]), -1, y.shape[-1])[:, : map_shape[0], : map_shape[1]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
@functools.partial(jax.jit, static_argnums=2)  # Traced once for all layers of one shape.
def conv(x: Array, w: Array, dilation: int) -> Array:
    """[B, H, W, I] x [3, 3, I, O] -> [B, H, W, O]."""
    return _convolve_transformed(_transform_input(x, dilation), w.reshape(9, *w.shape[2:]), x.shape[1:3])


@functools.partial(jax.jit, static_argnums=0)
def _conv_backward(dilation: int, residuals: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    # dx is the convolution of dy with the flipped kernel, and dw is that kernel's gradient for cotangent x.
    x, w = residuals
    transformed_dy = _transform_input(dy, dilation)
    # Stacking and the barriers make XLA transpose the elements once, instead of once in each sum.
    elements = apply_bitcast(lambda *bits: jnp.stack(bits), *_extract_tile_elements(x, dilation, halo=0))
    elements = lax.optimization_barrier(elements.reshape(4, -1, x.shape[-1]))
    elements = lax.optimization_barrier(elements.swapaxes(1, 2))
    transformed_x = _apply_transform(_OUTPUT_TRANSFORM.T, list(elements), x.dtype)
    products = [
        matmul_float32(left, right.reshape(-1, right.shape[-1]))
        for left, right in zip(transformed_x, transformed_dy, strict=True)
    ]
    dw = jnp.stack(_apply_transform(_KERNEL_TRANSFORM.T, products, w.dtype)[::-1]).reshape(w.shape)
    flipped_kernel = w.reshape(9, *w.shape[2:])[::-1]
    return _convolve_transformed(transformed_dy, flipped_kernel, x.shape[1:3], axis=1), dw


conv.defvjp(lambda x, w, dilation: (conv(x, w, dilation), (x, w)), _conv_backward)
