"""Encoding, resizing and drawing of masks. A mask is uint8 [H, W] of class indices, with VOID to ignore."""

import struct
import zlib

import cv2
import numpy as np
from PIL import Image

from data_prep.errors import UserError
from data_prep.imaging import images, signatures
from data_prep.storage.files import Blob

VOID = 255

# VOC's palette: bit 3 * i + c of an index is bit 7 - i of channel c.
_INDEX_BITS = np.arange(256)[:, None, None] >> np.arange(9).reshape(3, 3) & 1
PALETTE = (_INDEX_BITS << np.array([[7], [6], [5]])).sum(1).astype(np.uint8)

_PNG_MAGIC = b"\x89PNG\r\n\x1a\n"
_PNG_INDEXED_COLOUR = 3
_STRIP_PIXELS = 1 << 20


def read_mask(blob: Blob) -> np.ndarray:
    """Returns the values of an 8-bit indexed or grey image, such as the result of `encode_mask`.

    Use `Dataset.read_mask` for a user's mask, which can have other encodings.
    """
    with images.open_image(blob) as image:
        if image.mode not in ("P", "L"):
            raise UserError(f"mask {blob.path} has mode {image.mode}; save it as an indexed or grey PNG")
        return np.asarray(image)


def count_pixels_per_class(mask: np.ndarray) -> np.ndarray:
    """Returns int64 [256]: the number of pixels with each value."""
    return np.array(Image.fromarray(mask).histogram())


def apply_exif_orientation(mask: np.ndarray, image_blob: Blob) -> np.ndarray:
    """Rotates a mask of the stored pixels of `image_blob` by that image's EXIF orientation."""
    with images.open_image(image_blob) as image:
        orientation = images.get_exif_orientation(image)
    return images.apply_orientation(mask, orientation)


def resize_mask(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resizes to `shape[:2]` by nearest-neighbour sampling."""
    return cv2.resize(mask, (shape[1], shape[0]), interpolation=cv2.INTER_NEAREST_EXACT)


def encode_mask(mask: np.ndarray) -> bytes:
    """Encodes an indexed PNG with VOC's palette and webseg's signature.

    The chunks are assembled here because zlib releases the GIL, and Pillow's encoder holds it.
    """
    assert mask.dtype == np.uint8
    mask = np.ascontiguousarray(mask)
    height, width = mask.shape
    scanlines = np.zeros((height, 1 + width), np.uint8)  # Each starts with filter type 0.
    scanlines[:, 1:] = mask
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, _PNG_INDEXED_COLOUR, 0, 0, 0),
        b"tEXtcomment\0" + signatures.compute_png_signature(mask).encode(),
        b"PLTE" + PALETTE.tobytes(),
        b"IDAT" + zlib.compress(scanlines.data, 1),
        b"IEND",
    )
    return _PNG_MAGIC + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def draw_overlay(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Returns a copy of `image` with each class tinted in its palette colour and outlined in white."""
    overlay = image.copy()
    colour_table = PALETTE[None]
    row_count = max(_STRIP_PIXELS // mask.shape[1], 1)
    for top in range(0, len(mask), row_count):
        strip = overlay[top : top + row_count]
        mask_strip = mask[top : top + row_count]
        colours = cv2.LUT(cv2.cvtColor(mask_strip, cv2.COLOR_GRAY2RGB), colour_table)
        cv2.copyTo(cv2.addWeighted(strip, 0.45, colours, 0.8, 0), mask_strip, strip)
        # The dilation of a row depends on the row above it.
        dilated = cv2.dilate(mask[max(top - 1, 0) : top + row_count], np.ones((2, 2), np.uint8))
        strip[dilated[-len(strip) :] != mask_strip] = 255
    return overlay
