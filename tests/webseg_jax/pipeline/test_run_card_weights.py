"""The pretrained weights in a model card. tests/integration/test_run_card.py tests whole runs."""

import types

import pytest
from ml_collections import ConfigDict

from tests.support.colour_model import build_colour_model
from webseg_jax.pipeline.run_card import attach_card
from webseg_jax.pipeline.run_inputs import RunInputs


@pytest.mark.parametrize(
    ("weights", "expected_cells"),
    [
        ("", "| laion/CLIP-ViT-B-16-laion2B-s34B-b88K | MIT |"),
        ("owner/name", "| owner/name | see its repository |"),
        ("private/clip", "| a local file | not recorded |"),
        ("{root}/private/clip", "| a local file | not recorded |"),
        ("gs://private/clip", "| a local file | not recorded |"),
    ],
)
def test_card_names_prior_weights_only_if_they_are_a_repository(
    weights, expected_cells, tmp_path, monkeypatch
):
    (tmp_path / "private/clip").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    config = ConfigDict({"recipe": "fast", "prior": {"weights": weights.format(root=tmp_path)}})
    model = build_colour_model()
    result = attach_card(model, config, RunInputs({}, has_prior=True), types.SimpleNamespace(records={}))
    assert f"used in training only {expected_cells}" in result.card
    assert "private" not in result.card
    assert result.fingerprint == model.fingerprint
