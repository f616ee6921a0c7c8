"""ResNet-18, -50 and -101 in timm's layout, dilated to an output stride of 8 or 16."""

import functools

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from webseg_jax.models.layers import CUE_PERTURBATION, ConvNorm, Features, TrainingContext, apply_shared_block
from webseg_jax.ops import accelerator_linear, linear
from webseg_jax.ops.activation import relu
from webseg_jax.ops.cpu.residual import bound_fusion
from webseg_jax.ops.platform import is_accelerator_kernel_target
from webseg_jax.ops.pooling import max_pool
from webseg_jax.settings import BackboneSettings

# Flax path -> timm's key. The first pattern that matches the whole path applies.
CHECKPOINT_KEY_PATTERNS = (
    (r"stem/kernel", r"conv1.weight"),
    (r"stem/(\w+)", r"bn1.\1"),
    (r"(?:scene_)?layer(\d)_(\d+)/conv(\d)/kernel", r"layer\1.\2.conv\3.weight"),
    (r"(?:scene_)?layer(\d)_(\d+)/conv(\d)/(\w+)", r"layer\1.\2.bn\3.\4"),
    (r"(?:scene_)?layer(\d)_(\d+)/shortcut/kernel", r"layer\1.\2.downsample.0.weight"),
    (r"(?:scene_)?layer(\d)_(\d+)/shortcut/(\w+)", r"layer\1.\2.downsample.1.\3"),
)
IGNORED_KEY_PATTERN = r"fc\..*|.*\.num_batches_tracked"
# Without pretrained statistics, a residual branch of scale 1 would double the variance in each block.
_BRANCH_SCALE_INIT = 0.2


class ResidualBlock(nn.Module):
    width: int
    bottleneck: bool
    stride: int
    dilation: int
    sync: bool

    @nn.compact
    def __call__(self, x: Array, training: TrainingContext | None) -> Array:
        output_count = 4 * self.width if self.bottleneck else self.width
        make_layer = functools.partial(ConvNorm, sync=self.sync)
        make_3x3_layer = functools.partial(make_layer, self.width, size=3, dilation=self.dilation)
        if self.bottleneck:
            y = relu(make_layer(self.width, name="conv1")(x, training))
            y = relu(make_3x3_layer(stride=self.stride, name="conv2")(y, training))
            last_layer = make_layer(output_count, scale_init=_BRANCH_SCALE_INIT, name="conv3")
        else:
            y = relu(make_3x3_layer(stride=self.stride, name="conv1")(x, training))
            last_layer = make_3x3_layer(scale_init=_BRANCH_SCALE_INIT, name="conv2")
        if self.stride == 1 and x.shape[-1] == output_count:
            return bound_fusion(relu(x + last_layer(y, training)))

        shortcut = make_layer(output_count, stride=self.stride, name="shortcut")
        has_folded_norms = not (self.is_initializing() or (training and self.sync))
        if has_folded_norms and self.bottleneck and self.stride == 1 and is_accelerator_kernel_target():
            # As one convolution of the concatenated inputs, the two layers write one wide map instead of two.
            (kernel, bias), (shortcut_kernel, shortcut_bias) = last_layer.fold_norm(), shortcut.fold_norm()
            kernel = accelerator_linear.cast_kernel(jnp.concatenate([kernel, shortcut_kernel], 2), x.dtype)
            y = accelerator_linear.concatenated_conv(y, x, kernel)
            return relu(linear.add_bias(y, bias + shortcut_bias))
        y = last_layer(y, training)
        return relu(shortcut(x, training) + y)


class ResNet(nn.Module):
    """[B, H, W, 3] -> a map [B, ceil(H / stride), ceil(W / stride), 512 or 2048].

    A stage beyond the output stride keeps its resolution, and dilates all of its blocks.
    """

    block_counts: tuple[int, ...]
    bottleneck: bool
    settings: BackboneSettings

    @nn.compact
    def __call__(self, x: Array, training: TrainingContext | None = None) -> Features:
        sync = self.settings.norm == "sync"

        def apply_stages(x: Array, stages: tuple[int, int], output_stride: int, prefix: str = "") -> Array:
            for stage in stages:
                removed_stride = max(2 * 2**stage // output_stride, 1)
                for index in range(self.block_counts[stage - 1]):
                    block = ResidualBlock(
                        width=32 * 2**stage,
                        bottleneck=self.bottleneck,
                        stride=2 if index == 0 and stage > 1 and removed_stride == 1 else 1,
                        dilation=removed_stride if self.settings.dilate else 1,
                        sync=sync,
                        name=f"{prefix}layer{stage}_{index}",
                    )
                    x = apply_shared_block(block, x, training)
                    if block.name == "layer2_1":
                        x = self.perturb(CUE_PERTURBATION, x)
            return x

        # ReLU commutes with max pooling, and has a quarter of the values to process after it.
        x = relu(max_pool(ConvNorm(64, size=7, stride=2, sync=sync, name="stem")(x, training)))
        x = apply_stages(x, (1, 2), self.settings.stride)
        features = {"map": apply_stages(x, (3, 4), self.settings.stride)}
        if self.settings.scene:
            features["scene"] = apply_stages(x, (3, 4), output_stride=32, prefix="scene_")
        return features
