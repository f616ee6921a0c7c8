import os

import pytest

from data_prep.errors import UserError
from data_prep.storage import files


@pytest.fixture
def synced_inodes(monkeypatch):
    inodes = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: inodes.append(os.fstat(descriptor).st_ino))
    return inodes


def test_write_bytes_syncs_file_then_directory_only_if_durable(tmp_directory, synced_inodes):
    files.write_bytes(tmp_directory / "mask.png", b"1")
    assert synced_inodes == []
    files.write_json(tmp_directory / "done.json", {}, durable=True)
    assert synced_inodes == [os.stat(path).st_ino for path in (tmp_directory / "done.json", tmp_directory)]


def test_sync_directory_syncs_every_file_and_directory(tmp_directory, synced_inodes):
    files.write_bytes(tmp_directory / "shards" / "0.tar", b"1")
    files.sync_directory(tmp_directory)
    paths = (tmp_directory, tmp_directory / "shards", tmp_directory / "shards" / "0.tar")
    assert set(synced_inodes) == {os.stat(path).st_ino for path in paths}


def test_open_atomic_writer_keeps_old_content_after_exception(tmp_directory):
    path = tmp_directory / "a.txt"
    files.write_bytes(path, b"old")
    with pytest.raises(KeyboardInterrupt), files.open_atomic_writer(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert os.listdir(tmp_directory) == ["a.txt"]
    assert path.read_bytes() == b"old"


def test_cache_directory_is_optional_if_it_cannot_be_created(tmp_directory, monkeypatch):
    (tmp_directory / "file").write_bytes(b"")
    monkeypatch.setenv("WEBSEG_CACHE", str(tmp_directory / "file" / "cache"))
    assert files.get_optional_cache_directory("compiled") is None
    with pytest.raises(UserError, match="set WEBSEG_CACHE"):
        files.get_cache_directory("compiled")
