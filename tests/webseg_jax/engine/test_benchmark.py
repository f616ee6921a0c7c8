import jax
import pytest

from webseg_jax.engine import benchmark
from webseg_jax.ops import linear


@pytest.mark.parametrize(("stride", "output_positions"), [(1, 6 * 8), (2, 3 * 4)])
def test_count_flops_of_convolution_and_both_gradients(stride, output_positions):
    function = jax.jit(jax.value_and_grad(lambda x, w: linear.conv(x, w, stride).sum(), (0, 1)))
    x = jax.ShapeDtypeStruct((2, 6, 8, 7), "float32")
    w = jax.ShapeDtypeStruct((3, 3, 7, 5), "float32")
    assert benchmark.count_flops(function, x, w) == 3 * 2 * (2 * output_positions) * (9 * 7) * 5


def test_count_flops_multiplies_scan_body_by_length():
    def multiply_repeatedly(x):
        return jax.lax.scan(lambda y, _: (y @ x, None), x, length=5)[0]

    assert benchmark.count_flops(multiply_repeatedly, jax.ShapeDtypeStruct((4, 4), "float32")) == 5 * 2 * 4**3
