import shutil

import pytest
from PIL import Image

import webseg_jax
from data_prep.storage import files
from tests import tiny


def run_until(stage_name, workdir, **options):
    """Returns the results, and the row of the stage `stage_name`."""
    results = webseg_jax.learn(workdir=workdir, config=tiny.make_config(), until=stage_name, **options)
    return results, results["stages"][-1]


@pytest.mark.parametrize("stage_name", ["data", "web"])
def test_learn_excludes_near_duplicate_of_validation_image(
    stage_name, synthetic_data_directory, tmp_directory
):
    data = shutil.copytree(synthetic_data_directory / "web", tmp_directory / "data")
    validation_image = min((synthetic_data_directory / "val/images").iterdir())
    with Image.open(validation_image) as image:
        tiny.save_image(data / "car/copy.jpg", image.resize((160, 120)), quality=80)
    inputs = {"data": data} if stage_name == "data" else {"sources": f"folder:{data}"}
    results, stage = run_until(
        stage_name, tmp_directory / "run", val=synthetic_data_directory / "val", **inputs
    )
    assert (stage["images"], stage["rejected"]) == (40, 1)
    assert list(results["twins"].values()) == ["car/copy.jpg"]
    assert "near-duplicate of the validation image" in (tmp_directory / "run/report.html").read_text()


def test_learn_rejects_validation_data_that_covers_training_data(synthetic_data_directory, tmp_directory):
    data = synthetic_data_directory / "val"
    with pytest.raises(webseg_jax.UserError, match="near-duplicates of --val"):
        run_until("data", tmp_directory, data=data, val=data)


def test_learn_rejects_class_without_readable_image(tmp_directory):
    tiny.save_image(tmp_directory / "data/cat/a.png", tiny.make_random_image(0))
    files.write_bytes(tmp_directory / "data/dog/a.png", b"")
    with pytest.raises(webseg_jax.UserError, match="no readable image shows dog"):
        run_until("data", tmp_directory / "run", data=tmp_directory / "data")
