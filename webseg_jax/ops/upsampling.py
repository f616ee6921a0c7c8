"""Bilinear resizing of logits to a mask's size."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from webseg_jax.ops.platform import is_accelerator_kernel_target


def resize_bilinear(x: Array, shape: tuple[int, ...]) -> Array:
    """[B, h, w, C] -> [B, *shape, C], with half-pixel centres."""
    batch_size, height, _, channel_count = x.shape
    factor, remainder = divmod(shape[0], height)
    if not is_accelerator_kernel_target() or remainder or factor == 1:
        return jax.image.resize(x, (batch_size, *shape, channel_count), "linear")
    # `jax.image.resize` is a matrix product, whose result is written to memory. As an elementwise sum of
    # three rows, the last pass is fused into the loss and its gradient instead.
    x = jax.image.resize(x, (batch_size, height, shape[1], channel_count), "linear")
    rows = jnp.concatenate([x[:, :1], x, x[:, -1:]], 1)[:, :, None]
    offsets = ((np.arange(factor, dtype=np.float32) + 0.5) / factor - 0.5)[:, None, None]
    y = (
        np.maximum(-offsets, 0) * rows[:, :-2]
        + (1 - np.abs(offsets)) * rows[:, 1:-1]
        + np.maximum(offsets, 0) * rows[:, 2:]
    )
    return y.reshape(batch_size, *shape, channel_count)
