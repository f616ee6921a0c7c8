import pytest

import webseg_jax
from data_prep.errors import UserError
from webseg_jax.settings import InferenceSettings, InputSettings, TrainSettings


def test_scale_to_batch_size_scales_learning_rate_and_schedule():
    sgd = TrainSettings(steps=8000, optimizer="sgd", learning_rate=0.01, decay_every=2000)
    scaled = sgd.scale_to_batch_size(512)
    assert (scaled.steps, scaled.decay_every, scaled.warmup) == (250, 63, 0.1)
    assert scaled.learning_rate == pytest.approx(0.16)
    assert sgd.scale_to_batch_size(64).learning_rate == pytest.approx(0.04)
    assert TrainSettings(learning_rate=0.01).scale_to_batch_size(256).learning_rate == pytest.approx(0.04)
    assert webseg_jax.load_config("pod:64,incremental:10-1,dinov2").batch_size == 256


@pytest.mark.parametrize("name", ["area", "zoom"])
@pytest.mark.parametrize("bounds", [(0.5,), (0.0, 1.0), (2.0, 1.0), ("a", "b")])
def test_input_settings_reject_invalid_range(name, bounds):
    with pytest.raises(UserError, match=f"input.{name} must be"):
        InputSettings(**{name: bounds})


@pytest.mark.parametrize("scales", [1.0, 1, [1.0]])
def test_inference_settings_accept_number_or_list_as_scales(scales):
    assert InferenceSettings(scales=scales) == InferenceSettings(scales=(1.0,))
