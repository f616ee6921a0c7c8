"""Gaussian filtering in d dimensions on the permutohedral lattice (Adams, Baek and Davis 2010).

The published filter splats each point onto the d + 1 vertices of its simplex, blurs the occupied vertices
along each lattice axis, and slices: each point reads its vertices. Here the vertices are sampled with
their barycentric weights as probabilities. A point is splatted onto one sample and reads three, which is
the same filter in expectation, with a fraction of the memory traffic.

All shapes are static: a lattice of N points has a capacity of just over N vertex rows. Row 0 is the null
vertex, which represents every absent neighbour and holds zero.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from webseg_jax.ops.fusion import materialize
from webseg_jax.ops.platform import get_kernel_platform

_SAMPLE_COUNT = 3
# A vertex's key is a random linear form of its coordinates, modulo 2^32. A neighbour's key is then one
# addition away, and only a few of an image's 10^5 vertices collide.
_KEY_COEFFICIENTS = np.random.RandomState(0).randint(2**32, size=16, dtype=np.uint32) | 1
# One multiplicative hash per table. A key that loses its slot in one table is inserted into the next.
_HASH_MULTIPLIERS = (np.uint32(0x9E3779B1), np.uint32(0x85EBCA6B))
_MIN_TABLE_SIZE = 2**16
_BISECTION_STEP_COUNT = 5
# On a CPU, the neighbour search visits only the occupied rows, in blocks of this size.
_BLOCK_ROW_COUNT = 4096
# On a CPU, the filter is compiled for several row counts, and runs the smallest that suffices.
_MAX_BRANCH_COUNT = 4
_MIN_BRANCH_ROW_STEP = 2**15
# float32 represents every multiple of this up to 128, which exceeds a vertex's sum of normalized values.
_SPLAT_RESOLUTION = 2.0**-17
_DROP_OUT_OF_RANGE: dict[str, Any] = {"mode": "drop", "wrap_negative_indices": False}


class Lattice(NamedTuple):
    """The vertices of N points."""

    splat_indices: Array  # int32 [N]: the vertex that each point is added to; out of range if it is invalid.
    slice_indices: Array  # int32 [_SAMPLE_COUNT, N]: the vertices to read. Sample 0 replaces a dropped one.
    neighbour_indices: Array  # int32 [d + 1, 2, capacity]: each vertex's two neighbours on each axis.
    row_count: Array  # The number of occupied rows, including the null vertex.
    # If the splat and slice indices number the vertices differently from `neighbour_indices`, these int32
    # [capacity] gather the rows before and after the blur.
    blur_order: Array | None = None
    slice_order: Array | None = None


def build_lattice(features: list[Array], dither: Array, is_valid: Array) -> Lattice:
    """Builds the lattice of the points where `is_valid` [N], from d `features` [N] in units of sigma.

    `dither` [N] is evenly distributed over [0, 1) and selects the samples.
    """
    capacity = (len(is_valid) // _BLOCK_ROW_COUNT + 1) * _BLOCK_ROW_COUNT
    # One step along every axis is the zero vector, so the keys of the d + 1 steps sum to zero.
    axis_keys = _KEY_COEFFICIENTS[: len(features)]
    axis_keys = np.append(axis_keys, -axis_keys.sum(dtype=np.uint32, keepdims=True))
    keys = materialize(lambda: _sample_vertex_keys(features, dither, axis_keys))
    first_table_size = max(2 ** len(keys).bit_length(), _MIN_TABLE_SIZE)
    table_sizes = [first_table_size, first_table_size // 4]
    slots, first_indices = _insert_keys(keys, jnp.tile(is_valid, _SAMPLE_COUNT), table_sizes)

    is_kept = first_indices < _find_index_limit(first_indices, len(is_valid), capacity)
    # Vertices are numbered in slot order. The hash is linear, so on each axis the neighbours of consecutive
    # vertices are consecutive too, and the blur reads memory sequentially.
    running_counts = jnp.cumsum(is_kept, dtype=jnp.int32)
    vertex_table = materialize(lambda: jnp.where(is_kept, running_counts, 0))
    row_count = running_counts[-1] + 1
    samples = vertex_table.at[slots].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    scatter_indices = jnp.where(samples > 0, samples, capacity)
    vertex_keys = jnp.zeros(capacity, jnp.uint32).at[scatter_indices].set(keys, **_DROP_OUT_OF_RANGE)
    samples = samples.reshape(_SAMPLE_COUNT, -1)
    return Lattice(
        splat_indices=scatter_indices[: len(is_valid)],
        slice_indices=materialize(lambda: jnp.where(samples > 0, samples, samples[0])),
        neighbour_indices=_find_neighbours(vertex_keys, row_count, axis_keys, vertex_table, table_sizes),
        row_count=row_count,
    )


def renumber_by_first_point(lattice: Lattice) -> Lattice:
    """Returns an equivalent lattice that splats and slices in the order of each vertex's first point.

    Adjacent points then use adjacent rows. For long rows, that saves more cache misses than it adds.
    """
    capacity = lattice.neighbour_indices.shape[-1]
    samples = lattice.slice_indices.T.ravel()
    indices = jnp.arange(len(samples), dtype=jnp.int32)
    first_indices = jnp.full(capacity, len(samples), jnp.int32).at[samples].min(indices, **_DROP_OUT_OF_RANGE)
    is_first = materialize(lambda: (samples > 0) & (_gather_rows(first_indices, samples) == indices))
    ranks = jnp.cumsum(is_first, dtype=jnp.int32).take(first_indices, mode="clip")
    old_rows = jnp.arange(capacity, dtype=jnp.int32)
    is_occupied = (old_rows > 0) & (old_rows < lattice.row_count)
    new_rows = materialize(lambda: jnp.where(is_occupied, ranks, old_rows))
    return lattice._replace(
        splat_indices=materialize(lambda: new_rows.take(lattice.splat_indices, fill_value=capacity)),
        slice_indices=materialize(lambda: _gather_rows(new_rows, lattice.slice_indices)),
        blur_order=new_rows,
        slice_order=jnp.zeros_like(old_rows).at[new_rows].set(old_rows, **_DROP_OUT_OF_RANGE),
    )


def apply_gaussian_filter(lattice: Lattice, values: Array) -> Array:
    """Maps [N, K] to sum_j exp(-|f_i - f_j|^2 / 2) values_j, approximately and up to a constant factor."""
    capacity = lattice.neighbour_indices.shape[-1]
    if get_kernel_platform() != "cpu":
        # A GPU's atomic additions have no fixed order. Sums of rounded values are exact in any order.
        return _filter_rows(capacity, lattice, jnp.round(values / _SPLAT_RESOLUTION) * _SPLAT_RESOLUTION)
    if values.shape[1] == 1:  # One column is too little work to repay the compilation of several branches.
        return _filter_rows(capacity, lattice, values)
    # XLA divides an operation among the cores only if its shape is static, so each branch has its row count.
    step = max(capacity // _MAX_BRANCH_COUNT, _MIN_BRANCH_ROW_STEP)
    branches = [functools.partial(_filter_rows, count) for count in (*range(step, capacity, step), capacity)]
    return lax.switch((lattice.row_count - 1) // step, branches, lattice, values)


def _filter_rows(row_count: int, lattice: Lattice, values: Array) -> Array:
    """Splats, blurs and slices on the first `row_count` rows, which must include all occupied ones."""

    def blur_axis(rows: Array, axis: int) -> Array:
        def compute_rows() -> Array:
            forward, backward = (lattice.neighbour_indices[axis, side, :row_count] for side in range(2))
            return rows + 0.5 * (_gather_rows(rows, forward) + _gather_rows(rows, backward))

        return lax.optimization_barrier(materialize(compute_rows))  # The barrier has that effect on a GPU.

    def permute_rows(rows: Array, indices: Array | None) -> Array:
        return rows if indices is None else materialize(lambda: _gather_rows(rows, indices[:row_count]))

    rows = jnp.zeros((row_count, values.shape[1]), values.dtype)
    rows = rows.at[lattice.splat_indices].add(values, **_DROP_OUT_OF_RANGE)
    rows = permute_rows(rows, lattice.blur_order)
    rows = functools.reduce(blur_axis, range(len(lattice.neighbour_indices)), rows)
    rows = permute_rows(rows, lattice.slice_order)
    return functools.reduce(jnp.add, (_gather_rows(rows, indices) for indices in lattice.slice_indices))


def _sample_vertex_keys(features: list[Array], dither: Array, axis_keys: np.ndarray) -> Array:
    """Returns uint32 [_SAMPLE_COUNT * N]: the keys of the sampled vertices of each point's simplex."""
    scaled = [f * np.float32((2 / 3 / ((i + 1) * (i + 2))) ** 0.5) for i, f in enumerate(features)]
    elevated = [sum(scaled[i:]) - i * scaled[i - 1] for i in range(len(features) + 1)]
    # Flooring all coordinates after one shared uniform shift selects a vertex by its barycentric weight.
    shifts = dither + np.arange(_SAMPLE_COUNT)[:, None] / _SAMPLE_COUNT
    coordinates = (jnp.floor(x + shifts).astype(jnp.int32).view(jnp.uint32) for x in elevated)
    return sum(map(jnp.multiply, coordinates, axis_keys), jnp.uint32(0)).ravel()


