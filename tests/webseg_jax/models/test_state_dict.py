import hypothesis
import jax
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import strategies

from data_prep.errors import UserError
from webseg_jax.models import state_dict

KEY_PATTERNS = ((r"stem/(\w+)", r"conv1.\1"),)
ABSTRACT_VARIABLES = {
    "params": {"backbone": {"stem": {"kernel": jax.ShapeDtypeStruct((1, 2, 3, 4), np.float32)}}},
    "stats": {"backbone": {"norm": {"var": jax.ShapeDtypeStruct((4,), np.float32)}}},
}
TENSORS = {"conv1.weight": np.arange(24.0).reshape(4, 3, 1, 2), "norm.running_var": np.ones(4, np.float16)}


def test_convert_to_variables_transposes_kernels():
    tensors = TENSORS | {"fc.weight": np.ones(1)}
    variables = state_dict.convert_to_variables(tensors, ABSTRACT_VARIABLES, KEY_PATTERNS, r"fc\..*")
    expected = np.einsum("oihw->hwio", TENSORS["conv1.weight"])
    np.testing.assert_array_equal(variables["params"]["backbone"]["stem"]["kernel"], expected)
    assert variables["stats"]["backbone"]["norm"]["var"].dtype == np.float32


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        (TENSORS | {"extra.weight": np.ones(1)}, r"unexpected tensors: extra\.weight"),
        ({"conv1.weight": TENSORS["conv1.weight"]}, r"missing .*norm\.running_var"),
        (TENSORS | {"conv1.weight": np.ones(24)}, r"wrongly shaped tensors: conv1\.weight"),
    ],
)
def test_convert_to_variables_rejects_mismatch(tensors, message):
    with pytest.raises(state_dict.StateDictMismatchError, match=message):
        state_dict.convert_to_variables(tensors, ABSTRACT_VARIABLES, KEY_PATTERNS)


@hypothesis.settings(suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])
@hypothesis.given(removed_byte_count=strategies.integers(1, 300))
def test_read_state_dict_rejects_truncated_file(tmp_directory, removed_byte_count):
    path = tmp_directory / "model.safetensors"
    path.write_bytes(safetensors.numpy.save(TENSORS)[:-removed_byte_count])
    with pytest.raises(UserError, match="not a valid safetensors file"):
        state_dict.read_state_dict(path)


def test_locate_model_file_accepts_directory_or_file(tmp_directory):
    path = tmp_directory / "model.safetensors"
    with pytest.raises(UserError, match=r"does not exist; set backbone\.weights"):
        state_dict.locate_model_file(str(tmp_directory), path.name, "backbone.weights")
    path.touch()
    for source in (tmp_directory, path):
        assert state_dict.locate_model_file(str(source), path.name, "backbone.weights") == path
