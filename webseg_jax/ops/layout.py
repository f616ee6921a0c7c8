"""Rearrangements of arrays that move values without arithmetic."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def apply_bitcast(rearrange: Callable[..., Any], *arrays: Array) -> Any:
    """Calls `rearrange` on the arrays' bits as integers: XLA's CPU backend would convert bf16 to float32."""
    dtype = arrays[0].dtype
    results = rearrange(*(lax.bitcast_convert_type(x, f"uint{8 * dtype.itemsize}") for x in arrays))
    return jax.tree.map(lambda bits: lax.bitcast_convert_type(bits, dtype), results)


def interleave_blocks(blocks: list[Array], y_axis: int, x_axis: int) -> Array:
    """Stacks n x n `blocks`, in row-major order, on a new `x_axis` and then on a new `y_axis`."""
    size = math.isqrt(len(blocks))

    def stack_blocks(*bits: Array) -> Array:
        rows = [jnp.stack(bits[start : start + size], x_axis) for start in range(0, len(bits), size)]
        return jnp.stack(rows, y_axis)

    return apply_bitcast(stack_blocks, *blocks)
