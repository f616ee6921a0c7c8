import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.crf_inputs import SEC_LOSS_SETTINGS, make_crf_input
from tests.support.crf_oracle import compute_dense_crf_reference
from webseg_jax.ops import crf
from webseg_jax.ops.platform import override_target_platform
from webseg_jax.settings import CrfSettings

# The condition of a loop that compares its counter with a constant.
STATIC_LOOP_CONDITION = (
    r"cond \{\s+(%\w+) = stablehlo.constant .*\s+%\w+ = stablehlo.compare +LT, %iterArg\w*, \1,"
)


def lower_mean_field(platform):
    """Returns the StableHLO text for a batch of two images."""
    images = jax.ShapeDtypeStruct((2, 384, 512, 3), jnp.uint8)
    log_odds = jax.ShapeDtypeStruct((2, 4, 384, 512), jnp.float32)
    shapes = jax.ShapeDtypeStruct((2, 2), jnp.int32)
    with override_target_platform(platform):
        traced = jax.jit(functools.partial(crf.run_mean_field, settings=CrfSettings())).trace(
            images, log_odds, shapes
        )
        return traced.lower(lowering_platforms=(platform,)).as_text()


def count_dynamic_loops(stablehlo):
    return stablehlo.count("stablehlo.while") - len(re.findall(STATIC_LOOP_CONDITION, stablehlo))


@pytest.mark.parametrize(
    ("shape", "class_count", "kernel_dtype", "tolerance"),
    [((41, 41), 21, "float32", 1e-4), ((9, 14), 2, "float32", 1e-4), ((9, 14), 2, "bfloat16", 2e-2)],
)
def test_run_exact_mean_field_matches_float64_reference(shape, class_count, kernel_dtype, tolerance):
    inputs = [make_crf_input(seed, shape, class_count) for seed in range(2)]
    images, logits = map(np.stack, zip(*inputs, strict=True))
    run = jax.jit(crf.run_exact_mean_field, static_argnums=(2, 3))
    actual = run(images, logits, SEC_LOSS_SETTINGS, kernel_dtype)
    expected = [compute_dense_crf_reference(*crf_input, SEC_LOSS_SETTINGS) for crf_input in inputs]
    np.testing.assert_allclose(actual, expected, atol=tolerance)


def test_run_mean_field_lowers_to_dense_operations_for_tpu():
    stablehlo = lower_mean_field("tpu")
    assert "stablehlo.dot_general" in stablehlo
    assert not re.findall(r"stablehlo\.(?:scatter|gather|sort|case)\b", stablehlo)
    assert count_dynamic_loops(stablehlo) == 0


def test_run_mean_field_has_no_host_synchronization_for_cuda():
    stablehlo = lower_mean_field("cuda")
    assert count_dynamic_loops(stablehlo) == 0
    assert "stablehlo.case" not in stablehlo


def test_run_mean_field_uses_dynamic_control_flow_for_cpu():
    stablehlo = lower_mean_field("cpu")
    assert count_dynamic_loops(stablehlo) > 0
    assert "stablehlo.case" in stablehlo
