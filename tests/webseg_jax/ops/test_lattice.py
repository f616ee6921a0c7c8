import jax
import numpy as np
import pytest

from webseg_jax.ops import lattice

POINT_COUNT = 40_000  # Enough for the CPU's filter to have two branches.


@jax.jit
def filter_in_both_orders(features, dither, is_valid, values):
    vertices = lattice.build_lattice(list(features), dither, is_valid)
    renumbered = lattice.renumber_by_first_point(vertices)
    return vertices, [lattice.apply_gaussian_filter(order, values) for order in (vertices, renumbered)]


def compute_expected_filter(vertices, values):
    capacity = vertices.neighbour_indices.shape[-1]
    rows = np.zeros((capacity + 1, values.shape[1]))
    np.add.at(rows, vertices.splat_indices, values)
    for forward, backward in vertices.neighbour_indices:
        rows = rows[:capacity] + (rows[forward] + rows[backward]) / 2
    return rows[vertices.slice_indices].sum(0)


@pytest.mark.parametrize(("extent", "branch_index"), [(20, 0), (60, 1)])
def test_filter_matches_numpy_in_each_branch_and_vertex_order(extent, branch_index):
    generator = np.random.default_rng(0)
    features = generator.uniform(0, extent, (3, POINT_COUNT)).astype(np.float32)
    dither, validity, *columns = generator.random((4, POINT_COUNT), np.float32)
    values = np.stack(columns, 1)
    vertices, results = jax.device_get(filter_in_both_orders(features, dither, validity < 0.9, values))
    assert vertices.row_count // lattice._MIN_BRANCH_ROW_STEP == branch_index
    for actual in results:
        np.testing.assert_allclose(actual, compute_expected_filter(vertices, values), rtol=1e-4, atol=1e-3)
