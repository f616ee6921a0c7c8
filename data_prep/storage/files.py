"""Local and gs:// files: atomic writes, byte ranges, JSON, digests and format versions."""

import codecs
import contextlib
import csv
import dataclasses
import errno
import hashlib
import io
import json
import os
import pathlib
import uuid
from collections.abc import Iterable, Iterator
from typing import IO, Any

import platformdirs
from etils import epath

from data_prep.errors import UserError, require
from data_prep.storage import locks, object_store, tf_records
from data_prep.storage.object_store import is_remote

MAX_FILE_BYTES = 2**30
_FORMULA_PREFIXES = tuple("=+-@\t\r\n")


@dataclasses.dataclass(frozen=True, slots=True)
class Blob:
    """A reference to bytes: a whole file, `size` bytes of a file from `offset`, or `data` in memory.

    With `feature_key`, the bytes are that feature of a TFDS example. In an ArrayRecord file, `size` is
    then None and `offset` is the index of the example.
    """

    path: str
    offset: int = 0
    size: int | None = None
    data: bytes | None = None
    feature_key: str = ""
    page_index: int = 0  # The page of a multi-page TIFF. It does not affect `read`.

    def read(self) -> bytes:
        if self.data is not None:
            return self.data
        if not self.feature_key:
            return self._read_range()
        if self.size is None:
            example = tf_records.open_array_record(self.path)[self.offset]
        else:
            example = self._read_range()
        return tf_records.parse_example(example, self.path)[self.feature_key].bytes_list.value[0]

    def _read_range(self) -> bytes:
        try:
            if is_remote(self.path):
                end_offset = self.offset + (self.size or MAX_FILE_BYTES)
                return object_store.get_filesystem().cat_file(self.path, self.offset, end_offset)
            with open(self.path, "rb", buffering=0) as file:
                size = file.seek(0, os.SEEK_END) if self.size is None else self.size
                if size > MAX_FILE_BYTES:
                    raise UserError(f"{self.path} is over the limit of 1 GiB; save a smaller version")
                file.seek(self.offset)
                return file.read(size)
        except (OSError, ValueError) as error:
            raise UserError(
                f"cannot read {self.path}: {getattr(error, 'strerror', None) or error}"
            ) from error


def resolve_path(path: epath.PathLike) -> epath.Path:
    """Returns `path` as an absolute local path with `~` expanded, or as a gs:// path."""
    if not is_remote(path):
        return epath.Path(os.path.abspath(os.path.expanduser(path)))
    require(os.fspath(path).startswith("gs://"), f"cannot open {path}; give a local path or a gs:// path")
    object_store.get_filesystem()
    return epath.Path(path)


def get_cache_directory(name: str) -> pathlib.Path:
    """Creates and returns the subdirectory `name` of the cache. Raises `UserError` if it is not writable."""
    cache_root = os.environ.get("WEBSEG_CACHE") or platformdirs.user_cache_dir("webseg")
    directory = pathlib.Path(os.path.expanduser(cache_root), name)
    with contextlib.suppress(OSError):
        # Mode 0o700, because another user who could write a compiled program could execute code.
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(directory, os.W_OK | os.X_OK):
            return directory
    raise UserError(
        f"cannot write to the cache directory {directory}; set WEBSEG_CACHE to a writable directory"
    )


def get_optional_cache_directory(name: str) -> pathlib.Path | None:
    """Like `get_cache_directory`, but returns None if it is not writable, for callers that need no cache."""
    try:
        return get_cache_directory(name)
    except UserError:
        return None


