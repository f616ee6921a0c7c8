import jax
import numpy as np
import pytest

from webseg_jax.engine import devices, optimizer
from webseg_jax.engine.train_step import TrainStep, build_batch_layout
from webseg_jax.settings import TrainSettings


@pytest.mark.parametrize("device_count", [1, 4, 16])
def test_build_batch_layout_keeps_micro_batches_for_any_device_count(device_count):
    layout = build_batch_layout(TrainSettings(batch_size=10, accumulate=2), device_count)
    micro_batches = [sorted(rows[rows >= 0]) for rows in layout.swapaxes(0, 1)]
    assert micro_batches == [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9]]


@pytest.mark.parametrize("optimizer_name", ["adamw", "sgd", "nesterov"])
def test_create_state_equals_optax_initial_state(optimizer_name):
    settings = TrainSettings(optimizer=optimizer_name)
    params = {"head": {"kernel": np.ones((2, 3), np.float32)}}
    state = TrainStep(None, settings, devices.make_mesh()).create_state({"params": params})
    jax.tree.map(
        lambda actual, expected: np.testing.assert_array_equal(actual, expected, strict=True),
        state["optimizer"],
        optimizer.build_optimizer(settings).init(params),
    )
