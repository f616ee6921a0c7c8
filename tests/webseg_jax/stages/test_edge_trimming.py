import jax
import numpy as np
import pytest

from webseg_jax.stages import edge_trimming

THRESHOLDS = (0.25, 0.55)
CELL = edge_trimming.PIXELS_PER_CELL


@pytest.fixture(scope="module")
def trimmed_maps():
    """The map covers cells 3 to 8. The object covers cells 4 to 7 in the first image, and 3 to 8 next."""
    maps = np.zeros((2, 12, 12, 3), np.float32)
    maps[:, 3:9, 3:9, 1:] = 0.6, 0.3
    maps[:, 4:8, 4:8, 1] = 1
    guides = np.full((2, 12 * CELL, 12 * CELL, 3), 230, np.uint8)
    guides[0, 4 * CELL : 8 * CELL, 4 * CELL : 8 * CELL] = 40
    guides[1, 3 * CELL : 9 * CELL, 3 * CELL : 9 * CELL] = 40
    return np.asarray(jax.jit(edge_trimming.trim_maps, static_argnums=2)(maps, guides, THRESHOLDS))


@pytest.mark.parametrize(("image_index", "cells"), [(0, slice(4, 8)), (1, slice(3, 9))])
def test_trim_maps_keeps_only_cells_with_colour_of_object(trimmed_maps, image_index, cells):
    expected = np.zeros((12, 12), bool)
    expected[cells, cells] = True
    foreground = trimmed_maps[image_index, ..., 1]
    assert (foreground[expected] > THRESHOLDS[1]).all()
    assert (foreground[~expected] < THRESHOLDS[0]).all()


def test_trim_maps_keeps_ratio_between_classes(trimmed_maps):
    margin = trimmed_maps[0, 3, 3:9]
    np.testing.assert_allclose(margin[:, 1] / margin[:, 2], 2, rtol=1e-5)


def test_trim_maps_keeps_covered_cells_when_thresholds_are_equal():
    maps = np.ones((1, 2, 2, 2), np.float32)
    guides = np.zeros((1, 2 * CELL, 2 * CELL, 3), np.uint8)
    trimmed = jax.jit(edge_trimming.trim_maps, static_argnums=2)(maps, guides, (0.5, 0.5))
    np.testing.assert_array_equal(trimmed, maps)