@contextlib.contextmanager
def open_atomic_writer(path: epath.Path, durable: bool = False) -> Iterator[IO[bytes]]:
    """Yields a file whose content replaces `path` when the block ends without an exception.

    With `durable`, the file also survives a power failure, at the cost of two `fsync` calls. An object
    store write is always durable, and is refused if this process has lost its lock on a parent directory.
    """
    if is_remote(path):
        buffer = io.BytesIO()
        yield buffer
        locks.verify_locks(path)
        path.write_bytes(buffer.getvalue())
        return
    parent = os.path.dirname(path) or os.curdir  # `os` calls are several times faster than `epath`.
    os.makedirs(parent, exist_ok=True)
    partial_path = os.path.join(parent, f".{uuid.uuid4().hex}{object_store.PARTIAL_SUFFIX}")
    try:
        with open(partial_path, "wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial_path, path)
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial_path)
        raise
    if durable:
        _sync_path(parent)


def sync_directory(directory: epath.PathLike) -> None:
    """Makes every file under `directory` durable. Call it before writing a completion marker."""
    if not is_remote(directory):
        for parent, _, names in os.walk(directory):
            for name in (*names, os.curdir):
                with contextlib.suppress(FileNotFoundError):  # Another process renamed a partial file.
                    _sync_path(os.path.join(parent, name))


def _sync_path(path: epath.PathLike) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems cannot synchronize a directory.
            raise
    finally:
        os.close(descriptor)


def write_bytes(path: epath.Path, data: bytes, durable: bool = False) -> None:
    with open_atomic_writer(path, durable) as file:
        file.write(data)


def write_json(path: epath.Path, value: Any, durable: bool = False) -> None:
    write_bytes(path, (json.dumps(value, indent=1) + "\n").encode(), durable)


def write_jsonl(path: epath.Path, rows: Iterable[dict[str, Any]], durable: bool = False) -> None:
    with open_atomic_writer(path, durable) as file:
        file.writelines(f"{json.dumps(row)}\n".encode() for row in rows)


def write_csv(path: epath.Path, rows: Iterable[Iterable[Any]]) -> None:
    """Writes UTF-8 with a byte order mark, which spreadsheet programs need to detect the encoding."""
    with open_atomic_writer(path) as file:
        writer = csv.writer(codecs.getwriter("utf-8-sig")(file, "replace"))
        writer.writerows(map(_escape_formula, row) for row in rows)


def _escape_formula(cell: Any) -> Any:
    """Prefixes an apostrophe to text that a spreadsheet program would evaluate as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip(" ").startswith(_FORMULA_PREFIXES) else cell


def read_text(path: epath.Path) -> str:
    return _decode_utf8(path.read_bytes(), path)


def _decode_utf8(data: bytes, path: epath.Path) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text; save it again as UTF-8") from error


def _parse_json(text: str, location: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise UserError(f"{location} is not valid JSON ({error}); restore the file") from error


def read_json(path: epath.Path) -> Any:
    return _parse_json(read_text(path), str(path))


def read_jsonl(path: epath.Path) -> list[Any]:
    return list(iterate_jsonl(path))


def iterate_jsonl(path: epath.Path) -> Iterator[Any]:
    """Reads the file at once, and parses its non-empty lines lazily."""
    path_text = str(path)
    lines = enumerate((_decode_utf8(line, path) for line in io.BytesIO(path.read_bytes())), start=1)
    return (_parse_json(line, f"line {number} of {path_text}") for number, line in lines if line.strip())


def check_format_version(header: dict[str, Any], max_version: int, path: epath.Path) -> None:
    """Raises `UserError` unless `header["format"]` is an integer of at most `max_version`."""
    version = header.get("format") if isinstance(header, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{path} has no format version, so webseg did not write it; check the path")
    if version > max_version:
        raise UserError(
            f"{path} has format version {version} and this webseg reads up to {max_version}; upgrade webseg"
        )


def hash_bytes(data: bytes) -> str:
    """Returns the first 128 bits of the SHA-256 digest, in hexadecimal."""
    return hashlib.sha256(data).hexdigest()[:32]


def hash_json(*values: Any) -> str:
    """Returns a digest of JSON-serializable values that is independent of key order."""
    return hash_bytes(json.dumps(values, sort_keys=True).encode())
