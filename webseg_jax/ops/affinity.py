"""Propagates values between the positions of an image that have similar features."""

import jax
import jax.numpy as jnp
from jax import Array


def propagate_by_affinity(features: Array, values: Array, temperature: float, step_count: int = 1) -> Array:
    """Returns A^step_count values, with A = softmax(cosine / temperature) over each row.

    `features` is [B, h, w, D], and `values` and the result are [B, h, w, C].
    """
    tokens = features.reshape(len(features), -1, features.shape[-1]).astype(jnp.float32)
    unit_tokens = (tokens * jax.lax.rsqrt((tokens**2).sum(-1, keepdims=True) + 1e-12)).astype(features.dtype)
    cosines = jnp.einsum("bnd,bmd->bnm", unit_tokens, unit_tokens, preferred_element_type=jnp.float32)
    affinity = jax.nn.softmax(cosines / temperature)
    flat_values = values.reshape(len(values), -1, values.shape[-1])
    for _ in range(step_count):
        flat_values = affinity @ flat_values
    return flat_values.reshape(values.shape)
