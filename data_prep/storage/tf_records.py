"""Reads ArrayRecord and TFRecord files of `tf.train.Example` without TensorFlow."""

import functools
import struct
from collections.abc import Iterator
from typing import Any

from etils import epath

from data_prep.errors import UserError

# A TFRecord is an 8-byte length, a checksum of the length, the data, and a checksum of the data.
_CHECKSUM_BYTES = 4
_HEADER_BYTES = 8 + _CHECKSUM_BYTES
_MAX_RECORD_BYTES = 2**30


def parse_example(data: bytes, path: str) -> Any:
    """Returns the features of a serialized example by name. `path` appears in the error message."""
    from google.protobuf.message import DecodeError
    from tensorflow_datasets.proto import tf_example_pb2

    try:
        return tf_example_pb2.Example.FromString(data).features.feature
    except DecodeError as error:
        raise UserError(f"{path} is damaged; prepare the dataset again") from error


@functools.lru_cache(maxsize=256)
def open_array_record(path: str) -> Any:
    """Returns the serialized examples of an ArrayRecord file as a sequence."""
    import grain

    try:
        return grain.sources.ArrayRecordDataSource(path)
    except (RuntimeError, ValueError) as error:
        raise UserError(f"cannot read {path} ({error}); prepare the dataset again") from error


def iterate_examples(path: epath.Path) -> Iterator[tuple[int, int | None, Any]]:
    """Yields (byte offset, size, features) for a TFRecord, and (index, None, features) for an ArrayRecord."""
    if ".tfrecord" not in path.name:
        records = open_array_record(str(path))
        for index in range(len(records)):
            yield index, None, parse_example(records[index], str(path))
        return
    with path.open("rb") as file:
        while header := file.read(_HEADER_BYTES):
            size = struct.unpack("<Q", header[:8].ljust(8, b"\0"))[0]
            offset = file.tell()
            data = file.read(min(size, _MAX_RECORD_BYTES) + _CHECKSUM_BYTES)
            if len(data) < size + _CHECKSUM_BYTES:
                raise UserError(f"{path} is truncated at byte {offset}; prepare the dataset again")
            yield offset, size, parse_example(data[:size], str(path))