def _insert_keys(keys: Array, is_valid: Array, table_sizes: list[int]) -> tuple[Array, Array]:
    """Inserts the valid keys into consecutive hash tables. In a collision, the earlier key gets the slot.

    Returns each key's slot, which is out of range if it has none, and for each slot the index of its key's
    first occurrence, which is `len(keys)` if it is empty.
    """
    indices = jnp.arange(len(keys), dtype=jnp.int32)
    slots = jnp.full(len(keys), sum(table_sizes), jnp.int32)
    is_pending = is_valid
    tables: list[Array] = []
    for multiplier, size in zip(_HASH_MULTIPLIERS, table_sizes, strict=True):
        hashes = jnp.where(is_pending, _hash_keys(keys, multiplier, size), size)
        table = jnp.full(size, len(keys), jnp.int32).at[hashes].min(indices, **_DROP_OUT_OF_RANGE)
        winner_indices = jnp.minimum(_gather_rows(table, hashes & (size - 1)), len(keys) - 1)
        is_inserted = is_pending & (_gather_rows(keys, winner_indices) == keys)
        slots = jnp.where(is_inserted, hashes + sum(map(len, tables)), slots)
        is_pending &= ~is_inserted
        tables.append(table)
    return slots, jnp.concatenate(tables)


def _find_index_limit(first_indices: Array, point_count: int, capacity: int) -> Array:
    """Returns a limit on `first_indices` below which there are fewer than `capacity` vertices, by bisection.

    It drops vertices only in a highly textured image, and never those of sample 0, which is splatted.
    """
    limit = jnp.int32(point_count)
    key_count = _SAMPLE_COUNT * point_count
    for step in range(_BISECTION_STEP_COUNT):
        candidate = jnp.minimum(limit + ((key_count - point_count) >> step), key_count)
        limit = jnp.where(jnp.sum(first_indices < candidate) < capacity, candidate, limit)
    return limit


