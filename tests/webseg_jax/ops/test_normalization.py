import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.kernel_targets import compute_value_and_gradients, use_kernels
from tests.tiny import relative_error
from webseg_jax.ops import normalization

RNG = np.random.default_rng(1)
X = np.float32(RNG.normal(2, 1, (4, 16, 17, 8)))
SCALE, BIAS = np.float32(RNG.normal(size=(2, 8)))
EXAMPLE_WEIGHTS = np.float32([1, 0, 1, 1])


@pytest.fixture(scope="module")
def expected_results():
    def apply_formula(x, scale, bias):
        valid = x[EXAMPLE_WEIGHTS > 0]
        return (x - valid.mean((0, 1, 2))) / jnp.sqrt(valid.var((0, 1, 2)) + 1e-5) * scale + bias

    return compute_value_and_gradients(apply_formula, X, SCALE, BIAS)


@pytest.mark.parametrize(
    ("target", "device_count", "dtype", "tolerance"),
    [
        ("reference", 2, "float32", 1e-4),
        ("cpu", 1, "float32", 1e-4),
        ("cpu", 2, "bfloat16", 2e-2),
        ("tpu", 2, "float32", 1e-4),
        ("tpu", 1, "bfloat16", 2e-2),
    ],
)
def test_batch_norm_matches_formula_with_gradients(expected_results, target, device_count, dtype, tolerance):
    def differentiate_shard(x, weights, dy):
        def normalize(x, scale, bias):
            return jnp.float32(normalization.batch_norm(x.astype(dtype), scale, bias, weights, "data")[0])

        y, apply_vjp = jax.vjp(normalize, x, SCALE, BIAS)
        return y, *apply_vjp(dy)

    dy = np.float32(np.random.default_rng(0).normal(size=X.shape))
    shards = [array.reshape(device_count, -1, *array.shape[1:]) for array in (X, EXAMPLE_WEIGHTS, dy)]
    with use_kernels(target):
        y, dx, dscale, dbias = jax.device_get(
            jax.jit(jax.vmap(differentiate_shard, axis_name="data"))(*shards)
        )
    results = y.reshape(X.shape), dx.reshape(X.shape), dscale.sum(0), dbias.sum(0)
    for actual, expected in zip(results, expected_results, strict=True):
        assert relative_error(actual, expected) < tolerance
