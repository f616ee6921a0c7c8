"""EfficientNet-B0 (Tan and Le 2019) in timm's layout, on pixels or on their Fourier transform."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from webseg_jax.models.layers import Conv, ConvNorm, Features, TrainingContext, apply_shared_block

# Each stage's block count, kernel size, first block's stride, and channel count.
_STAGES = (
    (1, 3, 1, 16),
    (2, 3, 2, 24),
    (2, 5, 2, 40),
    (3, 3, 2, 80),
    (3, 5, 1, 112),
    (4, 5, 2, 192),
    (1, 3, 1, 320),
)

SPECTRUM_POOL_SIZE = 4

CHECKPOINT_KEY_PATTERNS = (
    (r"(stem|head)/kernel", r"conv_\1.weight"),
    (r"stem/(\w+)", r"bn1.\1"),
    (r"head/(\w+)", r"bn2.\1"),
    (r"block0_0/pwl/kernel", r"blocks.0.0.conv_pw.weight"),
    (r"block0_0/dw/(?!kernel)(\w+)", r"blocks.0.0.bn1.\1"),
    (r"block0_0/pwl/(\w+)", r"blocks.0.0.bn2.\1"),
    (r"block(\d)_(\d)/(reduce|expand)/(\w+)", r"blocks.\1.\2.se.conv_\3.\4"),
    (r"block(\d)_(\d)/(\w+)/kernel", r"blocks.\1.\2.conv_\3.weight"),
    *(
        (rf"block(\d)_(\d)/{name}/(\w+)", rf"blocks.\1.\2.bn{index}.\3")
        for index, name in enumerate(("pw", "dw", "pwl"), 1)
    ),
)
IGNORED_KEY_PATTERN = r"classifier\..*|.*\.num_batches_tracked"


def compute_spectrum(x: Array, domain: str) -> Array:
    """[B, H, W, 3] -> [B, H / 4, W / 4, 3]: each channel's log amplitude or phase, centred on frequency 0.

    A single frequency's amplitude is mostly noise, which a network would overfit, so 4 x 4 are averaged.
    """
    # Alternating signs shift the spectrum by half its size, which is cheaper than `fftshift` on TPUs.
    signs = 1 - 2 * ((jnp.arange(x.shape[1])[:, None] + jnp.arange(x.shape[2])) % 2)
    transform = jnp.fft.fft2(jnp.moveaxis(x, -1, 1).astype(jnp.float32) * signs, norm="ortho")
    values = jnp.log(jnp.abs(transform) + 0.004) + 2 if domain == "amplitude" else jnp.angle(transform)
    window = (SPECTRUM_POOL_SIZE, SPECTRUM_POOL_SIZE)
    return nn.avg_pool(jnp.moveaxis(values, 1, -1), window, strides=window).astype(x.dtype)


class MBConvBlock(nn.Module):
    """An inverted residual block with squeeze-and-excitation."""

    features: int
    size: int
    stride: int
    has_expansion: bool
    sync: bool

    @nn.compact
    def __call__(self, x: Array, training: TrainingContext | None) -> Array:
        y = x
        if self.has_expansion:
            y = nn.silu(ConvNorm(6 * x.shape[-1], sync=self.sync, name="pw")(y, training))
        width = y.shape[-1]
        depthwise = ConvNorm(width, self.size, stride=self.stride, sync=self.sync, depthwise=True, name="dw")
        y = nn.silu(depthwise(y, training))
        mean = y.mean((1, 2), jnp.float32, keepdims=True)
        gate = Conv(width, size=1, name="expand")(
            nn.silu(Conv(x.shape[-1] // 4, size=1, name="reduce")(mean))
        )
        y = y * nn.sigmoid(gate).astype(y.dtype)
        y = ConvNorm(self.features, sync=self.sync, name="pwl")(y, training)
        return x + y if x.shape == y.shape else y


class EfficientNet(nn.Module):
    """[B, H, W, 3] -> a map of 1280 channels. `domain` is `pixels`, `amplitude` or `phase`."""

    domain: str
    sync: bool

    @nn.compact
    def __call__(self, x: Array, training: TrainingContext | None = None) -> Features:
        x = x if self.domain == "pixels" else compute_spectrum(x, self.domain)
        x = nn.silu(ConvNorm(32, size=3, stride=2, sync=self.sync, name="stem")(x, training))
        for stage, (block_count, size, stride, features) in enumerate(_STAGES):
            for index in range(block_count):
                block = MBConvBlock(
                    features,
                    size=size,
                    stride=1 if index else stride,
                    has_expansion=stage > 0,
                    sync=self.sync,
                    name=f"block{stage}_{index}",
                )
                x = apply_shared_block(block, x, training)
        return {"map": nn.silu(ConvNorm(1280, sync=self.sync, name="head")(x, training))}
