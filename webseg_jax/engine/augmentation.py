"""Resizing, flips and colour jitter on the device, for the inputs of a `SourceWindowReader`."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from data_prep.imaging.transforms import MEAN_COLOUR


def render_windows(window: dict[str, Array]) -> Array:
    """Returns the augmented images, uint8 [B, S, S, 3].

    The resampling is two matrix products, which TPUs run much faster than a gather.

    Args:
        window: `pixels` uint8 [B, H, W, 3], of which the top left `shape` [B, 2] is valid;
            `sample_positions` [B, 2, S] and `filter_widths` [B, 2], as in `SourceWindow`;
            and optionally `colour_matrix` [B, 3, 4].
    """
    row_weights, column_weights = (
        _compute_box_weights(
            window["sample_positions"][:, axis],
            window["filter_widths"][:, axis],
            window["shape"][:, axis],
            window["pixels"].shape[1 + axis],
        )
        for axis in (0, 1)
    )
    # After subtracting the padding colour, a position without weights has that colour.
    padding_colour = np.array(MEAN_COLOUR, np.float32)
    # With the channels before the columns, neither product needs a transposed copy of its operand.
    pixels = (window["pixels"] - padding_colour).swapaxes(2, 3)
    precision = jax.lax.Precision.HIGH  # TPUs would otherwise round the operands to bfloat16.
    pixels = jnp.einsum("byh,bhcw->bycw", row_weights, pixels, precision=precision)
    pixels = jnp.einsum("bycw,bxw->bycx", pixels, column_weights, precision=precision)
    pixels = pixels.swapaxes(2, 3) + padding_colour
    if "colour_matrix" in window:
        matrix = window["colour_matrix"][:, None, None]
        pixels = sum(
            (matrix[..., channel] * pixels[..., channel, None] for channel in range(3)), matrix[..., 3]
        )
    return jnp.round(pixels).clip(0, 255).astype(jnp.uint8)


def _compute_box_weights(positions: Array, widths: Array, valid_lengths: Array, length: int) -> Array:
    """Returns [B, S, length]: the fraction of each box filter that lies in each valid source pixel."""
    edges = jnp.arange(length, dtype=jnp.float32)
    centres = positions[..., None]
    widths = widths[:, None, None]
    overlaps = jnp.minimum(centres + widths / 2, edges + 1) - jnp.maximum(centres - widths / 2, edges)
    return jnp.where((overlaps > 0) & (edges < valid_lengths[:, None, None]), overlaps / widths, 0)
