"""The training steps as compiled for an absent H100. These tests need JAX's CUDA plugin, but no GPU."""

import re

import jax
import jax.numpy as jnp
import pytest

from benchmarks.compilation import compile_step
from webseg_jax.engine import lowering
from webseg_jax.models.resnet import ResidualBlock
from webseg_jax.ops.platform import KernelChoices, use_kernel_choices

pytest.importorskip("jax_plugins.xla_cuda13")


def test_residual_block_fuses_relu_and_uses_backward_filter_kernels():
    block = ResidualBlock(64, bottleneck=True, stride=1, dilation=2, sync=False)
    x = jax.ShapeDtypeStruct((4, 21, 21, 256), jnp.bfloat16)
    variables = jax.eval_shape(lambda x: block.init(jax.random.key(0), x, None), x)

    def compute_loss(variables, x):
        return block.apply(variables, x, None).sum(dtype=jnp.float32)

    with use_kernel_choices(KernelChoices(dilated_conv="space_to_batch")):
        hlo_text = lowering.compile_for_gpu(jax.grad(compute_loss), (variables, x), "h100").hlo_text
    assert re.findall(r'"activation_mode":"(\w+)"', hlo_text).count("kRelu") == 3
    assert hlo_text.count('"__cudnn$convBackwardFilter"') == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "choices", "max_traffic_gb"),
    [("deeplab-resnet50", KernelChoices(sliced_max_pool=True), 19), ("sec-resnet50", KernelChoices(), 21)],
)
def test_step_traffic_is_within_bound(name, choices, max_traffic_gb):
    assert 15 < compile_step(name, "h100", choices, batch_size=16)["traffic_gb"] <= max_traffic_gb
