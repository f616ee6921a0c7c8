"""Control over kernel fusion in XLA's CPU compiler."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from webseg_jax.ops.platform import get_kernel_platform


def materialize(function: Callable[[], Array]) -> Array:
    """Returns `function()`. On a CPU, the arrays that it reads and returns are written to memory.

    The CPU compiler recomputes a fused producer for every element that its consumer reads, which multiplies
    the work of a stencil or a gather. The other compilers have cost models that avoid this.
    """
    if get_kernel_platform() != "cpu":
        return function()
    jitted = jax.jit(function)  # Traced once for both branches.
    # The CPU compiler removes barriers before it fuses, but does not fuse across a conditional.
    return lax.cond(lax.optimization_barrier(True), jitted, lambda: jnp.zeros_like(jitted.eval_shape()))
