"""An exponential that neither overflows nor underflows."""

import math

import jax.numpy as jnp
from jax import Array, lax

from webseg_jax.ops.platform import get_kernel_platform

_MAX_EXPONENT = 75.0
_MANTISSA_BIT_COUNT = 23
# Adding this to a small float32 rounds it to an integer, which the sum holds in its lowest bits.
_ROUNDING_BIAS = 1.5 * 2**_MANTISSA_BIT_COUNT
_TAYLOR_COEFFICIENTS = [math.log(2) ** power / math.factorial(power) for power in range(6)]  # Of 2^x.


def exp_clipped(x: Array) -> Array:
    """Returns exp(clip(x, -75, 75)) for float32 `x`, with a relative error below 1e-5."""
    x = jnp.clip(x, -_MAX_EXPONENT, _MAX_EXPONENT)
    if get_kernel_platform() != "cpu":
        return jnp.exp(x)
    # exp(x) = 2^n 2^f with an integer n and |f| <= 1/2. This has half the instructions of XLA's exp.
    exponent = x * math.log2(math.e)
    integer_part = (exponent + _ROUNDING_BIAS).view(jnp.int32) - jnp.float32(_ROUNDING_BIAS).view(jnp.int32)
    fraction = exponent - integer_part
    power = jnp.float32(_TAYLOR_COEFFICIENTS[-1])
    for coefficient in reversed(_TAYLOR_COEFFICIENTS[:-1]):
        power = power * fraction + coefficient
    return lax.bitcast_convert_type(
        power.view(jnp.int32) + (integer_part << _MANTISSA_BIT_COUNT), jnp.float32
    )
