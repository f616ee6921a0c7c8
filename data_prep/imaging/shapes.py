"""Masks that are stored as polygons, run lengths or other shapes, and rasterized when they are read."""

import base64
import io
import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from data_prep.errors import UserError, wrap_parse_errors
from data_prep.imaging import masks
from data_prep.imaging.images import Shape
from data_prep.storage.files import Blob

# Kinds of shape, with their geometry. Any other kind is a labelme `shape_type`, with labelme's `points`.
POLYGONS = "polygons"  # Lists [x0, y0, x1, y1, ...] in pixels.
RELATIVE_POLYGONS = "relative_polygons"  # The same, in fractions of the width and height.
RUN_LENGTHS = "run_lengths"  # COCO's {"size": [H, W], "counts": ...}.
BITMAP = "bitmap"  # labelme's `mask` shape: {"points": the corners, "mask": a base64 PNG}.

ClassShape = tuple[int, str, Any]  # (class index, kind, geometry)

_PREFIX = b'{"shapes": '
_MAX_OVERFLOW_PIXELS = 2  # Annotation tools round points to slightly outside of the image.
_MAX_COORDINATE_FACTOR = 4  # pycocotools allocates memory in proportion to the length of an edge.
_LABELME_LINE_WIDTH = 10
_LABELME_POINT_RADIUS = 5


def encode_shapes(
    path: str, shapes: Iterable[ClassShape], stated_shape: Shape | None = None, is_upright: bool = True
) -> Blob:
    """Returns an in-memory mask for `rasterize_shapes`.

    `path` is the annotation file and `stated_shape` the image shape in it. `is_upright` says whether the
    points refer to the upright image even where `stated_shape` is that before EXIF rotation.
    """
    content = {"shapes": list(shapes), "stated_shape": stated_shape, "is_upright": is_upright}
    return Blob(path, data=json.dumps(content).encode())


def holds_shapes(blob: Blob) -> bool:
    """Returns whether `blob` is a result of `encode_shapes`."""
    return blob.data is not None and blob.data.startswith(_PREFIX)


def make_box_polygon(left: float, top: float, width: float, height: float) -> list[float]:
    """Returns the corners of a box as [x0, y0, x1, y1, ...]."""
    right = left + width
    bottom = top + height
    return [left, top, right, top, right, bottom, left, bottom]


def fits_only_transposed(shapes: Iterable[ClassShape], shape: Sequence[int]) -> bool:
    """Returns whether the polygons exceed `shape`, but fit it with height and width swapped."""
    polygons = [polygon for _, kind, geometry in shapes if kind == POLYGONS for polygon in geometry]
    max_x = max((max(polygon[0::2]) for polygon in polygons), default=0) - _MAX_OVERFLOW_PIXELS
    max_y = max((max(polygon[1::2]) for polygon in polygons), default=0) - _MAX_OVERFLOW_PIXELS
    height, width = shape
    return (max_x > width or max_y > height) and max_x <= height and max_y <= width


def rasterize_shapes(blob: Blob, image_blob: Blob, image_shape: Shape) -> np.ndarray:
    """Returns the mask, uint8 `image_shape`, of the upright image. Smaller shapes cover larger ones."""
    from pycocotools import mask as coco_mask

    content = json.loads(blob.read())
    shapes = content["shapes"]
    canvas_shape = tuple(content["stated_shape"] or image_shape)
    if sorted(canvas_shape) != sorted(image_shape):
        raise UserError(
            f"{blob.path} gives the size {canvas_shape[1]} x {canvas_shape[0]} for {image_blob.path}, "
            f"which is {image_shape[1]} x {image_shape[0]}; export the annotations again"
        )
    mask = np.zeros(image_shape, np.uint8)
    with wrap_parse_errors(f"{blob.path} has an invalid shape for {image_blob.path} ({{}}); export it again"):
        if content["is_upright"] and not fits_only_transposed(shapes, image_shape):
            canvas_shape = image_shape
        regions = [(index, _encode_region(kind, geometry, *canvas_shape)) for index, kind, geometry in shapes]
        for index, region in sorted(regions, key=lambda item: -int(coco_mask.area(item[1]))):
            pixels = coco_mask.decode(region)
            if pixels.shape != image_shape:
                pixels = masks.apply_exif_orientation(np.ascontiguousarray(pixels), image_blob)
            if pixels.shape != image_shape:
                raise ValueError(f"its height and width {pixels.shape} are swapped")
            mask[pixels > 0] = index
    return mask


def _encode_region(kind: str, geometry: Any, height: int, width: int) -> dict[str, Any]:
    """Returns a shape as COCO's compressed run lengths. pycocotools checks no size before it allocates."""
    from pycocotools import mask as coco_mask

    if kind == RUN_LENGTHS:
        if sorted(geometry["size"]) != sorted([height, width]):
            raise ValueError(f"run lengths of size {geometry['size']}")
        is_compressed = not isinstance(geometry["counts"], list)
        return geometry if is_compressed else coco_mask.frPyObjects(geometry, *geometry["size"])
    if kind == RELATIVE_POLYGONS:
        geometry = [(np.reshape(polygon, (-1, 2)) * (width, height)).ravel().tolist() for polygon in geometry]
    points = geometry["points"] if kind == BITMAP else geometry
    if not np.abs(np.concatenate(points, dtype=float)).max() < _MAX_COORDINATE_FACTOR * max(height, width):
        raise ValueError("a point is far outside of the image")
    if kind in (POLYGONS, RELATIVE_POLYGONS):
        return coco_mask.merge(coco_mask.frPyObjects(geometry, height, width))
    return coco_mask.encode(np.asfortranarray(_draw_labelme_shape(kind, geometry, height, width)))


def _draw_labelme_shape(kind: str, geometry: Any, height: int, width: int) -> np.ndarray:
    """Returns uint8 [height, width] of 0 and 1. As in labelme, a shape includes its outline."""
    canvas = Image.new("L", (width, height))
    draw = ImageDraw.Draw(canvas)
    points = [(x, y) for x, y in (geometry["points"] if kind == BITMAP else geometry)]
    if kind == BITMAP:
        try:
            with Image.open(io.BytesIO(base64.b64decode(geometry["mask"])), formats=["PNG"]) as bitmap:
                is_marked = np.asarray(bitmap.convert("L")) > 0
        except (OSError, Image.DecompressionBombError) as error:
            raise ValueError("a mask shape is not a valid PNG") from error
        canvas.paste(1, (int(points[0][0]), int(points[0][1])), Image.fromarray(is_marked))
    elif kind == "rectangle":
        draw.rectangle([*np.min(points, axis=0).tolist(), *np.max(points, axis=0).tolist()], fill=1)
    elif kind in ("circle", "point"):
        x, y = points[0]
        radius = math.dist(*points) if kind == "circle" else _LABELME_POINT_RADIUS
        draw.ellipse([x - radius, y - radius, x + radius, y + radius], fill=1)
    elif kind in ("line", "linestrip"):
        draw.line(points, fill=1, width=_LABELME_LINE_WIDTH)
    elif kind in ("polygon", "oriented_rectangle"):
        draw.polygon(points, fill=1, outline=1)
    else:
        raise ValueError(f"unknown shape_type {kind!r}")
    return np.asarray(canvas)
