"""Cache files that end with a CRC-32C of their content, so that a reader detects any damage."""

import google_crc32c
from etils import epath

from data_prep.errors import UserError
from data_prep.storage import files

_CHECKSUM_BYTES = 4


def write_verified_bytes(path: epath.Path, data: bytes) -> None:
    with files.open_atomic_writer(path) as file:
        file.write(data)
        file.write(_compute_checksum(data))


def read_verified_bytes(path: str) -> bytes | None:
    """Returns what `write_verified_bytes` wrote, or None if the file is missing, unreadable or damaged."""
    try:
        content = files.Blob(path).read()
    except UserError:
        return None
    data = content[:-_CHECKSUM_BYTES]
    return data if data and _compute_checksum(data) == content[-_CHECKSUM_BYTES:] else None


def _compute_checksum(data: bytes) -> bytes:
    return google_crc32c.value(data).to_bytes(_CHECKSUM_BYTES, "little")
