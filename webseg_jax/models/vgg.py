"""VGG16 as DeepLab and SEC use it, with timm's weights."""

import flax.linen as nn
import numpy as np
from jax import Array

from webseg_jax.models.layers import CUE_PERTURBATION, Conv, Features, TrainingContext
from webseg_jax.ops.activation import relu
from webseg_jax.ops.pooling import max_pool
from webseg_jax.settings import BackboneSettings

# Each group's channel count, and the indices of its convolutions in timm's `features`.
_GROUPS = ((64, (0, 2)), (128, (5, 7)), (256, (10, 12, 14)), (512, (17, 19, 21)), (512, (24, 26, 28)))
_CUE_LAYER_INDEX = 17  # conv4_1

CHECKPOINT_KEY_PATTERNS = (
    (r"(?:scene_)?conv(\d+)/(\w+)", r"features.\1.\2"),
    (r"(?:scene_)?fc6_\d+/(\w+)", r"pre_logits.fc1.\1"),
    (r"(?:scene_)?fc7_\d+/(\w+)", r"pre_logits.fc2.\1"),
)
IGNORED_KEY_PATTERN = r"(head|pre_logits)\..*"


def subsample_fc_weights(key: str, tensor: np.ndarray) -> np.ndarray:
    """Keeps every fourth channel of fc6 and fc7 and 3 x 3 taps, scaled to preserve the output's variance."""
    if not key.startswith("pre_logits"):
        return tensor
    if tensor.ndim == 1:
        return tensor[::4]
    return tensor[::4, :, ::3, ::3] * (7 / 3) if "fc1" in key else tensor[::4, ::4] * 2


class VGG16(nn.Module):
    """[B, H, W, 3] -> a map of 512 channels, or of 1024 with fc6 and fc7."""

    settings: BackboneSettings

    @nn.compact
    def __call__(self, x: Array, training: TrainingContext | None = None) -> Features:
        settings = self.settings

        def apply_group(x: Array, group: int, dilation: int = 1, prefix: str = "") -> Array:
            width, layer_indices = _GROUPS[group - 1]
            for index in layer_indices:
                x = relu(Conv(width, dilation=dilation, name=f"{prefix}conv{index}")(x))
                if index == _CUE_LAYER_INDEX and not prefix:
                    x = self.perturb(CUE_PERTURBATION, x)
            return x

        def apply_pooling(x: Array, group: int, output_stride: int) -> Array:
            if output_stride == 32:
                return max_pool(x, size=2)
            if 2**group <= output_stride:
                return max_pool(x)
            return max_pool(x, stride=1) if settings.dilate else x

        def apply_last_groups(
            x: Array, output_stride: int, fc_rates: tuple[int, ...], prefix: str = ""
        ) -> Array:
            x = apply_group(apply_pooling(x, 3, output_stride), 4, prefix=prefix)
            dilation = 2 if settings.dilate and output_stride == 8 else 1
            x = apply_group(apply_pooling(x, 4, output_stride), 5, dilation, prefix)
            x = apply_pooling(x, 5, output_stride)
            if settings.mean_pool:
                x = nn.avg_pool(x, (3, 3), padding="SAME")
            branches = []
            for rate in fc_rates:
                fc6 = relu(Conv(1024, dilation=rate, name=f"{prefix}fc6_{rate}")(x))
                branches.append(relu(Conv(1024, size=1, name=f"{prefix}fc7_{rate}")(fc6)))
            return sum(branches[1:], branches[0]) if branches else x

        for group in (1, 2):
            x = apply_pooling(apply_group(x, group), group, settings.stride)
        x = apply_group(x, 3)
        features = {"map": apply_last_groups(x, settings.stride, settings.fc_rates)}
        if settings.scene:
            features["scene"] = apply_last_groups(x, output_stride=32, fc_rates=(1,), prefix="scene_")
        return features
