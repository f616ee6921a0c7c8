"""I/O errors and extreme inputs end in the correct result, or in a one-line error."""

import contextlib
import errno
import itertools
import shutil

import numpy as np
import pytest

import webseg_jax
from data_prep.storage import files
from tests import tiny
from webseg_jax.cli import main


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_learn_gives_same_model_after_repeated_write_errors(
    error, synthetic_data_directory, tmp_directory, capsys, single_device
):
    def run_learn_command(name):
        flags = tiny.make_flags(inference__crf=False, engine__cache_dir=tmp_directory / f"{name}-cache")
        data = str(synthetic_data_directory / "train")
        return main(["learn", "car", "--data", data, "--workdir", str(tmp_directory / name), *flags])

    @contextlib.contextmanager
    def open_failing_writer(path, *args, **kwargs):
        """Fails for every fifth new file, after its content has been written."""
        with open_atomic_writer(path, *args, **kwargs) as file:
            yield file
            if not path.exists() and next(new_file_indices) % 5 == 4:
                raise error

    open_atomic_writer = files.open_atomic_writer
    new_file_indices = itertools.count()
    failure_count = 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "open_atomic_writer", open_failing_writer)
        while status := run_learn_command("interrupted"):
            assert status in (2, 130)
            assert capsys.readouterr().err.splitlines()[-1].startswith("webseg: ")
            failure_count += 1
    assert failure_count > 4
    assert not list(tmp_directory.glob("interrupted/stages/*/.*.partial"))
    assert run_learn_command("uninterrupted") == 0
    actual, expected = (
        (tmp_directory / name / "model/model.safetensors").read_bytes()
        for name in ("interrupted", "uninterrupted")
    )
    assert actual == expected


def test_learn_trains_on_extreme_shapes_and_warns_of_rare_classes(tmp_directory, capsys):
    for index, shape in enumerate([(1, 1), (2, 4000), (3000, 3), (30, 40), (40, 30)]):
        image = tiny.make_random_image(index, (*shape, 3))
        tiny.save_image(tmp_directory / "data" / "ab"[index % 2] / f"{index}.png", image)
    argv = ["learn", "--data", str(tmp_directory / "data"), "--workdir", str(tmp_directory / "run")]
    assert main([*argv, *tiny.make_flags(inference__crf=False)]) == 0
    stderr = capsys.readouterr().err
    assert (
        stderr.index("few images show a (3), b (2)")
        < stderr.index("few images lack a, b")
        < stderr.index("seeds")
    )


def test_learn_accepts_at_most_254_classes(tmp_directory):
    for index in range(255):
        tiny.save_image(tmp_directory / f"data/c{index}/a.png", tiny.make_random_image(index))
    options = {"workdir": tmp_directory / "run", "data": tmp_directory / "data"}
    config = tiny.make_config(inference__crf=False)
    with pytest.raises(webseg_jax.UserError, match="the limit is 254"):
        webseg_jax.learn(config=config, **options)
    shutil.rmtree(tmp_directory / "data/c0")
    webseg_jax.learn(config=config, **options)
    model = webseg_jax.load(tmp_directory / "run", allow_code=True)
    assert len(model.classes) == 255
    assert np.max(model.predict(tiny.make_random_image(0))) < 255
