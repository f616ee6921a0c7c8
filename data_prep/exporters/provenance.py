"""A metadata segment in a mask or overlay that identifies its input image and detects any later edit.

The segment is a PNG tEXt chunk after IHDR, or a JPEG APP15 segment after the JFIF header. Its payload is
`webseg-source`, a zero byte, and three digests: of the input's path, of the input's content, and of the
output file without the segment.
"""

import re
import struct
import zlib
from typing import NamedTuple

from data_prep.storage import files

_KEYWORD = b"webseg-source\0"
_PAYLOAD_PATTERN = re.compile(re.escape(_KEYWORD) + rb"([0-9a-f]{32}) ([0-9a-f]{32}) [0-9a-f]{32}")
_PNG_MAGIC = b"\x89PNG"
_PNG_HEADER_BYTES = 33
_JFIF_HEADER_BYTES = 20


class ImageSource(NamedTuple):
    """The input of an output file, as two results of `files.hash_bytes`. No path is stored as text."""

    path_digest: str
    content_digest: str


def embed_source(data: bytes, source: ImageSource) -> bytes:
    """Returns the PNG or JFIF file `data` with a segment for `source`."""
    payload = _KEYWORD + " ".join([*source, files.hash_bytes(data)]).encode()
    offset, segment = _build_segment(data, payload)
    return b"".join([data[:offset], segment, data[offset:]])


def has_source_segment(data: bytes) -> bool:
    return _KEYWORD in data


def read_verified_source(data: bytes) -> ImageSource | None:
    """Returns the source of a result of `embed_source`, or None if `data` differs from one in any byte."""
    match = _PAYLOAD_PATTERN.search(data)
    if match is None:
        return None
    source = ImageSource(match[1].decode(), match[2].decode())
    offset, segment = _build_segment(data, match[0])
    original_data = data[:offset] + data[offset + len(segment) :]
    return source if embed_source(original_data, source) == data else None


def _build_segment(data: bytes, payload: bytes) -> tuple[int, bytes]:
    """Returns the offset and the bytes of a segment that holds `payload`, in the file format of `data`."""
    if data.startswith(_PNG_MAGIC):
        chunk = b"tEXt" + payload
        return _PNG_HEADER_BYTES, struct.pack(">I", len(payload)) + chunk + struct.pack(
            ">I", zlib.crc32(chunk)
        )
    return _JFIF_HEADER_BYTES, b"\xff\xef" + struct.pack(">H", 2 + len(payload)) + payload
