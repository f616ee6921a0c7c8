import jax
import numpy as np
import pytest

from tests.support.kernel_targets import use_kernels
from webseg_jax.ops.activation import relu


@pytest.mark.parametrize("target", ["cpu", "tpu"])
def test_relu_passes_gradient_only_for_positive_inputs(target):
    with use_kernels(target):
        y, gradient = jax.jit(jax.vmap(jax.value_and_grad(relu)))(np.float32([-2, 0, 3]))
    assert y.tolist() == [0, 0, 3]
    assert gradient.tolist() == [0, 0, 1]
