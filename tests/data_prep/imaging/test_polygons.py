import cv2
import numpy as np
import scipy.ndimage
from hypothesis import given
from hypothesis import strategies as st

from data_prep.imaging import polygons


def rasterize_by_winding_number(points, shape):
    """Counts the signed vertical edges to the left of each pixel centre."""
    crossings = np.zeros((shape[0], shape[1] + 1), int)
    for (x, y), (next_x, next_y) in zip(points.astype(int), np.roll(points, -1, 0).astype(int), strict=True):
        assert x == next_x or y == next_y
        crossings[min(y, next_y) : max(y, next_y), x] += np.sign(next_y - y)
    return np.abs(crossings.cumsum(1)[:, :-1])


@given(st.integers(0, 999), st.tuples(st.integers(1, 24), st.integers(1, 24)), st.floats(0.3, 0.9))
def test_trace_polygons_covers_each_foreground_pixel_once(seed, shape, density):
    other_probability = (1 - density) / 2
    mask = np.random.default_rng(seed).choice(
        np.uint8([1, 0, 2]), shape, p=[density, *[other_probability] * 2]
    )
    coverage = np.zeros((3, *shape), int)
    for class_index, points in polygons.trace_polygons(mask):
        assert len(points) >= 4
        coverage[class_index] += rasterize_by_winding_number(points, shape)
    np.testing.assert_array_equal(coverage, [np.zeros(shape), mask == 1, mask == 2])


def test_trace_polygons_gives_one_polygon_per_region_whose_holes_opencv_keeps():
    mask = np.zeros((200, 300), np.uint8)
    for radius, value in ((90, 1), (60, 0), (20, 1)):
        cv2.circle(mask, (100, 100), radius, value, -1)
    mask[50:150, 220:] = 1
    traced = [points.astype(np.int32) for _, points in polygons.trace_polygons(mask)]
    assert len(traced) == scipy.ndimage.label(mask)[1] == 3
    # Ultralytics rasterizes with this function, which includes the outline.
    filled = np.max([cv2.fillPoly(np.zeros_like(mask), [points], 1) for points in traced], 0)
    assert (filled >= mask).all()
    assert (filled == mask).mean() > 0.98


def test_trace_polygons_downscales_only_large_regions(monkeypatch):
    monkeypatch.setattr(polygons, "_MAX_EXACT_PIXELS", 400)
    mask = np.zeros((90, 120), np.uint8)
    mask[10:70, 20:101] = 1
    mask[80, 5] = 1
    boxes = sorted([*points.min(0), *points.max(0)] for _, points in polygons.trace_polygons(mask))
    np.testing.assert_allclose(boxes, [[5, 80, 6, 81], [20, 10, 101, 70]])
