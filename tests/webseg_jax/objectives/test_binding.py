"""Tests of `objectives.bind_objective`, and of the synthetic-negative term that it adds."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from data_prep.errors import UserError
from tests.tiny import ROOT
from webseg_jax import objectives
from webseg_jax.models.layers import DATA_AXIS
from webseg_jax.models.network import SegmentationNetwork
from webseg_jax.settings import BackboneSettings, HeadSettings

NETWORK = SegmentationNetwork(
    BackboneSettings("tests.tiny:backbone", dtype="float32"), HeadSettings("linear"), num_classes=3
)
RNG = np.random.default_rng(0)
CLASSIFIER = {"kernel": np.float32(RNG.normal(size=(5, 3))), "bias": np.float32(RNG.normal(size=3))}
PARAMS = {"head": {"classifier": CLASSIFIER}}
BATCH = {
    "features": {
        "map": np.float32(RNG.normal(size=(2, 4, 4, 5))),
        "guide": np.zeros((2, 4, 4, 3), "float32"),
    },
    "mask": RNG.choice(np.uint8([0, 1, 2, 255]), (2, 4, 4)),
    "weight": np.ones(2, np.float32),
}


def compute_losses(objective, params):
    """Returns each term's per-image sums, with the data axis bound as in the training step."""

    def compute_sums(_):
        losses = objective({"params": params, "stats": {}}, BATCH, None).losses
        return {name: loss_sum for name, (loss_sum, _) in losses.items()}

    return jax.vmap(compute_sums, axis_name=DATA_AXIS)(jnp.zeros(1))


def compute_expected_negative_loss(projection_scale):
    features = BATCH["features"]["map"]
    loss_sums = np.zeros(2)
    for (image, y, x), label in np.ndenumerate(BATCH["mask"]):
        if label in (1, 2):
            direction = features[BATCH["mask"] == label].mean(0)
            direction /= np.linalg.norm(direction)
            feature = features[image, y, x]
            negative = feature - (1 - projection_scale) * (feature @ direction) * direction
            negative *= np.linalg.norm(feature) / np.linalg.norm(negative)
            probabilities = scipy.special.softmax(negative @ CLASSIFIER["kernel"] + CLASSIFIER["bias"])
            loss_sums[image] -= np.log1p(-probabilities[label])
    return loss_sums


def test_bind_objective_adds_synthetic_negatives_to_user_objective(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "docs/examples")
    objective = objectives.bind_objective("focal:focal", NETWORK, {"tag_weight": 0.25}, projection_scale=0.65)
    losses = jax.jit(lambda params: compute_losses(objective, params))(PARAMS)
    assert set(losses) == {"focal", "strangers"}
    np.testing.assert_allclose(losses["strangers"][0], compute_expected_negative_loss(0.65), rtol=1e-3)


def test_bind_objective_freezes_old_classes_in_every_term():
    objective = objectives.bind_objective("graft", NETWORK, old_class_count=2, projection_scale=0.65)

    def compute_total_loss(params):
        return sum(loss.sum() for loss in compute_losses(objective, params).values())

    gradient = jax.jit(jax.grad(compute_total_loss))(PARAMS)["head"]["classifier"]["kernel"]
    assert (np.asarray(gradient) != 0).all(0).tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("name", "loss_config", "message"),
    [
        ("sec", {"expnd": False}, "did you mean 'expand'"),
        ("sec", {"rank_pool_decays": [0.9]}, "loss.rank_pool_decays must be 2 values"),
        ("sec", {"crf_parameters": [3, 3]}, "loss.crf_parameters must be 5 values"),
        ("secs", {}, "unknown objective"),
    ],
)
def test_check_loss_config_rejects_invalid_section(name, loss_config, message):
    with pytest.raises(UserError, match=message):
        objectives.check_loss_config(name, loss_config)
