"""A fake gs:// file system: flat keys, atomic writes and generation preconditions; no rename or append.

Processes share its objects through the directory $TEST_BUCKET.
`python -m tests.support.fake_object_store ARGS` runs `webseg ARGS` on it.
"""

import io
import os
import pathlib
import sys
import time
import urllib.parse
import uuid

import filelock
import fsspec

from data_prep.storage import files, locks


def _get_object_path(key):
    return pathlib.Path(os.environ["TEST_BUCKET"], urllib.parse.quote(key, safe=""))


def _list_keys(prefix):
    keys = map(urllib.parse.unquote, os.listdir(os.environ["TEST_BUCKET"]))
    return sorted(key for key in keys if key.startswith(prefix))


def _get_metadata(key):
    """Returns None for a missing object. The modification time serves as the generation."""
    try:
        status = _get_object_path(key).stat()
    except FileNotFoundError:
        return None
    return {"name": key, "size": status.st_size, "type": "file", "generation": str(status.st_mtime_ns)}


def _write_object(key, data):
    partial_path = _get_object_path(f".{uuid.uuid4().hex}")
    partial_path.write_bytes(data)
    os.utime(partial_path, ns=(time.time_ns(),) * 2)
    partial_path.replace(_get_object_path(key))


class _Upload(io.BytesIO):
    def __init__(self, key):
        super().__init__()
        self._key = key

    def close(self):
        if not self.closed:
            _write_object(self._key, self.getvalue())
        super().close()


class FakeObjectStore(fsspec.AbstractFileSystem):
    """Follows gcsfs 2026.12."""

    protocol = ("gs", "gcs")

    def ls(self, path, detail=True, **_):
        path = self._strip_protocol(path)
        entries_by_name = {}
        for key in _list_keys(f"{path}/"):
            # A placeholder object is listed as a directory with the name `path`.
            name = f"{path}/{key[len(path) + 1 :].partition('/')[0]}".rstrip("/")
            entries_by_name[name] = _get_metadata(name) or {"name": name, "size": 0, "type": "directory"}
        entries = list(entries_by_name.values()) or list(filter(None, [_get_metadata(path)]))
        if not entries:
            raise FileNotFoundError(path)
        return entries if detail else [entry["name"] for entry in entries]

    def find(self, path, maxdepth=None, withdirs=False, detail=False, **options):
        if withdirs or maxdepth:
            return super().find(path, maxdepth, withdirs, detail, **options)
        path = self._strip_protocol(path)
        keys = _list_keys(f"{path}/") or [path]
        objects = {key: metadata for key in keys if (metadata := _get_metadata(key))}
        return objects if detail else list(objects)

    def info(self, path, **_):
        key = self._strip_protocol(path)
        return _get_metadata(key) or (self.ls(path) and {"name": key, "size": 0, "type": "directory"})

    def _open(self, path, mode="rb", **_):
        assert mode in ("rb", "wb"), "an object store cannot append"
        if mode == "wb":
            return _Upload(self._strip_protocol(path))
        file = io.BytesIO(_get_object_path(self._strip_protocol(path)).read_bytes())
        file.size = len(file.getvalue())
        return file

    def pipe_file(self, path, value, if_generation_match=None, **_):
        key = self._strip_protocol(path)
        with filelock.FileLock(_get_object_path(".mutex")):
            generation = int((_get_metadata(key) or {"generation": 0})["generation"])
            if if_generation_match not in (None, generation):
                # gcsfs raises GenerationMismatchError, an OSError, for a generation other than 0.
                error_type = OSError if if_generation_match else FileExistsError
                raise error_type(f"{path}: object generation is not {if_generation_match}")
            _write_object(key, value)

    def rm_file(self, path):
        _get_object_path(self._strip_protocol(path)).unlink(missing_ok=True)

    def mv(self, *_, **__):
        raise AssertionError("an object store cannot rename")


def register_fake_object_store():
    for name in FakeObjectStore.protocol:
        fsspec.register_implementation(name, FakeObjectStore, clobber=True)


def create_bucket(directory, monkeypatch):
    """Returns the path of an empty bucket that stores its objects in `directory`, for one test."""
    os.makedirs(directory)
    monkeypatch.setenv("TEST_BUCKET", str(directory))
    monkeypatch.setattr(locks, "HEARTBEAT_INTERVAL_SECONDS", 0.1)
    register_fake_object_store()
    return files.resolve_path("gs://bucket")


def create_directory_placeholder(directory):
    """Creates the empty object `DIRECTORY/`, as "Create folder" in the GCS console does."""
    _write_object(FakeObjectStore._strip_protocol(str(directory)) + "/", b"")


if __name__ == "__main__":
    from webseg_jax.cli import main

    register_fake_object_store()
    locks.HEARTBEAT_INTERVAL_SECONDS = 0.2
    sys.exit(main())
