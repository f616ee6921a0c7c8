import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from data_prep.errors import UserError
from data_prep.storage import files, locks, object_store
from tests.support.fake_object_store import FakeObjectStore


def wait_until(condition):
    end_time = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < end_time
        time.sleep(0.01)


@pytest.mark.parametrize("is_remote", [False, True])
def test_lock_directory_refuses_second_holder_until_release(tmp_directory, bucket, is_remote):
    directory = bucket / "run" if is_remote else tmp_directory
    for _ in range(2):
        with (
            locks.lock_directory(directory),
            pytest.raises(UserError, match="another run is using"),
            locks.lock_directory(directory),
        ):
            pass


def test_lock_directory_admits_one_of_concurrent_writers(bucket, monkeypatch):
    """Every thread reads a free lock before any writes it, so only the precondition separates them."""
    write_barrier = threading.Barrier(3)
    exit_barrier = threading.Barrier(3)
    pipe_file = FakeObjectStore.pipe_file

    def write_simultaneously(self, path, value, if_generation_match):
        if if_generation_match == 0:
            write_barrier.wait(20)
        pipe_file(self, path, value, if_generation_match)

    def try_lock(_):
        try:
            with locks.lock_directory(bucket / "run"):
                exit_barrier.wait(20)
                return True
        except UserError:
            exit_barrier.wait(20)
            return False

    monkeypatch.setattr(FakeObjectStore, "pipe_file", write_simultaneously)
    with ThreadPoolExecutor(3) as pool:
        assert sorted(pool.map(try_lock, range(3))) == [False, False, True]


def test_lock_directory_takes_over_expired_lease(bucket, monkeypatch):
    monkeypatch.setattr(locks, "HEARTBEAT_INTERVAL_SECONDS", 0.01)
    lock_path = bucket / "run" / locks.LOCK_FILE
    lock_path.write_bytes(b"killed process")
    with locks.lock_directory(bucket / "run"):
        assert lock_path.read_bytes() not in (b"killed process", b"")


def test_lock_directory_continues_heartbeat_after_failed_write(bucket, monkeypatch):
    pipe_file = FakeObjectStore.pipe_file
    writes = []

    def fail_first_heartbeat(self, path, value, if_generation_match):
        writes.append(value)
        if len(writes) == 2:
            raise OSError("timeout")
        pipe_file(self, path, value, if_generation_match)

    monkeypatch.setattr(FakeObjectStore, "pipe_file", fail_first_heartbeat)
    with locks.lock_directory(bucket / "run"):
        wait_until(lambda: len(writes) >= 4)
        files.write_json(bucket / "run" / "result.json", 1)
    assert files.read_json(bucket / "run" / "result.json") == 1


def test_lock_directory_stops_writes_after_lease_is_lost(bucket):
    lock_path = bucket / "run" / locks.LOCK_FILE

    def write_until_refused():
        object_store.get_filesystem().pipe_file(str(lock_path), b"another run")
        wait_until(lambda: files.write_json(bucket / "run" / "stages" / "a.json", 1))

    with pytest.raises(UserError, match="lost its lock"), locks.lock_directory(bucket / "run"):
        write_until_refused()
    assert lock_path.read_bytes() == b"another run"
