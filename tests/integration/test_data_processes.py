import subprocess
import sys

from data_prep.datasets import validation
from data_prep.datasets.dataset import Dataset, Record
from data_prep.execution import parallel
from data_prep.importers import import_dataset
from data_prep.storage.files import Blob


def test_validate_dataset_gives_same_result_in_processes(
    synthetic_data_directory, tmp_directory, monkeypatch
):
    dataset = validation.add_content_digests(import_dataset(synthetic_data_directory / "train"), True)
    dataset += Dataset(
        dataset.classes, (Record("bad", Blob(str(synthetic_data_directory / "train/classes.txt"))),)
    )
    options = {"classes": dataset.classes, "keep_masks": False}
    expected = validation.validate_dataset(tmp_directory / "threads", dataset, **options)
    monkeypatch.setattr(parallel, "_MIN_ITEMS_PER_PROCESS", 2)
    assert validation.validate_dataset(tmp_directory / "processes", dataset, **options) == expected
    assert (len(expected), len(expected.rejected_records)) == (12, 1)


def test_inspect_command_does_not_import_jax(synthetic_data_directory, tmp_directory, pytestconfig):
    program = "import sys, webseg_jax.cli as cli; sys.exit(cli.main() or 'jax' in sys.modules)"
    arguments = ["inspect", str(synthetic_data_directory / "val"), "--out", str(tmp_directory / "page.html")]
    assert (
        subprocess.run([sys.executable, "-c", program, *arguments], cwd=pytestconfig.rootpath).returncode == 0
    )
