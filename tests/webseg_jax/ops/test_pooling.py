import flax.linen as nn
import numpy as np
import pytest

from tests import tiny
from tests.support.kernel_targets import compute_value_and_gradients, use_kernels
from webseg_jax.ops.pooling import max_pool


@pytest.mark.parametrize(("size", "stride", "shape"), [(3, 2, (9, 8)), (2, 2, (7, 6)), (3, 1, (4, 5))])
def test_max_pool_matches_flax_with_gradient_on_ties(size, stride, shape):
    x = np.float32(tiny.make_random_image(0, (2, *shape, 3)) % 4)
    padding = [((size - 1) // 2,) * 2] * 2
    expected = compute_value_and_gradients(lambda x: nn.max_pool(x, (size,) * 2, (stride,) * 2, padding), x)
    for target in ("cpu", "reference"):
        with use_kernels(target):
            actual = compute_value_and_gradients(lambda x: max_pool(x, size, stride), x)
        tiny.assert_trees_close(actual, expected, atol=1e-6)
