"""The disk cache of frozen features: one file per image content, backbone and view."""

import contextlib
import dataclasses
import functools
import os
import shutil
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
import safetensors.numpy
from etils import epath

from data_prep.execution.parallel import thread_map
from data_prep.execution.progress import logger
from data_prep.imaging.transforms import View
from data_prep.storage import checksums, files, object_store
from webseg_jax.settings import EngineSettings

FeatureKey = tuple[str, View]  # The image's content digest, and the view.
HostFeatures = dict[str, np.ndarray]

_SUFFIX = ".features"
_MIN_FREE_DISK_BYTES = 2e9
_MAX_PENDING_BATCHES = 32  # Each keeps one batch of features in device memory until it is written.

_writer_pool = ThreadPoolExecutor(2)
_writer_slots = threading.Semaphore(_MAX_PENDING_BATCHES)
_pending_writes: list[Future[None]] = []


class FeatureCache:
    """The entries of the backbone that `backbone_key` identifies, in `directory`."""

    def __init__(self, directory: str, max_bytes: float, backbone_key: str) -> None:
        self._directory = directory
        self._max_bytes = max_bytes
        self._hash_view = functools.cache(
            lambda view: files.hash_json(backbone_key, dataclasses.astuple(view))
        )
        self.io_thread_count = object_store.get_io_thread_count(directory)

    @classmethod
    def open(cls, engine: EngineSettings, backbone_key: str) -> "FeatureCache | None":
        """Returns None if `engine.cache_dir` is unset and the default cache directory is not writable."""
        directory = engine.cache_dir or files.get_optional_cache_directory("features")
        if directory is None:
            return None
        return cls(str(files.resolve_path(directory)), engine.cache_gb * 1e9, backbone_key)

    def read(self, key: FeatureKey) -> HostFeatures | None:
        """Returns None for a missing entry. A damaged entry is deleted, so that it is written again."""
        path = self._get_path(key)
        data = checksums.read_verified_bytes(path)
        if data is None:
            with contextlib.suppress(OSError):
                epath.Path(path).unlink()
            return None
        return safetensors.numpy.load(data)

    def write(self, key: FeatureKey, features: HostFeatures) -> None:
        checksums.write_verified_bytes(epath.Path(self._get_path(key)), safetensors.numpy.save(features))

    def write_in_background(self, keys: Sequence[FeatureKey], batch: dict[str, jax.Array]) -> None:
        """Writes the first `len(keys)` rows of a batch that is on a device. See `wait_for_writes`."""

        def write_batch() -> None:
            host_batch = jax.device_get(batch)
            entries = [
                (key, {name: a[row] for name, a in host_batch.items()}) for row, key in enumerate(keys)
            ]
            list(thread_map(lambda entry: self.write(*entry), entries, self.io_thread_count or 2, chunk=4))

        _submit_write(write_batch)

    def find_missing(self, keys: Sequence[FeatureKey]) -> list[FeatureKey]:
        paths = map(self._get_path, keys)
        if object_store.is_remote(self._directory):
            exist = thread_map(object_store.get_filesystem().exists, paths, self.io_thread_count)
        else:
            exist = map(os.path.exists, paths)
        return [key for key, exists in zip(keys, exist, strict=True) if not exists]

    def count_storable(self, entry_count: int, entry_bytes: int) -> int:
        """Returns how many of `entry_count` new entries this process may write.

        All processes share the cache, so each gets an equal part of the remaining capacity.
        """
        if not self._max_bytes:  # The cache is read-only.
            return 0
        file_sizes = object_store.list_file_sizes(self._directory)
        free_bytes = self._max_bytes - sum(
            size for name, size in file_sizes.items() if name.endswith(_SUFFIX)
        )
        if not object_store.is_remote(self._directory):
            os.makedirs(self._directory, mode=0o700, exist_ok=True)
            free_bytes = min(free_bytes, shutil.disk_usage(self._directory).free - _MIN_FREE_DISK_BYTES)
        storable_count = min(int(max(free_bytes, 0) / jax.process_count() // entry_bytes), entry_count)
        if storable_count < entry_count:
            logger.warning(
                f"the feature cache can hold {storable_count} of {entry_count} new entries; the others are "
                "recomputed. Run `webseg clean`, or set --config.engine.cache_gb or .cache_dir"
            )
        return storable_count

    def _get_path(self, key: FeatureKey) -> str:
        digest, view = key
        name = files.hash_bytes(f"{self._hash_view(view)} {digest}".encode())
        return f"{self._directory}/{name[:2]}/{name}{_SUFFIX}"


def _submit_write(write_batch: Callable[[], None]) -> None:
    _writer_slots.acquire()
    future = _writer_pool.submit(write_batch)
    future.add_done_callback(lambda _: _writer_slots.release())
    _pending_writes.append(future)


def wait_for_writes() -> None:
    """Blocks until all background writes have ended. A failed write costs only a later recomputation."""
    errors = []
    while _pending_writes:
        errors.append(_pending_writes.pop().exception())
    if error := next(filter(None, errors), None):
        logger.warning(f"some features were not cached ({error}); the next run computes them again")
