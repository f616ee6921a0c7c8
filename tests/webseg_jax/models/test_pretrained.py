import numpy as np
import pytest
import safetensors.numpy

from data_prep.errors import UserError
from webseg_jax.models import pretrained
from webseg_jax.settings import BackboneSettings


def write_and_load_weights(directory, size):
    safetensors.numpy.save_file({"weight": np.ones(size)}, directory / "model.safetensors")
    return pretrained.load_backbone_weights(BackboneSettings("tests.tiny:backbone", weights=str(directory)))


def test_fingerprint_follows_file_content(tmp_directory):
    first, second, third = (write_and_load_weights(tmp_directory, size).fingerprint for size in (1, 2, 1))
    assert first == third != second


def test_variables_reject_weights_of_other_backbone(tmp_directory):
    weights = write_and_load_weights(tmp_directory, 1)
    with pytest.raises(UserError, match=r"is not a tests\.tiny:backbone \(missing.*check backbone\.name"):
        _ = weights.variables
