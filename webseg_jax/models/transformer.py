"""The pre-norm transformer encoder that the vision and text models share."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from webseg_jax.models.layers import TORCH_KERNEL_INIT, Dense
from webseg_jax.ops.attention import attention
from webseg_jax.ops.gelu import gelu

# Uniform values are several times faster to generate than truncated normal ones.
_Dense = functools.partial(Dense, kernel_init=TORCH_KERNEL_INIT)


def create_layer_norm(epsilon: float, name: str) -> nn.LayerNorm:
    # XLA compiles the two-pass variance to one GPU kernel, and the one-pass variance to two.
    return nn.LayerNorm(epsilon=epsilon, use_fast_variance=False, name=name)


class BlockOutputs(NamedTuple):
    """XLA removes the computation of the fields that a caller does not use."""

    tokens: Array  # [B, N, D]
    first_token_logits: Array  # [B, N, heads]: the attention logits of the first token.
    projected_values: Array  # [B, N, D]: the attention's output if each token attended only to itself.


class EncoderBlock(nn.Module):
    """x += gain1 * Attention(norm1(x)); x += gain2 * MLP(norm2(x)). The gains are LayerScale's.

    The matrix products run in `dtype`. The residual stream `x` stays in float32, because it has outliers
    that are much larger than the updates.
    """

    dtype: jnp.dtype
    head_width: int
    norm_epsilon: float
    use_layer_scale: bool = False
    is_causal: bool = False

    @nn.compact
    def __call__(self, tokens: Array) -> BlockOutputs:
        batch_size, token_count, width = tokens.shape
        # With a reshape after a product, XLA does not fuse the bias and the GELU into the product.
        x = tokens.reshape(-1, width)

        y = create_layer_norm(self.norm_epsilon, "norm1")(x).astype(self.dtype)
        # Without the barrier XLA merges the three products, and then needs three copies to split the result.
        projection_inputs = jax.lax.optimization_barrier({"query": y, "key": y, "value": y})
        query, key, value = (
            _Dense(width, name=name)(projection_inputs[name]).reshape(
                batch_size, token_count, -1, self.head_width
            )
            for name in ("query", "key", "value")
        )
        first_token_logits = (query[:, :1].astype(jnp.float32) * key).sum(-1) * self.head_width**-0.5
        y = attention(query, key, value, self.is_causal).reshape(x.shape)
        output_projection = _Dense(width, name="out")
        x += self._apply_layer_scale("gain1", output_projection(y))

        y = create_layer_norm(self.norm_epsilon, "norm2")(x).astype(self.dtype)
        y = gelu(_Dense(4 * width, name="fc1")(y))
        x += self._apply_layer_scale("gain2", _Dense(width, name="fc2")(y))
        return BlockOutputs(
            x.reshape(tokens.shape), first_token_logits, output_projection(value.reshape(tokens.shape))
        )

    def _apply_layer_scale(self, name: str, y: Array) -> Array:
        return self.param(name, nn.initializers.ones, y.shape[-1:]) * y if self.use_layer_scale else y


def apply_encoder_blocks(
    parent: nn.Module, block: EncoderBlock, tokens: Array, depth: int, remat: bool = False
) -> BlockOutputs:
    """Applies `block` `depth` times, and returns the outputs of the last application.

    `block` must be unbound (`parent=None`). Its parameters are stored in `parent` as "block0", "block1" and
    so on. Unlike `depth` submodules, the block is traced once. With `remat`, the backward pass recomputes
    each block from its input.
    """

    def initialize_parameters() -> Any:
        return _initialize_block(block, parent.make_rng("params"), tokens.shape[-1])

    apply_block = jax.checkpoint(_apply_block, static_argnums=(0,)) if remat else _apply_block
    for index in range(depth):
        parameters = parent.variable("params", f"block{index}", initialize_parameters).value
        outputs = apply_block(block, parameters, tokens)
        tokens = outputs.tokens
    return outputs


@functools.partial(jax.jit, static_argnums=(0, 2))
def _initialize_block(block: EncoderBlock, key: Array, width: int) -> Any:
    return block.lazy_init(key, jax.ShapeDtypeStruct((1, 1, width), jnp.float32))["params"]


@functools.partial(jax.jit, static_argnums=0)
def _apply_block(block: EncoderBlock, parameters: Any, tokens: Array) -> Any:
    return block.apply({"params": parameters}, tokens)
