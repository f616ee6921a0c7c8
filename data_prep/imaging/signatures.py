"""The comment that identifies an image file as an output of webseg."""

import struct
import zlib

import numpy as np

from data_prep.errors import UserError
from data_prep.storage.files import Blob

SIGNATURE = "webseg"
OVERLAY_SUFFIX = ".overlay.jpg"
JPEG_COMMENT_SEGMENT = b"\xff\xfe" + struct.pack(">H", 2 + len(SIGNATURE)) + SIGNATURE.encode()
_PNG_COMMENT_PREFIX = f"tEXtcomment\0{SIGNATURE} ".encode()
_HEADER_BYTES = 8192


def compute_png_signature(pixels: bytes | np.ndarray) -> str:
    """Returns the comment of a PNG. Editors preserve comments, so it includes a checksum of the pixels."""
    return f"{SIGNATURE} {zlib.crc32(pixels):08x}"  # type: ignore[arg-type]


def is_prediction_output(path: str) -> bool:
    """Returns whether `path` is a mask or an overlay that webseg wrote, even if it was edited later.

    Only the first `_HEADER_BYTES` are read.
    """
    if path.endswith(".png"):
        marker = _PNG_COMMENT_PREFIX
    elif path.endswith(OVERLAY_SUFFIX):
        marker = JPEG_COMMENT_SEGMENT
    else:
        return False
    try:
        return marker in Blob(path, size=_HEADER_BYTES).read()
    except UserError:  # Validation reports the unreadable file.
        return False
