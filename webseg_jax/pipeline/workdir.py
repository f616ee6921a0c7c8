"""Claims and locks a work directory."""

import contextlib
import time
import uuid
from collections.abc import Iterator

from etils import epath

from data_prep.errors import require
from data_prep.execution import process_group
from data_prep.storage import files, locks
from data_prep.storage.ownership import OutputKind, claim_output_directory

_TOKEN_FILE = ".hosts"
# A network file system shows another host's file within this time.
_VISIBILITY_TIMEOUT_SECONDS = 5.0
_POLL_INTERVAL_SECONDS = 0.2


def claim_workdir(workdir: epath.Path, kind: OutputKind = OutputKind.RUN) -> None:
    """Raises a UserError if `workdir` holds the user's files or another command's output."""
    process_group.run_on_main_process(lambda: claim_output_directory(workdir, kind, "--workdir"))


@contextlib.contextmanager
def lock_on_main_process(directory: epath.Path, wait: bool = False) -> Iterator[None]:
    """Locks `directory` on the main process, on behalf of the whole process group."""
    with contextlib.ExitStack() as stack:
        process_group.run_on_main_process(lambda: stack.enter_context(locks.lock_directory(directory, wait)))
        yield


@contextlib.contextmanager
def lock_workdir(workdir: epath.Path) -> Iterator[None]:
    """Locks `workdir`, and checks that all processes see the same directory."""
    with lock_on_main_process(workdir):
        if process_group.get_process_group().process_count > 1:
            _check_directory_is_shared(workdir)
        yield


def _check_directory_is_shared(directory: epath.Path) -> None:
    token_path = directory / _TOKEN_FILE

    def write_token() -> str:
        files.write_json(token_path, token := uuid.uuid4().hex)
        return token

    expected_token = process_group.run_on_main_process(write_token)
    deadline = time.monotonic() + _VISIBILITY_TIMEOUT_SECONDS
    while True:
        is_visible = token_path.exists() and files.read_json(token_path) == expected_token
        if is_visible or time.monotonic() > deadline:
            break
        time.sleep(_POLL_INTERVAL_SECONDS)
    require(
        all(process_group.get_process_group().all_gather(is_visible)),
        f"the hosts do not share {directory}; set --workdir to a gs:// path, or a disk that all mount",
    )
