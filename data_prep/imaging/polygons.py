"""Converts a mask to polygons that follow the pixel edges, for formats that have no run lengths or holes."""

import math
from collections.abc import Iterator

import cv2
import numpy as np

from data_prep.imaging import masks

# A region is traced at this magnification, at which a third of a pixel can be cut out.
_MAGNIFICATION = 3
# A region with a larger bounding box is downscaled to this area first, which bounds the memory.
_MAX_EXACT_PIXELS = 16_000_000


def trace_polygons(mask: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yields the class index and the vertices [N, 2] of each connected foreground region of `mask`.

    A vertex is (x, y), where pixel (0, 0) covers [0, 1] x [0, 1]. A cut of zero width joins each hole to the
    outline, so a polygon contains the centres of exactly the region's pixels.
    """
    for class_index in np.flatnonzero(masks.count_pixels_per_class(mask)).tolist():
        if class_index == 0:
            continue
        _, labels, statistics, _ = cv2.connectedComponentsWithStats((mask == class_index).view(np.uint8))
        for label, (left, top, width, height, _) in enumerate(statistics[1:].tolist(), start=1):
            region = (labels[top : top + height, left : left + width] == label).view(np.uint8)
            if region.size > _MAX_EXACT_PIXELS:
                scale = math.sqrt(_MAX_EXACT_PIXELS / region.size)
                region = masks.resize_mask(region, (math.ceil(height * scale), math.ceil(width * scale)))
            pixel_size = np.divide((width, height), region.shape[::-1])
            for points in _trace_region(region):
                yield class_index, points * pixel_size + (left, top)


def _trace_region(region: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the outlines of `region`, uint8 [H, W] of 0 and 1, after cutting its holes open."""
    magnified = region.repeat(_MAGNIFICATION, 0).repeat(_MAGNIFICATION, 1)
    contours, hierarchy = cv2.findContours(region, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    for index, contour in enumerate(contours):
        if hierarchy[0, index, 3] >= 0:  # Only a hole has a parent.
            # The cut runs upwards from the top of the hole, to a higher hole or to the outside.
            x, y = contour[contour[:, 0, 1].argmin(), 0]
            start = np.flatnonzero(region[:y, x] == 0).max(initial=-1) + 1
            magnified[_MAGNIFICATION * start : _MAGNIFICATION * (y + 1), _MAGNIFICATION * x] = 0
    for contour in cv2.findContours(magnified, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:
        # Rounding to the nearest pixel corner moves both sides of a cut onto one line.
        points = (contour[:, 0] + 1) // _MAGNIFICATION
        yield points[(points != np.roll(points, 1, 0)).any(1)]
