import shutil

import jax
import numpy as np
import pytest

import webseg_jax
from data_prep.storage import files
from tests import tiny
from webseg_jax.cli import main


@pytest.fixture(scope="module")
def web_source(synthetic_data_directory):
    return f"folder:{synthetic_data_directory}/web"


@pytest.fixture(scope="module")
def base_workdir(web_source, tmp_path_factory):
    """The work directory of a model with the classes `car` and `fish`."""
    workdir = files.resolve_path(tmp_path_factory.mktemp("base"))
    config = tiny.make_config(inference__crf=False)
    webseg_jax.learn(["car", "fish"], workdir=workdir, sources=web_source, config=config)
    return workdir


def read_model_files(workdir):
    return {path.name: path.read_bytes() for path in (workdir / "model").iterdir()}


def test_extend_twice_preserves_base_model(base_workdir, web_source, synthetic_data_directory, tmp_directory):
    base_model_files = read_model_files(base_workdir)
    config = tiny.make_config(graft__input__size=48, graft__train__steps=5)
    options = {"sources": web_source, "allow_code": True, "config": config}
    results = webseg_jax.extend(
        base_workdir,
        "house",
        workdir=tmp_directory / "first",
        val=synthetic_data_directory / "val",
        **options,
    )
    scored_stages = [stage["name"] for stage in results["stages"] if "old" in stage]
    assert scored_stages == ["eval-base-model", "classifier-extension"]
    webseg_jax.extend(tmp_directory / "first", ["balloon"], workdir=tmp_directory / "second", **options)

    base_model = webseg_jax.load(base_workdir, allow_code=True)
    model = webseg_jax.load(tmp_directory / "second", allow_code=True)
    assert model.classes == (*base_model.classes, "house", "balloon")
    assert model.inference == base_model.inference
    assert model.replay_captions == ()
    old_class_variables = jax.tree.map(
        lambda base, extended: extended[..., : base.shape[-1]], base_model.variables, model.variables
    )
    tiny.assert_trees_close(old_class_variables, base_model.variables, rtol=0)
    assert np.abs(model.variables["params"]["head"]["classifier"]["kernel"][:, 3:]).max(0).min() > 0
    assert read_model_files(base_workdir) == base_model_files

    # `eval` still excludes a training image of the base model.
    base_image_name = min(files.read_json(base_workdir / "trained_on.json")["looks"].values())
    shutil.copytree(synthetic_data_directory / "val", tmp_directory / "val")
    shutil.copy(synthetic_data_directory / "web" / base_image_name, tmp_directory / "val/images/000.jpg")
    scores = webseg_jax.evaluate(model, tmp_directory / "val")
    assert (scores["images"], scores["twins"]) == (5, {"000.jpg": base_image_name})


def test_extend_runs_with_incremental_config(base_workdir, web_source, tmp_directory, single_device):
    config = tiny.make_incremental_config(
        "15-5", **{"new.caption_tags": False, "caption_filter.threshold": 0.0}
    )
    webseg_jax.extend(
        base_workdir, "house", workdir=tmp_directory, sources=web_source, allow_code=True, config=config
    )
    model = webseg_jax.load(tmp_directory, allow_code=True)
    assert model.classes[1:] == ("car", "fish", "house")
    assert model.predict(tiny.make_random_image(0, (60, 80, 3))).shape == (60, 80)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("Car --workdir {workdir}", "already has the class 'Car'"),
        ("zebra --workdir {workdir}", "no images of 'zebra'"),
        ("house --workdir {base_workdir}", "the model to extend"),
        ("house --workdir {workdir} --config bootstrap", "cannot extend"),
    ],
)
def test_extend_command_reports_invalid_input_in_one_line(
    base_workdir, web_source, tmp_directory, capsys, arguments, expected_message
):
    workdir = tmp_directory / "run"
    arguments = arguments.format(workdir=workdir, base_workdir=base_workdir).split()
    assert main(["extend", str(base_workdir), "--allow-code", "--source", web_source, *arguments]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert expected_message in message
    assert not workdir.exists()
