"""Exclusive locks on a directory. A lock is released when its process dies."""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from data_prep.errors import UserError
from data_prep.storage import object_store

LOCK_FILE = ".lock"
HEARTBEAT_INTERVAL_SECONDS = 3.0  # GCS accepts one write per second to an object.
_HEARTBEATS_UNTIL_EXPIRY = 10
_RELEASED = b""  # The content of a lock object that has no owner.


class _Lease:
    """A lock on a gs:// directory: an object that contains its owner's token.

    Every write has a generation precondition, so only one of several concurrent writers succeeds. The
    owner rewrites the object periodically; a lease whose generation stops changing has expired.
    """

    def __init__(self, directory: epath.Path) -> None:
        self.directory = directory
        self._path = os.fspath(directory / LOCK_FILE)
        self._token = uuid.uuid4().hex.encode()
        self._mutex = threading.Lock()
        self._renewal_time = 0.0
        self._is_lost = False

    def try_acquire(self) -> bool:
        """Returns False as soon as another process proves to be alive."""
        generation, owner = self._read_state()
        if owner != _RELEASED:
            for _ in range(_HEARTBEATS_UNTIL_EXPIRY):
                time.sleep(HEARTBEAT_INTERVAL_SECONDS)
                current_generation, owner = self._read_state()
                if owner == _RELEASED:
                    generation = current_generation
                    break
                if current_generation != generation:
                    return False
        return self._write_token(generation)

    def renew(self) -> None:
        with self._mutex:
            generation, owner = self._read_state()
            self._is_lost = self._is_lost or owner != self._token or not self._write_token(generation)

    def release(self) -> None:
        """Overwrites the token, because gcsfs has no conditional delete."""
        generation, owner = self._read_state()
        self._is_lost = self._is_lost or owner != self._token
        if not self._is_lost:
            self._write_if_unchanged(_RELEASED, generation)

    def verify_ownership(self) -> None:
        # After a network outage or a suspension, the lease may have expired without a failed heartbeat.
        if time.time() - self._renewal_time > HEARTBEAT_INTERVAL_SECONDS * _HEARTBEATS_UNTIL_EXPIRY / 2:
            self.renew()
        self.raise_if_lost()

    def raise_if_lost(self) -> None:
        if self._is_lost:
            raise UserError(
                f"this run lost its lock on {self.directory} to another run, and has stopped; "
                "wait for the other run to end, then run the command again"
            )

    def _read_state(self) -> tuple[int, bytes]:
        """Returns (generation, owner token). Generation 0 denotes a missing object, as in the GCS API."""
        filesystem = object_store.get_filesystem()
        try:
            return int(filesystem.info(self._path)["generation"]), filesystem.cat_file(self._path)
        except FileNotFoundError:
            return 0, _RELEASED

    def _write_token(self, generation: int) -> bool:
        start_time = time.time()
        is_owner = self._write_if_unchanged(self._token, generation)
        if is_owner:
            self._renewal_time = start_time
        return is_owner

    def _write_if_unchanged(self, content: bytes, generation: int) -> bool:
        try:
            object_store.get_filesystem().pipe_file(self._path, content, if_generation_match=generation)
        except OSError:
            current_generation, current_content = self._read_state()
            if current_generation == generation:
                raise  # The precondition was not the cause.
            # gcsfs retries a write whose response was lost, and the retry then fails its precondition.
            return current_content == content
        return True


_active_leases: list[_Lease] = []


@contextlib.contextmanager
def lock_directory(directory: epath.Path, wait: bool = False) -> Iterator[None]:
    """Locks `directory`. If another run holds the lock, blocks with `wait` and raises `UserError` without."""
    in_use_error = UserError(
        f"another run is using {directory}; wait for it to end, or use another directory"
    )
    with contextlib.ExitStack() as stack:
        if object_store.is_remote(directory):
            lease = _Lease(directory)
            while not lease.try_acquire():
                if not wait:
                    raise in_use_error
            stack.enter_context(_maintain_lease(lease))
        else:
            try:
                stack.enter_context(filelock.FileLock(directory / LOCK_FILE, timeout=-1 if wait else 0))
            except filelock.Timeout:
                raise in_use_error from None
        yield


def verify_locks(path: epath.PathLike) -> None:
    """Raises `UserError` if this process has lost its lock on `path` or on a directory that contains it."""
    for lease in list(_active_leases):
        if f"{os.fspath(path)}/".startswith(f"{lease.directory}/"):
            lease.verify_ownership()


@contextlib.contextmanager
def _maintain_lease(lease: _Lease) -> Iterator[None]:
    """Renews an acquired lease in a background thread, and releases it on exit."""
    stop_event = threading.Event()

    def send_heartbeats() -> None:
        while not stop_event.wait(HEARTBEAT_INTERVAL_SECONDS):
            # The next heartbeat retries. If the failure persists, `verify_locks` raises it before a write.
            with contextlib.suppress(Exception):
                lease.renew()

    thread = threading.Thread(target=send_heartbeats, daemon=True)
    thread.start()
    _active_leases.append(lease)
    try:
        yield
    finally:
        _active_leases.remove(lease)
        stop_event.set()
        thread.join()
        lease.release()
    lease.raise_if_lost()
