import json

import pytest

from data_prep.errors import UserError
from tests.support import tiny_clip
from webseg_jax.models.image_text import load_image_text_model


@pytest.fixture
def model_directory(tmp_directory):
    tiny_clip.write_tiny_clip(tmp_directory)
    return tmp_directory


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"quick_gelu": True}, "quick_gelu is not supported"),
        ({"embed_dim": 9}, "wrongly shaped tensors: proj"),
        ({"vision_cfg": {}}, "KeyError"),
    ],
)
def test_load_image_text_model_rejects_other_architecture(model_directory, override, message):
    config = tiny_clip.CONFIG | {"model_cfg": tiny_clip.CONFIG["model_cfg"] | override}
    (model_directory / "open_clip_config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=f"{message}.*check some.setting"):
        load_image_text_model(str(model_directory), "some.setting")


def test_load_image_text_model_rejects_corrupt_tokenizer(model_directory):
    (model_directory / "tokenizer.json").write_text("{")
    with pytest.raises(UserError, match="not a valid tokenizer file"):
        load_image_text_model(str(model_directory), "some.setting")


def test_load_image_text_model_rejects_file_as_source(model_directory):
    with pytest.raises(UserError, match=r"some\.setting must be a directory"):
        load_image_text_model(str(model_directory / "open_clip_model.safetensors"), "some.setting")
