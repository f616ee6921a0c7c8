"""Bilateral filtering from dense products and static windows, for TPUs.

The image is divided into square tiles, and each tile's pixels are clustered by colour. Values are summed per
cluster, exchanged between the clusters of nearby tiles with the Gaussian of their centroids' distance,
and read back by each cluster's pixels. There is no scatter, gather or data-dependent loop.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

_TILE_SIZE_IN_SIGMAS = 0.6
_WINDOW_RADIUS_IN_SIGMAS = 2.4
_MAX_CLUSTERS_PER_TILE = 64
# Centroids are sparser in colour space than pixels, so they need a wider kernel to reach each other.
_ADDED_COLOUR_VARIANCE = 11.25  # Widens sigma_rgb=3 to 4.5, and hardly changes a large one.


class Clusters(NamedTuple):
    """M clusters in each of Y x X tiles of P pixels."""

    assignments: Array  # int32 [Y, X, P]: each pixel's cluster within its tile.
    affinities: Array  # [Y, X, M, window_tile_count * M]: the kernel to the clusters in the window.
    tile_size: int
    window_radii: tuple[int, int]  # In tiles.


def build_clusters(image: Array, is_valid: Array, sigma_xy: float, sigma_rgb: float) -> Clusters:
    """Clusters the pixels of a uint8 `image` [H, W, 3] where `is_valid` [H, W]."""
    tile_size = 2 ** max(round(math.log2(min(_TILE_SIZE_IN_SIGMAS * sigma_xy, max(is_valid.shape)))), 0)
    # As many clusters as a tile has rows: the affinities then have a constant size per pixel.
    cluster_count = min(tile_size, _MAX_CLUSTERS_PER_TILE)
    colours = _split_into_tiles(jnp.moveaxis(image, -1, 0).astype(jnp.float32), tile_size)
    positions = _split_into_tiles(jnp.indices(is_valid.shape, jnp.float32), tile_size)
    weights = _split_into_tiles(is_valid[None].astype(jnp.float32), tile_size)
    colour_sigma = math.sqrt(sigma_rgb**2 + _ADDED_COLOUR_VARIANCE)
    features = jnp.concatenate([colours / colour_sigma, positions / sigma_xy])
    homogeneous_features = jnp.concatenate([weights, weights * features])

    def compute_centroids(assignments: Array) -> Array:
        one_hot = jax.nn.one_hot(assignments, cluster_count, axis=-2)
        sums = jnp.einsum("fyxp,yxmp->fyxm", homogeneous_features, one_hot, precision="highest")
        return sums[1:] / jnp.maximum(sums[:1], 1)

    assignments = _assign_to_farthest_points(features, weights[0], cluster_count)
    # One k-means iteration refines the assignments.
    assignments = _compute_squared_distances(compute_centroids(assignments), features).argmin(-2)
    centroids = compute_centroids(assignments)
    radius = round(_WINDOW_RADIUS_IN_SIGMAS * sigma_xy / tile_size)
    window_radii = min(radius, assignments.shape[0] - 1), min(radius, assignments.shape[1] - 1)
    # An empty cluster, like one outside the image, sums to zero, so its centroid does not matter.
    distances = _compute_squared_distances(centroids, _extract_windows(centroids, window_radii))
    # A TPU's matrix unit rounds its operands to bfloat16 in any case.
    affinities = jnp.exp(-0.5 * distances).astype(jnp.bfloat16)
    return Clusters(assignments, affinities, tile_size, window_radii)


def apply_gaussian_filter(clusters: Clusters, values: Array) -> Array:
    """Maps [K, H, W] to sum_j exp(-|f_i - f_j|^2 / 2) values_j, with each pixel's centroid as f."""
    one_hot = jax.nn.one_hot(clusters.assignments, clusters.affinities.shape[2], axis=-2)
    sums = jnp.einsum("kyxp,yxmp->kyxm", _split_into_tiles(values, clusters.tile_size), one_hot)
    window_sums = _extract_windows(sums, clusters.window_radii)
    messages = jnp.einsum("kyxn,yxmn->kyxm", window_sums, clusters.affinities)
    tiles = jnp.einsum("kyxm,yxmp->kyxp", messages, one_hot)
    return _merge_tiles(tiles, clusters.tile_size)[:, : values.shape[1], : values.shape[2]]


def _assign_to_farthest_points(features: Array, weights: Array, cluster_count: int) -> Array:
    """Returns [Y, X, P]: each pixel's nearest seed, with seeds from farthest-point sampling."""

    def add_seed(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        assignments, min_distances = state
        is_seed = jax.nn.one_hot(jnp.argmax(min_distances * weights, -1), features.shape[-1])
        seed_features = jnp.sum(features * is_seed, -1, keepdims=True)
        distances = _compute_squared_distances(seed_features, features).squeeze(-2)
        return jnp.where(distances < min_distances, index, assignments), jnp.minimum(distances, min_distances)

    initial_state = jnp.zeros(weights.shape, jnp.int32), jnp.full_like(weights, jnp.finfo(jnp.float32).max)
    return lax.fori_loop(0, cluster_count, add_seed, initial_state)[0]


def _compute_squared_distances(first: Array, second: Array) -> Array:
    """[F, ..., M] and [F, ..., N] -> [..., M, N]. A matrix product would lose them to rounding."""
    differences = (a[..., :, None] - b[..., None, :] for a, b in zip(first, second, strict=True))
    return sum(map(jnp.square, differences), jnp.zeros(()))


def _split_into_tiles(planes: Array, tile_size: int) -> Array:
    """[K, H, W] -> [K, Y, X, tile_size^2], padded with zeros."""
    padded = jnp.pad(planes, [(0, 0), *((0, -size % tile_size) for size in planes.shape[1:])])
    y_count, x_count = (size // tile_size for size in padded.shape[1:])
    tiles = padded.reshape(-1, y_count, tile_size, x_count, tile_size).swapaxes(2, 3)
    return tiles.reshape(-1, y_count, x_count, tile_size**2)


def _merge_tiles(tiles: Array, tile_size: int) -> Array:
    """[K, Y, X, tile_size^2] -> [K, Y * tile_size, X * tile_size]."""
    planes = tiles.reshape(*tiles.shape[:3], tile_size, tile_size).swapaxes(2, 3)
    return planes.reshape(len(tiles), tiles.shape[1] * tile_size, -1)


def _extract_windows(array: Array, radii: tuple[int, int]) -> Array:
    """[K, Y, X, M] -> [K, Y, X, window_tile_count * M]: the zero-padded window around each tile."""
    windows = jnp.pad(array, [(0, 0), *((radius, radius) for radius in radii), (0, 0)])
    for axis, radius in enumerate(radii, 1):
        size = array.shape[axis]
        shifts = [lax.slice_in_dim(windows, i, i + size, axis=axis) for i in range(2 * radius + 1)]
        windows = jnp.concatenate(shifts, -1)
    return windows
