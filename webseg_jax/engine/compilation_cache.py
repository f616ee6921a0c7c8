"""The persistent cache of compiled programs.

JAX's own file cache writes in place and never replaces an entry, so a full disk or a killed process leaves a
truncated entry that causes a warning in every later run. This one writes atomically and stores a checksum.
"""

import contextlib

import jax
from etils import epath
from jax._src import compilation_cache
from jax._src.compilation_cache_interface import CacheInterface

from data_prep.storage import checksums, files


class AtomicCompilationCache(CacheInterface):
    """One file per program. A damaged entry is a miss, and a failed write is ignored."""

    def __init__(self, directory: str) -> None:
        self._path = epath.Path(directory)

    def get(self, key: str) -> bytes | None:
        return checksums.read_verified_bytes(str(self._path / f"{key}-cache"))

    def put(self, key: str, value: bytes) -> None:
        with contextlib.suppress(OSError):
            checksums.write_verified_bytes(self._path / f"{key}-cache", value)


def enable_compilation_cache() -> None:
    """Stores compiled programs in webseg's cache directory, unless JAX already has a cache directory."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    directory = files.get_optional_cache_directory("compiled")
    if directory is None:
        return
    jax.config.update("jax_compilation_cache_dir", str(directory))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    # JAX has no public way to supply a cache implementation.
    compilation_cache.get_file_cache = lambda path: (AtomicCompilationCache(path), path)
    compilation_cache.reset_cache()
