"""Conversion to sRGB by an embedded ICC profile."""

import functools
import io

import numpy as np
from PIL import Image, ImageCms

_STRIP_PIXELS = 1 << 20
# sRGB profiles of different vendors differ by up to this many 8-bit levels. They are not applied.
_SRGB_TOLERANCE = 3
_PROBE_COLOURS = np.array([[0, 32, 96, 160, 224, 255]], np.uint8)[:, np.indices((6, 6, 6)).reshape(3, -1).T]


@functools.lru_cache(maxsize=32)
def get_srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Returns the transform from `mode` ("RGB" or "CMYK") to sRGB.

    Returns None if `profile` is sRGB, is corrupt, or describes another colour space than `mode`.
    """
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
    if mode == "RGB":
        converted = np.asarray(transform.apply(Image.fromarray(_PROBE_COLOURS)), int)
        if np.abs(converted - _PROBE_COLOURS).max() <= _SRGB_TOLERANCE:
            return None
    return transform


def convert_to_srgb(pixels: np.ndarray, profile: bytes | None) -> np.ndarray:
    """Converts uint8 [H, W, 3] from `profile` to sRGB. A writable array is converted in place."""
    if not profile or (transform := get_srgb_transform(profile, "RGB")) is None:
        return pixels
    pixels = np.require(pixels, requirements="W")
    row_count = max(_STRIP_PIXELS // pixels.shape[1], 1)
    for top in range(0, len(pixels), row_count):
        strip = pixels[top : top + row_count]
        strip[:] = transform.apply(Image.fromarray(strip))
    return pixels
