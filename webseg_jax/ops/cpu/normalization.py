"""Per-channel scales, shifts and moments for CPUs, with every sum over positions as a matrix product."""

import jax
import jax.numpy as jnp
from jax import Array

from webseg_jax.ops.cpu.matmul import matmul_float32


def _sum_rows(x: Array, example_weights: Array | None = None) -> Array:
    """[B, ..., N] -> float32 [N]. Each of the B weights is 0 or 1. XLA's column reduction is much slower."""
    rows = x.reshape(-1, x.shape[-1])
    if example_weights is None:
        row_weights = jnp.ones(len(rows))
    else:
        row_weights = example_weights.repeat(len(rows) // len(example_weights))
    # With a single row, XLA would use a matrix-vector kernel that has no bf16 form.
    return matmul_float32(jnp.stack([row_weights] * 2).astype(x.dtype), rows)[0]


@jax.custom_vjp
def scale_and_shift(x: Array, scale: Array | None, shift: Array) -> Array:
    """x [..., N] * scale [N] + shift [N], in the dtype of `x`."""
    return ((x if scale is None else x * scale) + shift).astype(x.dtype)


def _scale_and_shift_backward(residuals: tuple[Array, Array | None], dy: Array) -> tuple[Array | None, ...]:
    x, scale = residuals
    if scale is None:
        return dy, None, _sum_rows(dy)
    return (dy * scale).astype(dy.dtype), _sum_rows(dy * x), _sum_rows(dy)


scale_and_shift.defvjp(
    lambda x, scale, shift: (scale_and_shift(x, scale, shift), (x, scale)), _scale_and_shift_backward
)


@jax.custom_vjp
def compute_moment_sums(x: Array, example_weights: Array) -> tuple[Array, Array]:
    """[B, H, W, N] -> the weighted sums of x and of x^2, each float32 [N]."""
    return _sum_rows(x, example_weights), _sum_rows(x * x, example_weights)


def _moment_sums_backward(
    residuals: tuple[Array, Array], gradients: tuple[Array, Array]
) -> tuple[Array, None]:
    x, example_weights = residuals
    dx = example_weights[:, None, None, None] * (gradients[0] + 2 * gradients[1] * x)
    return dx.astype(x.dtype), None


compute_moment_sums.defvjp(
    lambda *arguments: (compute_moment_sums(*arguments), arguments), _moment_sums_backward
)
