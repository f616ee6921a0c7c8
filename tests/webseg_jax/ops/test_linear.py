import functools

import jax
import numpy as np
import pytest

from tests.support.kernel_targets import compute_value_and_gradients, use_kernels
from tests.tiny import relative_error
from webseg_jax.ops import linear
from webseg_jax.ops.cpu import winograd

TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2}


def convolve_with_numpy(x, w, stride, dilation):
    """Returns y, dx and dw for the cotangent of `compute_value_and_gradients`, by one loop over the taps."""
    padding = len(w) // 2 * dilation
    height, width = x.shape[1:3]
    padded = np.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    y = np.zeros((len(x), -(-height // stride), -(-width // stride), w.shape[-1]))
    dy = np.random.default_rng(0).normal(size=y.shape)
    padded_dx = np.zeros_like(padded)
    dw = np.zeros_like(w)
    for i, j in np.ndindex(w.shape[:2]):
        top = i * dilation
        left = j * dilation
        window = np.s_[:, top : top + height : stride, left : left + width : stride]
        y += padded[window] @ w[i, j]
        padded_dx[window] += dy @ w[i, j].T
        dw[i, j] = np.einsum("bhwi,bhwo->io", padded[window], dy)
    return y, padded_dx[:, padding : padding + height, padding : padding + width], dw


def make_operands(shape, size, output_count=5):
    rng = np.random.default_rng(1)
    return np.float32(rng.normal(size=shape)), np.float32(
        rng.normal(size=(size, size, shape[-1], output_count))
    )


def assert_matches_numpy(conv, shape, size, stride, dilation, dtype):
    x, w = make_operands(shape, size)
    results = compute_value_and_gradients(lambda x, w: conv(x.astype(dtype), w), x, w)
    for actual, expected in zip(results, convolve_with_numpy(x, w, stride, dilation), strict=True):
        assert relative_error(actual, expected) < TOLERANCES[dtype]


@pytest.mark.parametrize(
    ("target", "choices", "shape", "size", "stride", "dilation", "dtype"),
    [
        ("reference", {}, (2, 7, 10, 8), 3, 2, 1, "float32"),
        ("cpu", {}, (2, 5, 4, 3), 1, 2, 1, "float32"),
        ("cpu", {}, (1, 1, 3, 70), 1, 1, 1, "bfloat16"),
        ("cpu", {}, (2, 7, 10, 8), 3, 1, 2, "float32"),
        ("cpu", {}, (3, 1, 6, 8), 3, 1, 1, "bfloat16"),
        ("cpu", {}, (2, 9, 8, 3), 3, 2, 1, "float32"),
        ("cpu", {}, (2, 13, 15, 8), 3, 1, 6, "float32"),
        ("cpu", {}, (2, 7, 13, 8), 3, 1, 12, "bfloat16"),
        ("cpu", {"dilated_conv": "convolution"}, (2, 7, 13, 8), 3, 1, 12, "float32"),
        ("tpu", {}, (2, 7, 10, 8), 3, 1, 2, "bfloat16"),
        ("tpu", {"pointwise_conv": "matmul"}, (2, 5, 4, 3), 1, 2, 1, "float32"),
        ("tpu", {"dilated_conv": "matmul"}, (2, 13, 15, 8), 3, 1, 6, "float32"),
        ("tpu", {"dilated_conv": "space_to_batch"}, (2, 7, 10, 8), 3, 1, 2, "bfloat16"),
        ("tpu", {"dilated_conv": "space_to_batch"}, (2, 7, 13, 8), 3, 1, 12, "float32"),
        ("tpu", {"space_to_depth": True}, (2, 9, 8, 3), 7, 2, 1, "float32"),
        ("tpu", {"space_to_depth": True}, (1, 4, 7, 3), 3, 2, 1, "bfloat16"),
    ],
)
def test_conv_matches_numpy_with_gradients(target, choices, shape, size, stride, dilation, dtype):
    conv = functools.partial(linear.conv, stride=stride, dilation=dilation)
    with use_kernels(target, **choices):
        assert_matches_numpy(conv, shape, size, stride, dilation, dtype)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("shape", "dilation", "dtype"), [((2, 7, 10, 8), 2, "float32"), ((1, 5, 4, 3), 1, "bfloat16")]
)
def test_winograd_conv_matches_numpy_with_gradients(shape, dilation, dtype):
    assert_matches_numpy(lambda x, w: winograd.conv(x, w, dilation), shape, 3, 1, dilation, dtype)


@pytest.mark.parametrize("winograd_enabled", [True, False])
def test_conv_uses_winograd_for_large_cpu_layer_unless_disabled(winograd_enabled):
    x = jax.ShapeDtypeStruct((2, 32, 32, 256), "float32")
    w = jax.ShapeDtypeStruct((3, 3, 256, 256), "float32")
    with use_kernels("cpu", winograd=winograd_enabled):
        product_count = str(jax.make_jaxpr(linear.conv)(x, w)).count("dot_general")
    assert product_count == (16 if winograd_enabled else 3)


@pytest.mark.parametrize("target", ["cpu", "tpu"])
def test_depthwise_conv_matches_conv_with_diagonal_kernel(target):
    x, w = make_operands((2, 7, 6, 4), size=3, output_count=4)
    with use_kernels(target):
        y, dx, dw = compute_value_and_gradients(
            lambda x, w: linear.depthwise_conv(x, w, stride=2), x, np.einsum("ijcc->ijc", w)[:, :, None]
        )
    expected_y, expected_dx, expected_dw = convolve_with_numpy(x, w * np.eye(4), stride=2, dilation=1)
    assert relative_error(y, expected_y) < 1e-5
    assert relative_error(dx, expected_dx) < 1e-5
    assert relative_error(dw[:, :, 0], np.einsum("ijcc->ijc", expected_dw)) < 1e-5


@pytest.mark.parametrize("target", ["cpu", "tpu"])
def test_add_bias_sums_gradient_in_float32(target):
    x = np.zeros((1001, 2), jax.numpy.bfloat16)
    with use_kernels(target):
        gradient = jax.jit(jax.grad(lambda bias: linear.add_bias(x, bias).sum(dtype="float32")))(np.zeros(2))
    assert gradient.tolist() == [1001, 1001]  # Not representable in bf16.
