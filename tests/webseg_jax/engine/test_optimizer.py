import jax
import numpy as np
import pytest

from webseg_jax.engine import optimizer
from webseg_jax.settings import TrainSettings


def test_build_optimizer_scales_rate_by_group_and_decays_only_kernels():
    settings = TrainSettings(optimizer="sgd", learning_rate=0.1, head_rate=10, bias_rate=2, weight_decay=0.5)
    layer = dict.fromkeys(("kernel", "bias", "scale"), np.float32(1))
    params = {"backbone": {"layer": layer}, "head": {"layer": layer}}
    sgd = optimizer.build_optimizer(settings)
    updates, _ = jax.jit(lambda params: sgd.update(params, sgd.init(params), params))(params)
    assert updates["backbone"]["layer"] == pytest.approx({"kernel": -0.15, "bias": -0.2, "scale": -0.1})
    assert updates["head"]["layer"] == pytest.approx({"kernel": -1.5, "bias": -2, "scale": -1})


def test_compute_learning_rate_drops_tenfold_every_decay_every_steps():
    settings = TrainSettings(learning_rate=0.1, decay_every=5)
    np.testing.assert_allclose(
        optimizer.compute_learning_rate(settings, np.array([4, 5, 10])), [0.1, 0.01, 0.001], rtol=1e-6
    )


def test_compute_learning_rate_is_constant_during_prelude():
    settings = TrainSettings(steps=40, prelude=5 / 40, learning_rate=1)
    np.testing.assert_allclose(
        optimizer.compute_learning_rate(settings, np.array([0, 4, 5])), [1, 1, 0.887], atol=1e-3
    )
