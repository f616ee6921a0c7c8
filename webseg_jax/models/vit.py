"""The vision transformer. The defaults are DINOv2's (Oquab et al. 2023); CLIP's image tower sets others."""

import cv2
import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array
from PIL import Image

from webseg_jax.models.layers import Features, TrainingContext
from webseg_jax.models.transformer import EncoderBlock, apply_encoder_blocks, create_layer_norm
from webseg_jax.ops import linear

# Flax path -> key in the DINOv2 checkpoints of the transformers library.
CHECKPOINT_KEY_PATTERNS = (
    (r"(cls_token|register_tokens|position_embeddings)", r"embeddings.\1"),
    (r"patch_(kernel|bias)", r"embeddings.patch_embeddings.projection.\1"),
    (r"block(\d+)/(query|key|value)/(\w+)", r"encoder.layer.\1.attention.attention.\2.\3"),
    (r"block(\d+)/out/(\w+)", r"encoder.layer.\1.attention.output.dense.\2"),
    (r"block(\d+)/(fc\d)/(\w+)", r"encoder.layer.\1.mlp.\2.\3"),
    (r"block(\d+)/(norm\d)/(\w+)", r"encoder.layer.\1.\2.\3"),
    (r"block(\d+)/gain(\d)", r"encoder.layer.\1.layer_scale\2.lambda1"),
    (r"norm/(\w+)", r"layernorm.\1"),
)
IGNORED_KEY_PATTERN = r"embeddings\.mask_token"
EMBEDDING_INIT = nn.initializers.normal(0.02)


class ViT(nn.Module):
    """Maps normalized images [B, H, W, 3] to features, in the dtype of the images.

    "map" [B, h, w, width] holds the patch tokens and "pooled" [B, width] the class token. "saliency"
    [B, h, w] is the logarithm of the class token's attention to the patches in the last block, averaged
    over the heads.
    """

    width: int
    depth: int = 12
    head_width: int = 64
    patch_size: int = 14
    register_count: int = 0
    position_grid_size: int = 37  # Patches per side of the stored position embeddings.
    antialias_positions: bool = False  # Whether pretraining resized those embeddings with antialiasing.
    norm_epsilon: float = 1e-6
    use_patch_bias: bool = True
    use_input_norm: bool = False  # A layer norm before the first block.
    use_layer_scale: bool = True
    # "map" holds the last block's projected values, which in CLIP describe their own patch (MaskCLIP, Zhou
    # et al. 2022). Its output tokens describe the whole image.
    use_value_map: bool = False

    @nn.compact
    def __call__(self, images: Array, training: TrainingContext | None = None) -> Features:
        dtype = images.dtype
        patches = self._embed_patches(images)
        batch_size, row_count, column_count, _ = patches.shape
        tokens = self._build_tokens(patches)
        if self.use_input_norm:
            tokens = create_layer_norm(self.norm_epsilon, "input_norm")(tokens)
        block = EncoderBlock(
            dtype=dtype,
            head_width=self.head_width,
            norm_epsilon=self.norm_epsilon,
            use_layer_scale=self.use_layer_scale,
            parent=None,
        )
        remat = training is not None and training.remat
        outputs = apply_encoder_blocks(self, block, tokens, self.depth, remat)
        final_norm = create_layer_norm(self.norm_epsilon, "norm")
        tokens = final_norm(outputs.tokens).astype(dtype)
        map_tokens = final_norm(outputs.projected_values).astype(dtype) if self.use_value_map else tokens
        first_patch_index = 1 + self.register_count
        patch_attention = nn.softmax(outputs.first_token_logits[:, first_patch_index:], axis=1).mean(-1)
        return {
            "map": map_tokens[:, first_patch_index:].reshape(patches.shape),
            "pooled": tokens[:, 0],
            "saliency": jnp.log(patch_attention + 1e-9).reshape(batch_size, row_count, column_count),
        }

    def _embed_patches(self, images: Array) -> Array:
        """Maps [B, H, W, 3] to [B, H // patch_size, W // patch_size, width]."""
        size = self.patch_size
        batch_size, height, width, _ = images.shape
        row_count = height // size
        column_count = width // size
        cropped = images[:, : row_count * size, : column_count * size]
        patches = cropped.reshape(batch_size, row_count, size, column_count, size * 3).swapaxes(2, 3)
        kernel = self.param("patch_kernel", EMBEDDING_INIT, (size, size, 3, self.width))
        embeddings = linear.matmul(patches.reshape(*patches.shape[:3], -1), kernel.reshape(-1, self.width))
        if self.use_patch_bias:
            return embeddings + self.param("patch_bias", nn.initializers.zeros, (self.width,))
        return embeddings

    def _build_tokens(self, patches: Array) -> Array:
        """Returns float32 [B, N, width]: the class token, the registers and the patches, with positions."""
        batch_size, row_count, column_count, _ = patches.shape
        grid_size = self.position_grid_size
        positions = self.param("position_embeddings", EMBEDDING_INIT, (1, 1 + grid_size**2, self.width))
        patch_positions = jnp.einsum(
            "yi,xj,ijd->yxd",
            _build_bicubic_matrix(grid_size, row_count, self.antialias_positions),
            _build_bicubic_matrix(grid_size, column_count, self.antialias_positions),
            positions[0, 1:].reshape(grid_size, grid_size, self.width),
            precision="highest",
        )
        prefixes = [self.param("cls_token", EMBEDDING_INIT, (1, 1, self.width)) + positions[:, :1]]
        if self.register_count:
            shape = (1, self.register_count, self.width)
            prefixes.append(self.param("register_tokens", EMBEDDING_INIT, shape))
        patch_tokens = (patches + patch_positions).reshape(batch_size, -1, self.width)
        return jnp.concatenate([*(jnp.tile(x, (batch_size, 1, 1)) for x in prefixes), patch_tokens], axis=1)


def _build_bicubic_matrix(input_size: int, output_size: int, antialias: bool) -> np.ndarray:
    """Returns the [output_size, input_size] matrix of PyTorch's bicubic resize along one axis.

    PyTorch's kernel equals Pillow's with antialiasing, and OpenCV's without.
    """
    identity = np.eye(input_size, dtype=np.float32)
    if antialias:
        resized = Image.fromarray(identity).resize((input_size, output_size), Image.Resampling.BICUBIC)
        return np.asarray(resized)
    return cv2.resize(identity, (input_size, output_size), interpolation=cv2.INTER_CUBIC)
