import jax
import numpy as np

from webseg_jax.ops.fusion import materialize
from webseg_jax.ops.platform import override_target_platform


def test_materialize_keeps_producer_in_separate_kernel():
    x = jax.device_put(np.arange(1000, dtype=np.float32), jax.devices("cpu")[0])
    fused = jax.jit(lambda x: 2 * x + x[::-1]).lower(x).compile()
    with override_target_platform("cpu"):
        unfused = jax.jit(lambda x: materialize(lambda: 2 * x) + x[::-1]).lower(x).compile()
    np.testing.assert_array_equal(unfused(x), fused(x))
    assert unfused.as_text().count(" fusion(") > fused.as_text().count(" fusion(")
