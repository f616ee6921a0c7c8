"""Orbax checkpoints of the training state, written in the background.

The state is replicated, so the main process writes it alone, and any number of hosts can restore it.
In an object store, a checkpoint is one tar file of the Orbax directory, which makes the write atomic.
"""

import contextlib
import functools
import io
import logging
import os
import re
import shutil
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from etils import epath

from data_prep.errors import UserError
from data_prep.execution import process_group
from data_prep.execution.progress import logger
from data_prep.storage import files, locks, object_store
from webseg_jax.engine.train_step import TrainState

FORMAT = 1


class CorruptCheckpointError(UserError):
    """A checkpoint's files were read, but they do not hold a state of the expected structure."""


class CheckpointManager:
    """Keeps the two latest valid checkpoints of a directory, so that one remains if the other is corrupt."""

    def __init__(self, directory: epath.Path) -> None:
        self._directory = directory
        self._is_remote = object_store.is_remote(directory)
        self._is_main_process = process_group.get_process_group().process_index == 0
        self._latest_valid_step = 0
        self._executor = ThreadPoolExecutor(1)
        self._pending_write: Future[None] | None = None

    def save(self, step: int, state: TrainState) -> None:
        """Copies `state` and starts writing it. A write error is raised by the next `save` or by `close`."""
        if self._is_main_process:
            host_state = jax.tree.map(np.array, jax.device_get(state))  # The next step donates `state`.
            self._wait_for_write()
            self._pending_write = self._executor.submit(self._write_checkpoint, step, host_state)

    def restore(self, initial_state: TrainState) -> tuple[int, TrainState]:
        """Returns the step and the host state of the latest valid checkpoint, or else (0, `initial_state`).

        It deletes nothing. A corrupt checkpoint is skipped, and an I/O error is raised on all hosts.
        """
        read_state = functools.cache(functools.partial(self._read_state, initial_state))

        def find_latest_valid_step() -> int:
            for step in self._list_steps():
                try:
                    read_state(step)
                    return step
                except CorruptCheckpointError as error:
                    logger.warning(f"{error}; skipping it")
            return 0

        step = self._latest_valid_step = process_group.run_on_main_process(find_latest_valid_step)
        return step, read_state(step) if step else initial_state

    def close(self) -> None:
        """Waits for the write in progress, if any."""
        self._executor.shutdown()
        self._wait_for_write()

    def _wait_for_write(self) -> None:
        pending_write, self._pending_write = self._pending_write, None
        if pending_write:
            pending_write.result()

    def _write_checkpoint(self, step: int, state: TrainState) -> None:
        path = self._get_path(step)
        try:
            # After a write error, TensorStore's pending writes recreate deleted files and directories. So
            # Orbax never writes in `self._directory`, and the cleanup of its own directory may fail.
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
                staging_path = epath.Path(temporary_directory, str(step))
                _save_with_orbax(staging_path, {"format": FORMAT, "state": state})
                (_publish_archive if self._is_remote else _publish_directory)(staging_path, path)
        except OSError as error:
            raise UserError(
                f"cannot write the checkpoint {path}: {error.strerror or error}; earlier checkpoints are "
                "kept, so correct that and run the same command to resume"
            ) from error
        # A later step on disk is a corrupt checkpoint, and must not count as one of the two that are kept.
        for old_step in self._list_steps():
            if old_step < self._latest_valid_step:
                old_path = self._get_path(old_step)
                locks.verify_locks(old_path)
                old_path.unlink() if self._is_remote else old_path.rmtree()
        self._latest_valid_step = step

    def _read_state(self, expected_state: TrainState, step: int) -> TrainState:
        path = self._get_path(step)
        # Orbax raises the same exception types for I/O errors and for corruption, so it reads a local copy.
        with tempfile.TemporaryDirectory() as temporary_directory:
            local_path = epath.Path(temporary_directory, str(step))
            try:
                if self._is_remote:
                    with tarfile.open(fileobj=io.BytesIO(path.read_bytes())) as archive:
                        archive.extractall(local_path, filter="data")
                else:
                    shutil.copytree(path, local_path, copy_function=shutil.copyfile)
            except tarfile.TarError as error:
                raise CorruptCheckpointError(f"the checkpoint {path} is corrupt ({error})") from error
            except OSError as error:
                reason = error.args[0][0][2] if isinstance(error, shutil.Error) else error.strerror or error
                raise UserError(
                    f"cannot read the checkpoint {path}: {reason}; correct that and run the command again"
                ) from error
            return _restore_with_orbax(local_path, expected_state, path)

    def _get_path(self, step: int) -> epath.Path:
        return self._directory / (f"{step}.tar" if self._is_remote else str(step))

    def _list_steps(self) -> list[int]:
        """Returns the steps of the stored checkpoints, latest first."""
        names = (name.removesuffix(".tar") for name in object_store.list_directory(self._directory))
        return sorted(map(int, filter(str.isdecimal, names)), reverse=True)


