import tracemalloc

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from data_prep.imaging import tiling


@given(st.integers(1, 3000), st.integers(64, 700))
def test_axis_tiling_covers_every_pixel(length, tile_size):
    axis = tiling.AxisTiling(length, tile_size)
    pixels = np.arange(length)
    assert np.concatenate([pixels[block] for block in axis.blocks]).tolist() == pixels.tolist()
    assert set(np.concatenate([pixels[tile] for tile in axis.tiles])) == set(pixels)
    assert max(len(pixels[span]) for span in axis.tiles + axis.blocks) <= tile_size


@given(st.integers(1, 900), st.integers(1, 900), st.integers(64, 400))
def test_blend_tile_scores_preserves_linear_ramp(height, width, tile_size):
    def compute_cell_centres(rows, columns):
        centres = (
            span.start + (np.arange(cell_count) + 0.5) * (min(span.stop, length) - span.start) / cell_count
            for span, length, cell_count in ((rows, height, 16), (columns, width, 20))
        )
        return np.stack(np.meshgrid(*centres, indexing="ij"), -1)

    y_axis, x_axis = tiling.compute_tiling((height, width), tile_size)
    scores = [
        np.sqrt(compute_cell_centres(rows, columns)) for rows in y_axis.tiles for columns in x_axis.tiles
    ]
    expected = [compute_cell_centres(rows, columns) for rows in y_axis.blocks for columns in x_axis.blocks]
    actual = tiling.blend_tile_scores(scores, y_axis, x_axis) ** 2
    np.testing.assert_allclose(actual, expected, atol=0.6 + tile_size / 64)


def test_blend_tile_scores_weights_tile_centre_highest():
    scores = [np.full((1, 8, 1), value) for value in (0.0, 1.0, 0.0)]
    left, right = tiling.blend_tile_scores(scores, *tiling.compute_tiling((48, 128), 64))[:, 0, :, 0] ** 2
    np.testing.assert_allclose(left, [0, 0, 0, 0, 0.038, 0.309, 0.691, 0.962], atol=1e-3)
    np.testing.assert_allclose(right, left[::-1], atol=1e-6)


def test_blend_tile_scores_uses_linear_memory_for_panorama():
    y_axis, x_axis = tiling.compute_tiling((48, 16_000), 64)
    scores = np.ones((len(x_axis.tiles), 32, 32, 2), np.float32)
    tracemalloc.start()
    blended = tiling.blend_tile_scores(scores, y_axis, x_axis)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.allclose(blended, 1)
    assert peak_bytes < 6 * scores.nbytes
