import collections

import pytest
from ml_collections import ConfigDict

from data_prep.storage import files
from tests.tiny import ROOT
from webseg_jax import UserError, load_config
from webseg_jax.config import flatten_config
from webseg_jax.config_format import CONFIG_FORMAT, migrate_config
from webseg_jax.recipes.planning import list_training_plans


@pytest.mark.parametrize(
    ("file_name", "config_name", "expected_values"),
    [
        (
            "fast",
            "fast:resnet18",
            {
                "guess.confidence_threshold": 0.625,
                "strangers.projection_scale": 0.5,
                "prior.enabled": False,
                "crawl.min_image_size": 50,
            },
        ),
        (
            "bootstrap",
            "bootstrap:vgg16",
            {"web.sec.loss.rank_pool_decays": [0.9, 0.99], "filter.min_area_fraction": 0.25},
        ),
        (
            "incremental",
            "incremental:15-5,dinov2",
            {
                "later.loss.seed_loss_weight": 5.0,
                "discriminator.selection.min_keep_fraction": 0.5,
                "ground_truth_masks": "first",
            },
        ),
    ],
)
def test_load_config_migrates_every_key_of_version_1(file_name, config_name, expected_values):
    path = files.resolve_path(ROOT / f"tests/stored/config-1/{file_name}.json")
    stored = files.read_json(path)
    migrated = flatten_config(ConfigDict(migrate_config(stored, path)))
    stored_values = collections.Counter(map(repr, flatten_config(ConfigDict(stored)).values()))
    assert stored_values <= collections.Counter(map(repr, migrated.values()))
    assert migrated.keys() - flatten_config(load_config(config_name)).keys() == set()

    config = load_config(path, {"engine.steps_per_dispatch": 2})  # Version 1 lacks this key.
    assert {key: flatten_config(config)[key] for key in expected_values} == expected_values
    assert len(list_training_plans(config)) == len(list_training_plans(load_config(config_name)))


def test_migrate_config_rejects_newer_version(tmp_directory):
    with pytest.raises(UserError, match="upgrade webseg"):
        migrate_config({"format": CONFIG_FORMAT + 1, "recipe": "fast"}, tmp_directory)
