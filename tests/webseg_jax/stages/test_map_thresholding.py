import jax
import numpy as np
import pytest

from webseg_jax.stages.map_thresholding import threshold_maps


@pytest.mark.parametrize(
    ("is_possible", "expected"), [(False, [0, 255, 1, 0, 1, 1]), (True, [0, 255, 1, 255, 255, 1])]
)
def test_threshold_maps_voids_uncertain_pixels(is_possible, expected):
    tagged = [0, 0.6, 1, 0, 0.8, 0.9]
    untagged = [0, 0, 0, 0.5, 0.9, 0.8]
    maps = np.float32([np.zeros(6), tagged, untagged]).T[None]
    arguments = maps, np.int32([0, 1, 1]), np.array([False, False, is_possible]), np.int32([1, 6])
    assert np.asarray(jax.jit(threshold_maps)(*arguments, (0.45, 0.75)))[0, :6].tolist() == expected
