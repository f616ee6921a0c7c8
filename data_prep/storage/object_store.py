"""Operations that differ between an object store (gs://) and a local file system."""

import contextlib
import functools
import importlib.util
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from etils import epath

from data_prep.errors import UserError, require
from data_prep.execution.parallel import thread_map

PARTIAL_SUFFIX = ".partial"  # A local file that is still being written.
_CONCURRENT_REQUEST_COUNT = 32  # Object store requests are bound by latency.


def is_remote(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


@functools.cache
def get_filesystem() -> Any:
    """Returns the gs:// file system. Listings are not cached, because other hosts write too."""
    import fsspec

    is_installed = "gcs" in fsspec.registry or importlib.util.find_spec("gcsfs") is not None
    require(is_installed, 'gs:// paths need gcsfs; in the webseg source directory, run: pip install ".[gcs]"')
    fsspec.config.conf.setdefault("gcs", {})["use_listings_cache"] = False
    # gcsfs logs a traceback for each error that it also raises.
    logging.getLogger("gcsfs").addHandler(logging.NullHandler())
    return fsspec.filesystem("gcs")


@contextlib.contextmanager
def translate_errors() -> Iterator[None]:
    """Converts the gcsfs exceptions that are not an `OSError` to a `UserError`.

    Use it around a whole command. Code that skips an unreadable image catches `UserError`, and must
    not skip one because of a service outage.
    """
    try:
        yield
    except Exception as error:
        gcsfs_retry = sys.modules.get("gcsfs.retry")  # Imported only after a gs:// path was used.
        if gcsfs_retry is None or not isinstance(
            error, (gcsfs_retry.HttpError, *gcsfs_retry.RETRIABLE_EXCEPTIONS)
        ):
            raise
        raise UserError(
            f"a Google Cloud Storage request failed ({error or type(error).__name__}); check the network "
            "and the credentials (`gcloud auth application-default login`), then run the command again"
        ) from error


def list_directory(directory: epath.PathLike) -> list[str]:
    """Returns the names of the entries of `directory`, or [] if it does not exist."""
    path = os.fspath(directory)
    try:
        if not is_remote(path):
            return os.listdir(path)
        prefix = _get_key_prefix(path)
        # gcsfs lists the placeholder object that the GCS console creates under the directory's own name.
        keys = get_filesystem().ls(path, detail=False)
        return [key.removeprefix(prefix) for key in keys if key.startswith(prefix) and key != prefix]
    except FileNotFoundError:
        return []


def list_file_sizes(directory: epath.PathLike) -> dict[str, int]:
    """Maps the relative path of each file under `directory`, at any depth, to its size in bytes."""
    root = os.fspath(directory)
    if is_remote(root):
        return {name: metadata["size"] for name, metadata in list_objects(root).items()}
    paths = (os.path.join(parent, name) for parent, _, names in os.walk(root) for name in names)
    # Another process may rename a partial file between the listing and the `stat` call.
    return {
        path[len(root) + 1 :]: os.path.getsize(path) for path in paths if not path.endswith(PARTIAL_SUFFIX)
    }


def list_objects(directory: epath.PathLike) -> dict[str, dict[str, Any]]:
    """Maps the relative path of each object under a gs:// directory to its `size` and `generation`."""
    prefix = _get_key_prefix(os.fspath(directory))
    objects = get_filesystem().find(os.fspath(directory), detail=True)
    return {key[len(prefix) :]: metadata for key, metadata in objects.items() if not key.endswith("/")}


def _get_key_prefix(url: str) -> str:
    """Converts `gs://bucket/run` to `bucket/run/`."""
    return url.partition("://")[2].rstrip("/") + "/"


def get_io_thread_count(path: epath.PathLike) -> int:
    """Returns the `thread_map` thread count for files on the file system of `path`; 0 selects the default."""
    return _CONCURRENT_REQUEST_COUNT if is_remote(path) else 0


def copy_files(source: epath.Path, target: epath.Path, names: Iterable[str]) -> None:
    """Copies the files with the relative paths `names` from the directory `source` to `target`."""

    def copy_file(name: str) -> None:
        if not is_remote(target):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
        (target / name).write_bytes((source / name).read_bytes())

    list(thread_map(copy_file, names, _CONCURRENT_REQUEST_COUNT))
