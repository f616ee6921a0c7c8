import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import tiny
from tests.support.kernel_targets import use_kernels
from webseg_jax.models.layers import DATA_AXIS, TrainingContext, apply_shared_block
from webseg_jax.models.resnet import ResidualBlock


class TwoBlocks(nn.Module):
    sync: bool
    shares_traces: bool

    @nn.compact
    def __call__(self, x, training):
        for name in ("projection", "identity"):
            block = ResidualBlock(2, bottleneck=True, stride=1, dilation=2, sync=self.sync, name=name)
            x = apply_shared_block(block, x, training) if self.shares_traces else block(x, training)
        return x


def compute_gradient_and_stats(module, remat):
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(1, 2, 5, 6, 4)))
    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), x[0], None))
    params = jax.tree.map(lambda leaf: np.float32(rng.normal(size=leaf.shape)), shapes["params"])
    stats = jax.tree.map(lambda leaf: np.float32(rng.uniform(0.5, 1, leaf.shape)), shapes["stats"])

    def compute_loss(params, x):
        training = TrainingContext(None, jnp.ones(len(x)), remat)
        y, updated = module.apply({"params": params, "stats": stats}, x, training, mutable=["stats"])
        return (y**2).mean(), updated

    return jax.jit(jax.vmap(jax.grad(compute_loss, has_aux=True), (None, 0), axis_name=DATA_AXIS))(params, x)


@pytest.mark.integration
@pytest.mark.parametrize(("sync", "remat"), [(False, False), (True, True)])
def test_shared_accelerator_blocks_match_reference_blocks(sync, remat):
    with use_kernels("reference"):
        expected = compute_gradient_and_stats(TwoBlocks(sync, shares_traces=False), remat=False)
    with use_kernels("tpu", dilated_conv="space_to_batch"):
        actual = compute_gradient_and_stats(TwoBlocks(sync, shares_traces=True), remat)
    tiny.assert_trees_close(actual, expected, rtol=2e-3, atol=1e-4)


@pytest.mark.integration
def test_float32_cpu_block_does_not_recompute_earlier_residual_sums():
    block = ResidualBlock(2, bottleneck=True, stride=1, dilation=1, sync=False)
    x = jax.ShapeDtypeStruct((1, 4, 4, 8), jnp.float32)
    variables = jax.eval_shape(lambda x: block.init(jax.random.key(0), x, None), x)

    def apply_blocks(variables, x):
        for _ in range(6):
            x = block.apply(variables, x, None)
        return x

    with use_kernels("cpu"):
        hlo_text = jax.jit(apply_blocks).lower(variables, x).compile().as_text()
    assert len(re.findall(r",8\]\S* maximum\(", hlo_text)) == 6  # Each block's last ReLU has 8 channels.
