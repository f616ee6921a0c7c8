"""The `webseg` command: parses the arguments, calls a handler, and maps exceptions to exit statuses."""

import contextlib
import gc
import io
import logging
import os
import signal
import sys
import time
import traceback
import warnings
from argparse import Namespace
from collections.abc import Sequence
from typing import NoReturn

import webseg_jax
from data_prep.errors import UserError
from data_prep.execution import process_group
from webseg_jax.cli.parser import parse_arguments

_logger = logging.getLogger("webseg")
_USER_ERROR_STATUS = 2
_MAIN_PROCESS_EXIT_DELAY_SECONDS = 2


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command in `argv` (default: `sys.argv[1:]`), and returns its exit status."""
    _configure_logging()
    try:
        _run_handler(parse_arguments(sys.argv[1:] if argv is None else argv))
    except UserError as error:
        return _report_failure(str(error), _USER_ERROR_STATUS)
    except BrokenPipeError:  # The reader of standard output, such as `head`, has exited.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # The flush at exit would fail again.
        return 128 + signal.SIGPIPE
    except OSError as error:
        path_prefix = f"{error.filename}: " if error.filename else ""
        message = f"{path_prefix}{error.strerror or error}; correct that and run the command again"
        return _report_failure(message, _USER_ERROR_STATUS)
    except KeyboardInterrupt:
        return _report_failure("interrupted; run the same command to resume", 128 + signal.SIGINT)
    except Exception:
        if process_group.get_process_group().process_count == 1:
            raise
        traceback.print_exc()
        return _report_failure("a process has failed; run the same command on every host to resume", 1)
    return 0


def run_console_script() -> NoReturn:
    """Runs `main` and exits. Garbage collection is reduced, as it would repeatedly scan JAX's modules."""
    gc.set_threshold(5000)
    status = main()
    gc.freeze()
    sys.exit(status)


def _configure_logging() -> None:
    handler = logging.StreamHandler()
    # On a terminal, the escape sequence erases the progress bar before each message.
    handler.setFormatter(logging.Formatter("\r\033[K%(message)s" if sys.stderr.isatty() else "%(message)s"))
    _logger.handlers = [handler]
    _logger.propagate = False
    _logger.setLevel(logging.INFO)
    warnings.filterwarnings("ignore", module="PIL")  # Image validation logs its own one-line message.


def _run_handler(arguments: Namespace) -> None:
    from data_prep.storage import object_store  # Deferred, so that --help does not import it.

    cluster = [getattr(arguments, name, None) for name in ("coordinator", "num_processes", "process_id")]
    if getattr(arguments, "distributed", False) or any(cluster):
        webseg_jax.distribute(*cluster)
    is_main_process = process_group.get_process_group().process_index == 0
    _logger.setLevel(logging.INFO if is_main_process else logging.ERROR)
    with (
        object_store.translate_errors(),
        contextlib.redirect_stdout(sys.stdout if is_main_process else io.StringIO()),
    ):
        arguments.handler(arguments)


def _report_failure(message: str, status: int) -> int:
    _logger.error("webseg: %s", " ".join(message.splitlines()))
    group = process_group.get_process_group()
    if group.process_count > 1:
        # A normal exit waits for the other processes, which may be blocked on this one. The exit of the
        # main process terminates the others, so it is delayed until they have logged their errors.
        if group.process_index == 0:
            time.sleep(_MAIN_PROCESS_EXIT_DELAY_SECONDS)
        os._exit(status)
    return status
