"""Scaled dot-product self-attention: softmax(Q K^T / sqrt(D)) V, over arrays of shape [B, N, heads, D]."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from webseg_jax.ops.cpu.attention import attention_by_head
from webseg_jax.ops.platform import get_kernel_choices, get_kernel_platform, get_target

_TOKEN_ALIGNMENT = 16  # XLA copies the operands of a tensor-core product whose sizes are not aligned.
_MIN_CUDNN_CAPABILITY = (8, 0)
_MAX_CUDNN_HEAD_WIDTH = 128


def attention(query: Array, key: Array, value: Array, is_causal: bool = False) -> Array:
    """Computes attention with the target's kernel. If `is_causal`, token i attends to tokens 0 to i."""
    platform = get_kernel_platform()
    if is_causal:
        return masked_attention(query, key, value, np.tri(query.shape[1], dtype=bool))
    if platform == "cpu":
        return attention_by_head(query, key, value)
    if platform == "cuda" and get_kernel_choices().attention != "xla" and _cudnn_supports(query):
        return fused_attention(query, key, value)
    if platform in ("cuda", "rocm"):
        return aligned_attention(query, key, value)
    return masked_attention(query, key, value)


def masked_attention(query: Array, key: Array, value: Array, mask: np.ndarray | None = None) -> Array:
    """The reference form. `mask` broadcasts to [N, N], and is True where a query may attend to a key.

    `jax.nn.dot_product_attention` is not used, because it requests a bfloat16 algorithm that GPUs before
    Ampere cannot compile.
    """
    # float16 logits halve the largest buffer. bfloat16 has too few mantissa bits for that.
    logits_dtype = jnp.float16 if query.dtype == jnp.float16 else jnp.float32
    scaled_query = query * query.shape[-1] ** -0.5
    logits = jnp.einsum("bqhd,bkhd->bhqk", scaled_query, key, preferred_element_type=logits_dtype)
    if mask is not None:
        logits = jnp.where(mask, logits, -jnp.inf)
    weights = jax.nn.softmax(logits.astype(jnp.float32)).astype(value.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", weights, value)


def aligned_attention(query: Array, key: Array, value: Array) -> Array:
    """Pads the token axis to a multiple of `_TOKEN_ALIGNMENT`, and masks the padding keys."""
    token_count = query.shape[1]
    query, key, value = map(_pad_tokens, (query, key, value))
    return masked_attention(query, key, value, np.arange(key.shape[1]) < token_count)[:, :token_count]


@jax.custom_vjp
def fused_attention(query: Array, key: Array, value: Array) -> Array:
    """cuDNN's kernel, which does not store the logits."""
    return jax.nn.dot_product_attention(query, key, value, implementation="cudnn")


def _compute_padded_fused_attention(query: Array, key: Array, value: Array) -> Array:
    """The form that is differentiated: JAX rejects the gradient of cuDNN's kernel for an odd token count."""
    batch_size, token_count = query.shape[:2]
    return jax.nn.dot_product_attention(
        _pad_tokens(query),
        _pad_tokens(key),
        _pad_tokens(value),
        key_value_seq_lengths=jnp.full(batch_size, token_count, jnp.int32),
        implementation="cudnn",
    )[:, :token_count]


fused_attention.defvjp(
    lambda *inputs: jax.vjp(_compute_padded_fused_attention, *inputs),
    lambda pullback, cotangent: pullback(cotangent),
)


def _pad_tokens(x: Array) -> Array:
    return jnp.pad(x, ((0, 0), (0, -x.shape[1] % _TOKEN_ALIGNMENT), (0, 0), (0, 0)))


def _cudnn_supports(query: Array) -> bool:
    head_width = query.shape[-1]
    return (
        get_target().compute_capability >= _MIN_CUDNN_CAPABILITY
        and query.dtype in (jnp.bfloat16, jnp.float16)
        and head_width % 8 == 0
        and head_width <= _MAX_CUDNN_HEAD_WIDTH
    )
