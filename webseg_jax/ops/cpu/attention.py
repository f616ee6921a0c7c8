"""Attention for XLA's CPU backend."""

import jax
import jax.numpy as jnp
from jax import Array


def attention_by_head(query: Array, key: Array, value: Array) -> Array:
    """Computes attention over [B, N, heads, D] one head at a time.

    The logits of one head fit in the CPU cache, and XLA selects its bfloat16 kernel only for products
    with three axes.
    """
    scaled_query = query * query.shape[-1] ** -0.5
    outputs = []
    for head_query, head_key, head_value in zip(
        *(jnp.unstack(x, axis=2) for x in (scaled_query, key, value)), strict=True
    ):
        logits = jnp.einsum("bqd,bkd->bqk", head_query, head_key, preferred_element_type=jnp.float32)
        weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(-1, keepdims=True)))
        weighted_sum = jnp.einsum(
            "bqk,bkd->bqd", weights.astype(value.dtype), head_value, preferred_element_type=jnp.float32
        )
        outputs.append(weighted_sum / weights.sum(-1, keepdims=True))
    return jnp.stack(outputs, 2).astype(value.dtype)
