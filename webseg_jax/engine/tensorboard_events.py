"""Encodes scalar summaries as TensorBoard events: `Event` protocol buffers in TFRecord framing.

tensorboardX imports PyTorch when that is installed, which would add seconds to every training run.
The field numbers are those of TensorFlow's event.proto and summary.proto.
"""

import struct
import time

import google_crc32c

_SESSION_STATUS_START = 1
_CRC_MASK_DELTA = 0xA282EAD8


def make_file_name() -> str:
    """Returns a new event file name. TensorBoard reads the files of a directory in lexical order."""
    return f"events.out.tfevents.{time.time():.6f}.webseg"


def encode_header(first_step: int) -> bytes:
    """Returns the start of a file. It makes TensorBoard discard earlier events from `first_step` on."""
    file_version = _encode_event(0, _encode_bytes_field(3, b"brain.Event:2"))
    session_log = _encode_bytes_field(7, _encode_integer_field(1, _SESSION_STATUS_START))
    return file_version + _encode_event(first_step, session_log)


def encode_scalars(step: int, values: dict[str, float]) -> bytes:
    summary = b"".join(
        # Summary.Value has `tag` = 1 and the 32-bit `simple_value` = 2.
        _encode_bytes_field(1, _encode_bytes_field(1, name.encode()) + struct.pack("<Bf", 2 << 3 | 5, value))
        for name, value in values.items()
    )
    return _encode_event(step, _encode_bytes_field(5, summary))


def _encode_event(step: int, content: bytes) -> bytes:
    # Event has the 64-bit `wall_time` = 1 and `step` = 2.
    event = struct.pack("<Bd", 1 << 3 | 1, time.time()) + _encode_integer_field(2, step) + content
    return _append_checksum(struct.pack("<Q", len(event))) + _append_checksum(event)


def _append_checksum(data: bytes) -> bytes:
    checksum = google_crc32c.value(data)
    return data + struct.pack("<I", ((checksum >> 15 | checksum << 17) + _CRC_MASK_DELTA) % 2**32)


def _encode_integer_field(field_number: int, value: int) -> bytes:
    return _encode_varint(field_number << 3) + _encode_varint(value)


def _encode_bytes_field(field_number: int, data: bytes) -> bytes:
    return _encode_varint(field_number << 3 | 2) + _encode_varint(len(data)) + data


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _encode_varint(value >> 7)
