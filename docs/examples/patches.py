"""Your own backbone: --config.backbone.name=patches:backbone --config.backbone.frozen=False."""

import flax.linen as nn

from webseg_jax.models.backbones import Backbone


class Patches(nn.Module):
    @nn.compact
    def __call__(self, images, training=None):
        """Maps normalized images [B, H, W, 3] to the feature `map` [B, H / 8, W / 8, 64]."""
        x = nn.gelu(nn.Conv(64, (8, 8), 8, dtype=images.dtype)(images))
        return {"map": x + nn.gelu(nn.Conv(64, (3, 3), dtype=images.dtype)(x))}


def backbone(settings):
    return Backbone(Patches(), multiple=8)