@contextlib.contextmanager
def _open_checkpointer() -> Iterator[tuple[Any, Any]]:
    """Yields the `orbax.checkpoint` module, and a checkpointer that does not wait for other hosts."""
    import orbax.checkpoint as ocp  # Deferred: the import takes about 1 s, and short runs do not need it.

    process_index = jax.process_index()
    options = ocp.options.MultiprocessingOptions(process_index, {process_index}, f"host{process_index}")
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=options)
    _suppress_closed_event_loop_errors()
    # Orbax logs tracebacks of the errors that it also raises.
    loggers = [logging.getLogger(name) for name in ("absl", "asyncio")]

    def reject_record(_record: logging.LogRecord) -> bool:
        return False

    for library_logger in loggers:
        library_logger.addFilter(reject_record)
    try:
        yield ocp, ocp.Checkpointer(handler, multiprocessing_options=options)
    finally:
        for library_logger in loggers:
            library_logger.removeFilter(reject_record)


@functools.cache
def _suppress_closed_event_loop_errors() -> None:
    """After an error, Orbax closes its event loop while TensorStore operations are still in flight.

    Each of them would print a traceback when it completes.
    """
    previous_hook = sys.unraisablehook

    def handle_unraisable(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            previous_hook(unraisable)

    sys.unraisablehook = handle_unraisable


def _save_with_orbax(staging_path: epath.Path, content: dict[str, Any]) -> None:
    """Writes a checkpoint under the temporary directory, or raises an OSError that names that directory."""
    with _open_checkpointer() as (ocp, checkpointer):
        try:
            checkpointer.save(staging_path, args=ocp.args.StandardSave(content))
        except (OSError, ValueError) as error:
            # TensorStore reports an operating system error as a ValueError with this payload.
            match = re.search(r"os_error_code='(\d+)'", str(error))
            if not (error_code := int(match[1]) if match else getattr(error, "errno", None)):
                raise
            reason = f"{os.strerror(error_code)} in the temporary directory {tempfile.gettempdir()} (TMPDIR)"
            raise OSError(error_code, reason) from error


def _publish_archive(staging_path: epath.Path, path: epath.Path) -> None:
    """Writes the directory `staging_path` as the tar file `path`, atomically."""
    with files.open_atomic_writer(path) as file, tarfile.open(fileobj=file, mode="w") as archive:
        archive.add(staging_path, ".")


def _publish_directory(staging_path: epath.Path, path: epath.Path) -> None:
    """Copies the directory `staging_path` to `path` atomically. An error leaves no partial files."""
    partial_path = path.parent / f".checkpoint{object_store.PARTIAL_SUFFIX}"
    partial_path.rmtree(missing_ok=True)  # It exists if a process was killed during this function.
    try:
        object_store.copy_files(staging_path, partial_path, object_store.list_file_sizes(staging_path))
        files.sync_directory(partial_path)
        path.rmtree(missing_ok=True)  # It exists if `restore` skipped it as corrupt.
        partial_path.rename(path)
    finally:
        shutil.rmtree(partial_path, ignore_errors=True)


def _restore_with_orbax(local_path: epath.Path, expected_state: TrainState, path: epath.Path) -> TrainState:
    """Returns the state in `local_path`, which is a copy of the checkpoint `path`."""
    with _open_checkpointer() as (ocp, checkpointer):
        try:
            # The version is read first, because a later format may have another structure.
            version = int(checkpointer.restore(local_path)["format"])
            files.check_format_version({"format": version}, FORMAT, path)
            expected_content = {"format": FORMAT, "state": jax.device_get(expected_state)}
            return checkpointer.restore(local_path, args=ocp.args.StandardRestore(expected_content))["state"]
        except (UserError, MemoryError):
            raise
        except Exception as error:  # Orbax and TensorStore report corruption with many exception types.
            raise CorruptCheckpointError(
                f"the checkpoint {path} is corrupt ({type(error).__name__})"
            ) from error
