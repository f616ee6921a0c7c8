import errno
import os

from webseg_jax.engine.compilation_cache import AtomicCompilationCache


def test_truncated_entry_is_a_miss_and_is_replaced(tmp_directory):
    cache = AtomicCompilationCache(str(tmp_directory))
    cache.put("key", b"executable" * 10)
    (entry,) = tmp_directory.iterdir()
    entry.write_bytes(entry.read_bytes()[:50])
    assert cache.get("key") is None
    cache.put("key", b"recompiled")
    assert cache.get("key") == b"recompiled"


def test_put_on_full_disk_leaves_no_entry(tmp_directory, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", raise_disk_full)
    AtomicCompilationCache(str(tmp_directory)).put("key", b"executable")
    assert not list(tmp_directory.iterdir())
