import sys

import pytest

import webseg_jax
from data_prep.errors import UserError
from tests.support.colour_model import build_colour_model


@pytest.mark.parametrize("file_name", ["pets.ort", "pets.PT", "pets.tflite", "pets.engine"])
def test_export_refuses_suffix_of_another_model_format(file_name, tmp_directory):
    with pytest.raises(UserError, match=r"does not write; .* ends in \.onnx or \.jax"):
        webseg_jax.export(tmp_directory / "run", tmp_directory / file_name)
    assert not (tmp_directory / file_name).exists()


def test_export_refuses_existing_file(tmp_directory):
    (tmp_directory / "pets.jax").write_text("user data")
    with pytest.raises(UserError, match="exists"):
        webseg_jax.export(tmp_directory / "run", tmp_directory / "pets.jax")
    assert (tmp_directory / "pets.jax").read_text() == "user data"


def test_export_to_onnx_names_missing_extra(tmp_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    with pytest.raises(UserError, match=r'pip install "\.\[onnx\]"'):
        webseg_jax.export(build_colour_model(), tmp_directory / "pets.onnx")
    assert not (tmp_directory / "pets.onnx").exists()