def _find_neighbours(
    vertex_keys: Array, row_count: Array, axis_keys: np.ndarray, vertex_table: Array, table_sizes: list[int]
) -> Array:
    """Returns int32 [d + 1, 2, capacity]: each vertex's two neighbours on each axis, or the null vertex."""
    key_offsets = np.stack([axis_keys, -axis_keys], 1)[..., None]

    def find_block(start: Array | int, size: int) -> Array:
        queries = lax.dynamic_slice_in_dim(vertex_keys, start, size) + key_offsets
        indices = jnp.zeros(queries.shape, jnp.int32)
        for level, multiplier in enumerate(_HASH_MULTIPLIERS):
            slots = sum(table_sizes[:level]) + _hash_keys(queries, multiplier, table_sizes[level])
            candidates = _gather_rows(vertex_table, slots)
            is_match = _gather_rows(vertex_keys, candidates) == queries
            indices = jnp.maximum(indices, jnp.where(is_match, candidates, 0))
        rows = start + jnp.arange(size)
        return jnp.where((rows > 0) & (rows < row_count), indices, 0)

    if get_kernel_platform() != "cpu":
        # On a GPU, a loop with a data-dependent trip count synchronizes with the host on every trip.
        return lax.optimization_barrier(find_block(0, len(vertex_keys)))

    def write_block(index: Array, output: Array) -> Array:
        start = index * _BLOCK_ROW_COUNT
        return lax.dynamic_update_slice_in_dim(output, find_block(start, _BLOCK_ROW_COUNT), start, axis=2)

    output = jnp.zeros((len(axis_keys), 2, len(vertex_keys)), jnp.int32)
    return lax.fori_loop(0, -(-row_count // _BLOCK_ROW_COUNT), write_block, output)


def _hash_keys(keys: Array, multiplier: np.uint32, table_size: int) -> Array:
    """Returns the slots of `keys`, for a `table_size` that is a power of two."""
    return ((keys * multiplier) >> (33 - table_size.bit_length())).astype(jnp.int32)


def _gather_rows(array: Array, indices: Array) -> Array:
    return array.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)
