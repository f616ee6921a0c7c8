import functools
import importlib
import itertools
import sys

import numpy as np
import pytest

from webseg_jax import UserError, fingerprint
from webseg_jax.stages.domain_transfer import refine_with_grabcut
from webseg_jax.stages.seeds import generate_seed_masks
from webseg_jax.stages.training import train_network
from webseg_jax.stages.validation import validate_images

SOURCE = "def compute(x, y=None):\n    return [x + 1, {**y}]\n"


@pytest.fixture
def hash_plugin(tmp_directory, monkeypatch):
    """Writes modules to a new directory, and returns the digest of `plugin:compute`."""
    directory_indices = itertools.count()

    def write_and_hash(plugin, **other_sources):
        directory = tmp_directory / str(next(directory_indices))
        for name, source in {"plugin": plugin, **other_sources}.items():
            path = directory / f"{name.replace('__', '/')}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source)
        modules_before = set(sys.modules)
        with monkeypatch.context() as patch:
            patch.syspath_prepend(str(directory))
            importlib.invalidate_caches()
            digest = fingerprint.hash_plugin_source("plugin:compute")
        for name in set(sys.modules) - modules_before:
            if name.startswith(("plugin", "helper")):
                del sys.modules[name]
        return digest

    return write_and_hash


@pytest.mark.parametrize(
    "source",
    [
        f"# A comment.\n\n\n{SOURCE}",
        f'"""A module docstring."""\n{SOURCE}',
        'def compute(\n    x,\n    y = None,\n):\n    """A docstring."""\n    return [(x+1), {**y},]\n',
    ],
)
def test_hash_plugin_source_ignores_comments_docstrings_and_formatting(source, hash_plugin):
    assert hash_plugin(source) == hash_plugin(SOURCE)


@pytest.mark.parametrize(
    ("old", "new"),
    [("1", "2"), ("1", "1.0"), ("1", "True"), ("1", "'1'"), ("+", "-"), ("None", "0"), ("**", "*")],
)
def test_hash_plugin_source_changes_with_code(old, new, hash_plugin):
    assert hash_plugin(SOURCE.replace(old, new)) != hash_plugin(SOURCE)


def test_hash_plugin_source_follows_imports_of_user_modules(hash_plugin):
    sources = {"plugin": "from helpers.first import compute", "helpers__first": "from .second import compute"}
    digests = [
        hash_plugin(**sources, helpers__second=source)
        for source in (SOURCE, SOURCE, SOURCE.replace("1", "2"))
    ]
    assert digests[0] == digests[1] != digests[2]


def test_hash_plugin_source_accepts_partial(hash_plugin):
    template = "import functools\ncompute = functools.partial(max, {})"
    assert hash_plugin(template.format(1)) != hash_plugin(template.format(2))


def test_hash_source_includes_arguments_of_partial():
    partials = [
        functools.partial(validate_images, keep_masks=keep_masks) for keep_masks in (True, True, False)
    ]
    digests = list(map(fingerprint.hash_source, partials))
    assert digests[0] == digests[1] != digests[2]


def test_compute_fingerprint_rejects_unsupported_value():
    with pytest.raises(UserError, match="cannot fingerprint a ndarray"):
        fingerprint.compute_fingerprint({"weights": np.zeros(2)})


@pytest.mark.parametrize("stage_function", [validate_images, refine_with_grabcut])
def test_data_stage_depends_on_no_model_code(stage_function):
    modules = fingerprint.get_module_digests(stage_function)
    assert "data_prep.imaging.images" in modules
    assert [name for name in modules if name.startswith(("webseg_jax.models", "webseg_jax.ops"))] == []


@pytest.mark.parametrize("stage_function", [validate_images, generate_seed_masks, train_network])
def test_stage_depends_on_no_search_client(stage_function):
    modules = fingerprint.get_module_digests(stage_function)
    prefixes = (
        "data_prep.crawl.sources",
        "data_prep.crawl.search_client",
        "webseg_jax.recipes",
        "webseg_jax.pipeline",
    )
    assert [name for name in modules if name.startswith(prefixes)] == []


def test_training_stage_depends_on_models_and_objectives():
    assert {"webseg_jax.models.vit", "webseg_jax.objectives.sec"} <= fingerprint.get_module_digests(
        train_network
    ).keys()
