"""Pixel-adaptive mask refinement (Araslanov and Roth 2020), with WILSON's parameters."""

import itertools

import jax
import jax.numpy as jnp
from jax import Array

DILATIONS = (1, 2, 4, 8, 12)
_NEIGHBOUR_OFFSETS = [
    (dy * dilation, dx * dilation)
    for dilation in DILATIONS
    for dy, dx in itertools.product((-1, 0, 1), repeat=2)
    if dy or dx
]


def resize_align_corners(images: Array, shape: tuple[int, ...]) -> Array:
    """[B, H, W, 3] -> float32 [B, *shape, 3]: bilinear with aligned corners, without antialiasing."""
    for axis, length in zip((1, 2), shape, strict=True):
        coordinates = jnp.linspace(0, images.shape[axis] - 1, length)
        lower_indices = coordinates.astype(int)
        fractions = jnp.expand_dims(coordinates % 1, range(1, 4 - axis))
        lower, upper = (
            images.take(indices, axis, mode="clip").astype(jnp.float32)
            for indices in (lower_indices, lower_indices + 1)
        )
        images = lower + fractions * (upper - lower)
    return images


def _extract_neighbours(x: Array) -> list[Array]:
    """[B, C, h, w] -> one shifted copy per neighbour offset, with coordinates clamped at the border."""
    radius = max(DILATIONS)
    height, width = x.shape[2:]
    padded = jnp.pad(x, [(0, 0), (0, 0), (radius, radius), (radius, radius)], "edge")
    return [
        padded[..., radius + dy : radius + dy + height, radius + dx : radius + dx + width]
        for dy, dx in _NEIGHBOUR_OFFSETS
    ]


def refine_masks(image: Array, masks: Array, iterations: int = 10) -> Array:
    """Image [B, h, w, 3], masks [B, h, w, C] -> masks after `iterations` weighted averages over neighbours.

    A neighbour's weight is softmax(-mean_rgb(|colour difference| / (0.1 local standard deviation))).
    """
    image = jnp.moveaxis(image, -1, 1)
    differences = jnp.stack(_extract_neighbours(image)) - image
    # The centre pixel counts once per dilation, and its difference is 0.
    sample_count = len(_NEIGHBOUR_OFFSETS) + len(DILATIONS)
    variance = ((differences**2).sum(0) - differences.sum(0) ** 2 / sample_count) / (sample_count - 1)
    distances = jnp.abs(differences) / (1e-8 + 0.1 * jnp.sqrt(jnp.maximum(variance, 0)))
    affinity = jax.nn.softmax(-distances.mean(2, keepdims=True), 0)

    def average_neighbours(_: Array, x: Array) -> Array:
        terms = (weight * shifted for weight, shifted in zip(affinity, _extract_neighbours(x), strict=True))
        return sum(terms, 0 * x)

    refined = jax.lax.fori_loop(0, iterations, average_neighbours, jnp.moveaxis(masks, -1, 1))
    return jnp.moveaxis(refined, 1, -1)
