"""The GELU activation."""

import jax
import jax.numpy as jnp
from jax import Array

from webseg_jax.ops.platform import get_kernel_platform


def gelu(x: Array) -> Array:
    """Returns x * (1 + erf(x / sqrt(2))) / 2, in the dtype of `x`."""
    if get_kernel_platform() == "cuda" and x.dtype != jnp.float32:
        # XLA fuses only the tanh approximation into the preceding matrix product. Its error is below 5e-4,
        # which is the rounding error of float16 at 1.
        return jax.nn.gelu(x, approximate=True)
    # jax.nn.gelu computes erfc, which takes twice as long on a CPU.
    x_float32 = x.astype(jnp.float32)
    return (0.5 * x_float32 * (1 + jax.lax.erf(x_float32 * 0.5**0.5))).astype(x.dtype)
