import errno
import sys
import types

import pytest

import webseg_jax
from webseg_jax.cli import main


class HttpError(Exception):
    """Like `gcsfs.retry.HttpError`, it is not an OSError."""


@pytest.mark.parametrize(
    ("error", "expected_status", "message"),
    [
        (webseg_jax.UserError("first\nsecond"), 2, "first second"),
        (OSError(errno.ENOSPC, "No space left on device", "file"), 2, "file: No space left on device"),
        (HttpError("Service Unavailable, 503"), 2, "Service Unavailable, 503"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_main_reports_error_in_one_line(error, expected_status, message, monkeypatch, capsys):
    def raise_error(workdir):
        raise error

    monkeypatch.setitem(
        sys.modules, "gcsfs.retry", types.SimpleNamespace(HttpError=HttpError, RETRIABLE_EXCEPTIONS=())
    )
    monkeypatch.setattr("webseg_jax.workflows.clean.clean", raise_error)
    assert main(["clean"]) == expected_status
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("webseg: ") and message in line
