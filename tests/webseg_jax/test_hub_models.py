"""`load("hf://...")`, against a hub on loopback."""

import numpy as np
import pytest
from PIL import Image

import webseg_jax
from tests import tiny
from tests.support.colour_model import BLOCK_MASK, CLASS_COLOURS, build_colour_model
from tests.support.fake_hub import serve_fake_hub
from webseg_jax.cli import main

URL = "hf://owner/colours"


@pytest.fixture
def model_files(tmp_directory):
    build_colour_model().save(tmp_directory / "model")
    return {path.name: path.read_bytes() for path in (tmp_directory / "model").iterdir()}


@pytest.fixture
def hub(monkeypatch, tmp_directory, model_files):
    with serve_fake_hub(monkeypatch, tmp_directory / "cache") as hub:
        hub.add_commit("owner/colours", model_files | {"model.onnx": b"large"})
        yield hub


def test_load_downloads_only_model_files_and_only_once(hub, model_files):
    for hub.is_available in (True, True, False):
        model = webseg_jax.load(URL, allow_code=True)
        assert model == build_colour_model()
        assert model.card == model_files["README.md"].decode()
    assert sorted(hub.downloaded_names) == ["README.md", "model.json", "model.safetensors"]


def test_load_follows_new_commit_unless_revision_is_given(hub, model_files):
    hub.add_commit("owner/colours", model_files, revision="v1.0")
    assert webseg_jax.load(URL, allow_code=True).classes[1] == "red"
    metadata = model_files["model.json"].replace(b'"red"', b'"crimson"')
    hub.add_commit("owner/colours", model_files | {"model.json": metadata})
    assert webseg_jax.load(URL, allow_code=True).classes[1] == "crimson"
    assert webseg_jax.load(f"{URL}@v1.0", allow_code=True).classes[1] == "red"


def test_predict_command_takes_hub_model_and_imports_code_only_if_allowed(hub, tmp_directory, capsys):
    image_path = tiny.save_image(tmp_directory / "a.png", CLASS_COLOURS[BLOCK_MASK])
    command = ["predict", URL, str(image_path), "--out", str(tmp_directory / "out")]
    assert main(command) == 2
    assert "--allow-code" in capsys.readouterr().err
    assert main([*command, "--allow-code"]) == 0
    assert (np.asarray(Image.open(tmp_directory / "out/a.png")) == BLOCK_MASK).mean() > 0.96


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("hf://colours", "write hf://OWNER/NAME"),
        ("hf://owner/colours/model.json", "write hf://OWNER/NAME"),
        ("hf://owner/missing", "does not exist on the Hugging Face hub"),
        ("hf://owner/colours@missing", "does not exist on the Hugging Face hub"),
        ("hf://owner/empty", "contains no model; upload"),
        ("hf://owner/damaged", "damaged"),
        ("hf://owner/other", "no format version"),
    ],
)
def test_load_reports_invalid_repository(hub, model_files, url, message):
    hub.add_commit("owner/empty", {"README.md": b"text"})
    hub.add_commit("owner/damaged", model_files | {"model.safetensors": b"truncated"})
    hub.add_commit("owner/other", {"model.json": b"{}"})
    with pytest.raises(webseg_jax.UserError, match=message):
        webseg_jax.load(url, allow_code=True)


def test_load_reports_unavailable_hub(hub):
    hub.is_available = False
    with pytest.raises(webseg_jax.UserError, match="check the connection"):
        webseg_jax.load(URL)
