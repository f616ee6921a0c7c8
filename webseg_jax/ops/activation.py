"""ReLU in a form that XLA fuses into the preceding convolution or product."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from webseg_jax.ops.platform import is_accelerator_kernel_target


def relu(x: Array) -> Array:
    """max(x, 0), with a gradient of 0 at 0."""
    return epilogue_relu(x) if is_accelerator_kernel_target() else jax.nn.relu(x)


@jax.custom_jvp
def epilogue_relu(x: Array) -> Array:
    """ReLU whose gradient reads its output, which the next layer saves anyway.

    `jax.nn.relu` reads its input instead. That second use of the input prevents the fusion of bias, residual
    and ReLU into a cuDNN convolution or a cuBLAS product.
    """
    return jnp.maximum(x, 0)


@epilogue_relu.defjvp
def _compute_relu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y = epilogue_relu(*primals)
    # XLA would simplify `y > 0` to `x > 0`, which restores the second use.
    return y, lax.select(y == 0, jnp.zeros_like(y), tangents[0])
