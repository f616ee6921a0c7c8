import contextlib
import errno
import os
import pathlib
import shutil
import subprocess
import sys

import numpy as np
import pytest

from data_prep.errors import UserError
from data_prep.storage import files, object_store
from tests.support import fake_object_store
from tests.tiny import ROOT
from webseg_jax.engine.checkpoints import CheckpointManager


def make_state(step):
    return {"step": np.array(step, np.int32), "params": {"kernel": np.full(4, step, np.float32)}}


def save_checkpoints(directory, steps):
    with contextlib.closing(CheckpointManager(directory)) as manager:
        manager.restore(make_state(0))
        for step in steps:
            manager.save(step, make_state(step))


def restore_step(directory):
    step, state = CheckpointManager(directory).restore(make_state(0))
    np.testing.assert_equal(state, make_state(step))
    return step


def corrupt_checkpoint(directory, step):
    if object_store.is_remote(directory):
        (directory / f"{step}.tar").write_bytes(b"truncated")
    else:
        for path in pathlib.Path(directory, str(step)).rglob("d/*"):
            path.write_bytes(b"truncated")


def list_steps(directory):
    return sorted(int(name.removesuffix(".tar")) for name in object_store.list_directory(directory))


@pytest.fixture(params=["local", "bucket"])
def directory(request, tmp_directory, monkeypatch):
    """A checkpoint directory with steps 5 and 6."""
    if request.param == "bucket":
        tmp_directory = fake_object_store.create_bucket(tmp_directory / "objects", monkeypatch)
    save_checkpoints(tmp_directory / "checkpoints", [5, 6])
    return tmp_directory / "checkpoints"


def test_save_keeps_two_latest_checkpoints(directory):
    save_checkpoints(directory, [7])
    assert list_steps(directory) == [6, 7]


def test_restore_skips_corrupt_checkpoint_without_deleting_it(directory):
    corrupt_checkpoint(directory, 6)
    assert restore_step(directory) == 5
    assert list_steps(directory) == [5, 6]


def test_save_keeps_valid_checkpoints_when_later_ones_are_corrupt(directory):
    corrupt_checkpoint(directory, 5)
    corrupt_checkpoint(directory, 6)
    save_checkpoints(directory, [1, 2])
    assert list_steps(directory) == [1, 2, 5, 6]
    assert restore_step(directory) == 2


def test_restore_raises_on_io_error_without_deleting(directory, monkeypatch):
    def raise_timeout(*_args, **_kwargs):
        raise TimeoutError(errno.ETIMEDOUT, os.strerror(errno.ETIMEDOUT))

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", raise_timeout)
        patch.setattr(fake_object_store.FakeObjectStore, "_open", raise_timeout)
        with pytest.raises(UserError, match=r"cannot read the checkpoint .*6.*timed out"):
            restore_step(directory)
    assert restore_step(directory) == 6


def test_save_reports_write_error_in_one_line(tmp_directory):
    """A file size limit makes writes fail as a full disk does."""
    directory = tmp_directory / "checkpoints"
    save_checkpoints(directory, [1])
    script = """
import gc, resource, sys
import numpy as np
from etils import epath
from data_prep.errors import UserError
from webseg_jax.engine.checkpoints import CheckpointManager

manager = CheckpointManager(epath.Path(sys.argv[1]))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
manager.save(2, {f"leaf{index}": np.random.default_rng(index).random(50_000) for index in range(8)})
try:
    manager.close()
except UserError as error:
    print(error, file=sys.stderr)
gc.collect()
"""
    command = [sys.executable, "-c", script, directory]
    environment = os.environ | {"TMPDIR": str(tmp_directory)}
    (line,) = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True
    ).stderr.splitlines()
    assert line.startswith(f"cannot write the checkpoint {directory}/2: {os.strerror(errno.EFBIG)} ")
    assert f"temporary directory {tmp_directory} " in line
    assert list_steps(directory) == [1]


def test_save_leaves_no_partial_files_when_checkpoint_directory_is_full(tmp_directory, monkeypatch):
    def raise_no_space(_directory):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    save_checkpoints(tmp_directory, [1])
    monkeypatch.setattr(files, "sync_directory", raise_no_space)
    with pytest.raises(UserError, match=f"cannot write the checkpoint .*2: {os.strerror(errno.ENOSPC)}; "):
        save_checkpoints(tmp_directory, [2])
    assert list_steps(tmp_directory) == [1]


def test_save_discards_partial_checkpoint_of_killed_process(tmp_directory):
    files.write_bytes(tmp_directory / ".checkpoint.partial" / "stale", b"truncated")
    save_checkpoints(tmp_directory, [1])
    assert list_steps(tmp_directory) == [1]
    assert not (tmp_directory / "1" / "stale").exists()


def test_save_replaces_corrupt_checkpoint_of_same_step(directory):
    corrupt_checkpoint(directory, 6)
    save_checkpoints(directory, [6])
    assert restore_step(directory) == 6
