import pytest
from ml_collections import ConfigDict

from tests.tiny import ROOT
from webseg_jax import UserError, load, load_config
from webseg_jax.pipeline.run_inputs import RunInputs
from webseg_jax.recipes.planning import build_planning_pipeline
from webseg_jax.recipes.table import RECIPES, RecipeSpec, build_pipeline, resolve_recipe


def iterate_leaves(section, prefix=""):
    for key, value in section.items():
        if isinstance(value, ConfigDict):
            # The `loss` section is read as a whole, and checked against its objective.
            yield from iterate_leaves(value, f"{prefix}{key}.") if key != "loss" else ()
        else:
            yield section, key, prefix + key


@pytest.mark.parametrize(
    "name",
    [
        "fast:base,resnet18",
        "supervised:resnet18",
        "bootstrap:vgg16",
        "bootstrap:dinov2",
        "incremental:15-5,dinov2",
    ],
)
def test_build_pipeline_reads_every_config_key(name, monkeypatch):
    def record_access(section, key):
        accessed_keys.add((id(section), key))
        return get_item(section, key)

    config = load_config(name)
    leaves = list(iterate_leaves(config))
    accessed_keys = set()
    get_item = ConfigDict.__getitem__
    monkeypatch.setattr(ConfigDict, "__getitem__", record_access)
    build_planning_pipeline(config)
    if config.recipe == "fast":
        del config.unlock().student
        config.caption_filter.threshold = 0.5
        base_model = load(ROOT / "tests/stored/model-1", allow_code=True)
        build_pipeline(
            config, RunInputs({"zebra": ("zebra",)}, source_specs=["commons"], base_model=base_model)
        )
    unread_keys = {path for section, key, path in leaves if (id(section), key) not in accessed_keys}
    # `learn` itself reads these two sections.
    assert {key for key in unread_keys if not key.startswith(("engine.", "crawl."))} == set()


def test_build_pipeline_calls_recipe_once(monkeypatch):
    def record_call(pipeline, config, inputs):
        received_inputs.append(inputs)
        return fast_recipe.function(pipeline, config, inputs)

    received_inputs = []
    fast_recipe = RECIPES["fast"]
    monkeypatch.setitem(RECIPES, "fast", RecipeSpec(record_call))
    inputs = RunInputs({"cat": ("cat",)}, source_specs=["commons"])
    build_pipeline(load_config(), inputs)
    assert [received.queries for received in received_inputs] == [inputs.queries]


def test_build_pipeline_names_missing_config_key():
    config = load_config().unlock()
    del config.strangers
    with pytest.raises(UserError, match=r"the config lacks the key .*strangers"):
        build_planning_pipeline(config)


def test_resolve_recipe_wraps_plain_function():
    recipe = resolve_recipe("webseg_jax.recipes.supervised:add_supervised_stages")
    assert recipe == RECIPES["supervised"]
