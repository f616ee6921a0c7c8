import pytest

import webseg_jax
from data_prep.storage import files
from data_prep.storage.ownership import OutputKind, claim_output_directory
from webseg_jax.config import serialize_config

CURRENT_STAGE = "stages/head-0123456789abcdef"
SUPERSEDED_STAGE = "stages/head-fedcba9876543210"


@pytest.fixture(autouse=True)
def empty_cache(tmp_directory, monkeypatch):
    monkeypatch.setenv("WEBSEG_CACHE", str(tmp_directory / "cache"))


def write_run(directory, finished):
    files.write_json(directory / "config.json", serialize_config(webseg_jax.load_config()))
    files.write_json(
        directory / "results.json", {"finished": finished, "stages": [{"folder": CURRENT_STAGE}]}
    )


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize(("kind", "run_path"), [(OutputKind.RUN, "."), (OutputKind.SWEEP, "points/0")])
def test_clean_deletes_superseded_stage_of_finished_run_in_path_with_brackets(
    kind, run_path, finished, tmp_directory
):
    workdir = tmp_directory / "run [v2]"
    claim_output_directory(workdir, kind)
    write_run(workdir / run_path, finished)
    kept_paths = [workdir / CURRENT_STAGE / "done.json", workdir / "stages/notes.txt"]
    for path in [*kept_paths, workdir / SUPERSEDED_STAGE / "done.json"]:
        files.write_bytes(path, b"12345")
    assert webseg_jax.clean(workdir) == (5 if finished else 0)
    assert (workdir / SUPERSEDED_STAGE).exists() != finished
    assert all(path.exists() for path in kept_paths)


def test_clean_rejects_directory_that_is_not_work_directory(tmp_directory):
    write_run(tmp_directory, finished=True)
    with pytest.raises(webseg_jax.UserError, match="is not a work directory"):
        webseg_jax.clean(tmp_directory)
