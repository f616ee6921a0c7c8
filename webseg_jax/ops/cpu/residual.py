"""A fusion boundary for chains of residual blocks."""

import jax
import jax.numpy as jnp
from jax import Array

from webseg_jax.ops.fusion import materialize
from webseg_jax.ops.platform import get_kernel_platform


def bound_fusion(x: Array) -> Array:
    """Returns `x`. On a CPU in float32, `x` and its gradient are written to memory.

    Otherwise XLA recomputes all earlier residual sums of a stage inside each block, so that run time and
    compile time grow with the square of the depth. It does not do so in bf16.
    """
    return _materialize_with_gradient(x) if get_kernel_platform() == "cpu" and x.dtype == jnp.float32 else x


@jax.custom_vjp
def _materialize_with_gradient(x: Array) -> Array:
    return materialize(lambda: x)


_materialize_with_gradient.defvjp(
    lambda x: (_materialize_with_gradient(x), None), lambda _, dy: (materialize(lambda: dy),)
)
