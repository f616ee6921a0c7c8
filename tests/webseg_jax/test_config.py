import pathlib

import pytest

from data_prep.storage import files
from tests.tiny import ROOT
from webseg_jax import UserError, load_config
from webseg_jax.config import flatten_config, serialize_config


def save_config(path, config, key=None, value=None):
    """Writes `config` as a run does, with the dotted `key` set to `value`."""
    section = content = serialize_config(config)
    if key:
        *parents, name = key.split(".")
        for parent in parents:
            section = section[parent]
        section[name] = value
    files.write_json(path, content)
    return path


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("train.steps", "7", 7),
        ("train.learning_rate", "1", 1.0),
        ("inference.crf", "false", False),
        ("inference.scales", "0.5,1", (0.5, 1)),
        ("inference.scales", "2", (2,)),
        ("crawl.licences", "by, cc0", ("by", "cc0")),
    ],
)
def test_load_config_converts_override_to_type_of_key(key, text, expected):
    actual = flatten_config(load_config("fast", {key: text}))[key]
    assert (actual, type(actual)) == (expected, type(expected))


def test_load_config_accepts_path():
    assert load_config(pathlib.Path(ROOT, "configs/supervised.py")).recipe == "supervised"


@pytest.mark.parametrize("name", ["fast:resnet18", "supervised", "bootstrap", "incremental"])
def test_load_config_restores_saved_config(name, tmp_directory):
    config = load_config(name)
    restored = load_config(save_config(tmp_directory / "config.json", config))
    assert files.hash_json(restored.to_dict()) == files.hash_json(config.to_dict())


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("seed", None),
        ("train", None),
        ("engine", None),
        ("train.steps", None),
        ("inference.scales", [1, None]),
    ],
)
def test_load_config_names_null_key_of_saved_config(key, value, tmp_directory):
    with pytest.raises(UserError, match=f"^{key} is null in "):
        load_config(save_config(tmp_directory / "config.json", load_config(), key, value))


def test_load_config_keeps_null_setting_of_plugin_recipe(tmp_directory):
    config = load_config("fast", {"recipe": "plugin:recipe"})
    assert load_config(save_config(tmp_directory / "config.json", config, "optional", None)).optional is None


@pytest.mark.parametrize(
    "content", [[], {}, None, {"recipe": "fast", "engine": 3}, {"recipe": "fast", "seed": "x"}]
)
def test_load_config_rejects_malformed_saved_config(content, tmp_directory):
    files.write_json(tmp_directory / "config.json", content)
    with pytest.raises(UserError):
        load_config(tmp_directory / "config.json")
