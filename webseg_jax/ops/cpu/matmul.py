"""Matrix products for CPUs.

XLA's CPU backend uses the bf16 dot-product instructions only for a product with a float32 result whose left
operand is contracted along its last axis, and never for a convolution.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax


def matmul_float32(x: Array, w: Array, axis: int = 0) -> Array:
    """Contracts the last axis of `x` with `axis` of the matrix `w`. The result is float32."""
    rows = x.reshape(-1, x.shape[-1])
    dimension_numbers = (((1,), (axis,)), ((), ()))
    y = lax.dot_general(rows, w.astype(x.dtype), dimension_numbers, preferred_element_type=jnp.float32)
    return y.reshape(*x.shape[:-1], -1)


def transpose_with_barrier(x: Array) -> Array:
    """[..., K] -> [K, N]. Without the barrier, XLA folds this into the product and uses a slower kernel."""
    return lax.optimization_barrier(jnp.moveaxis(x, -1, 0).reshape(x.shape[-1], -1))


@jax.custom_vjp
def matmul(x: Array, w: Array) -> Array:
    """[..., K] x [K, N] -> [..., N], in the dtype of `x`."""
    return matmul_float32(x, w).astype(x.dtype)


def _sum_outer_products(x: Array, y: Array) -> Array:
    """[..., K], [..., N] -> [K, N]. Only the operand with fewer channels is transposed."""
    if x.shape[-1] > y.shape[-1] > 1:
        return lax.optimization_barrier(_sum_outer_products(y, x)).T
    return matmul_float32(transpose_with_barrier(x), y.reshape(-1, y.shape[-1]))


def _matmul_backward(residuals: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, w = residuals
    return matmul_float32(dy, w, axis=1).astype(x.dtype), _sum_outer_products(x, dy).astype(w.dtype)


matmul.defvjp(lambda x, w: (matmul(x, w), (x, w)), _matmul_backward)
