"""CLIP (Radford et al. 2021), which embeds images and texts in one space. It reads OpenCLIP checkpoints."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import tokenizers
from etils import epath
from jax import Array

from data_prep.errors import UserError, require
from data_prep.storage import files
from webseg_jax.models import state_dict
from webseg_jax.models.backbones import Backbone, normalize_images
from webseg_jax.models.layers import Features, TrainingContext
from webseg_jax.models.transformer import EncoderBlock, apply_encoder_blocks, create_layer_norm
from webseg_jax.models.vit import EMBEDDING_INIT, ViT
from webseg_jax.ops.precision import resolve_compute_dtype
from webseg_jax.settings import BackboneSettings

DEFAULT_WEIGHTS = "laion/CLIP-ViT-B-16-laion2B-s34B-b88K"
# The config of the default model, for compilation without a download.
_DEFAULT_CONFIG = {
    "model_cfg": {
        "embed_dim": 512,
        "vision_cfg": {"image_size": 224, "layers": 12, "width": 768, "patch_size": 16},
        "text_cfg": {"context_length": 77, "vocab_size": 49408, "width": 512, "heads": 8, "layers": 12},
    },
    "preprocess_cfg": {
        "mean": (0.48145466, 0.4578275, 0.40821073),
        "std": (0.26862954, 0.26130258, 0.27577711),
    },
}
_FILE_NAMES = ("open_clip_config.json", "tokenizer.json", "open_clip_model.safetensors")
_NORM_EPSILON = 1e-5
_IMAGE_KEY_PREFIX = "visual."
# Flax path within a tower -> OpenCLIP key, without the image tower's prefix.
_BLOCK_KEY_PATTERNS = (
    (r"(?:vit/)?block(\d+)/norm(\d)/(\w+)", r"transformer.resblocks.\1.ln_\2.\3"),
    (r"(?:vit/)?block(\d+)/(query|key|value)/(\w+)", r"transformer.resblocks.\1.attn.\2.\3"),
    (r"(?:vit/)?block(\d+)/out/(\w+)", r"transformer.resblocks.\1.attn.out_proj.\2"),
    (r"(?:vit/)?block(\d+)/fc1/(\w+)", r"transformer.resblocks.\1.mlp.c_fc.\2"),
    (r"(?:vit/)?block(\d+)/fc2/(\w+)", r"transformer.resblocks.\1.mlp.c_proj.\2"),
)
_IMAGE_KEY_PATTERNS = (
    (r"vit/patch_kernel", "conv1.weight"),
    (r"vit/cls_token", "class_embedding"),
    (r"vit/position_embeddings", "positional_embedding"),
    (r"vit/input_norm/(\w+)", r"ln_pre.\1"),
    (r"vit/norm/(\w+)", r"ln_post.\1"),
    (r"projection", "proj"),
    *_BLOCK_KEY_PATTERNS,
)
_TEXT_KEY_PATTERNS = (
    (r"token_embeddings", "token_embedding.weight"),
    (r"position_embeddings", "positional_embedding"),
    (r"norm/(\w+)", r"ln_final.\1"),
    (r"projection", "text_projection"),
    *_BLOCK_KEY_PATTERNS,
)


class ImageTower(nn.Module):
    """Maps normalized images to float32 embeddings of unit length.

    "pooled" [B, embedding_width] describes each image, and "map" [B, h, w, embedding_width] each patch.
    """

    vit: ViT
    embedding_width: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    @property
    def image_size(self) -> int:
        """The side length, in pixels, of the images that the model was trained on."""
        return self.vit.position_grid_size * self.vit.patch_size

    @nn.compact
    def __call__(self, images: Array, training: TrainingContext | None = None) -> Features:
        features = self.vit(images)
        projection = self.param("projection", EMBEDDING_INIT, (self.vit.width, self.embedding_width))
        return {name: _project_to_unit_length(features[name], projection) for name in ("map", "pooled")}

    def embed_images(self, images: Array) -> Array:
        """Maps uint8 images [B, H, W, 3] to their "pooled" embeddings."""
        dtype = resolve_compute_dtype("bfloat16", allow_float16=True)
        return self(normalize_images(images, self.mean, self.std).astype(dtype))["pooled"]


class TextTower(nn.Module):
    """Maps token IDs [B, N] and lengths [B] to float32 embeddings [B, embedding_width] of unit length."""

    vocabulary_size: int
    context_length: int
    width: int
    head_count: int
    depth: int
    embedding_width: int

    @nn.compact
    def __call__(self, token_ids: Array, lengths: Array) -> Array:
        embeddings = self.param("token_embeddings", EMBEDDING_INIT, (self.vocabulary_size, self.width))
        positions = self.param("position_embeddings", EMBEDDING_INIT, (self.context_length, self.width))
        tokens = jnp.take(embeddings, token_ids, axis=0) + positions[: token_ids.shape[1]]
        block = EncoderBlock(
            dtype=jnp.float32,
            head_width=self.width // self.head_count,
            norm_epsilon=_NORM_EPSILON,
            is_causal=True,
            parent=None,
        )
        tokens = apply_encoder_blocks(self, block, tokens, self.depth).tokens
        # Attention is causal, so the end-of-text token does not depend on the padding after it.
        end_tokens = tokens[jnp.arange(len(tokens)), lengths - 1]
        pooled = create_layer_norm(_NORM_EPSILON, "norm")(end_tokens)
        projection = self.param("projection", EMBEDDING_INIT, (self.width, self.embedding_width))
        return _project_to_unit_length(pooled, projection)


def _project_to_unit_length(tokens: Array, projection: Array) -> Array:
    embeddings = tokens.astype(jnp.float32) @ projection
    return embeddings / jnp.linalg.norm(embeddings, axis=-1, keepdims=True)


@dataclasses.dataclass(frozen=True)
class ImageTextModel:
    """Both towers and their weights. The logit of a pair is `logit_scale` times their embeddings' cosine."""

    image_tower: ImageTower
    image_variables: dict[str, Any]
    text_tower: TextTower
    text_variables: dict[str, Any]
    tokenizer: tokenizers.Tokenizer
    logit_scale: float

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Returns [len(texts), embedding_width]. A text is truncated to the context length."""
        encodings = self.tokenizer.encode_batch(list(texts))
        token_ids = np.array([encoding.ids for encoding in encodings], np.int32)
        lengths = np.array([sum(encoding.attention_mask) for encoding in encodings], np.int32)
        return np.asarray(jax.jit(self.text_tower.apply)(self.text_variables, token_ids, lengths))


def locate_model_files(source: str, setting_name: str) -> list[epath.Path]:
    """Returns the config, the tokenizer and the weights of a directory or a Hugging Face repository.

    Error messages name `setting_name` as the setting to correct.
    """
    require(
        not files.resolve_path(source).is_file(),
        f"{setting_name} must be a directory or a Hugging Face repository, got the file {source}",
    )
    return [state_dict.locate_model_file(source, file_name, setting_name) for file_name in _FILE_NAMES]


def load_image_text_model(source: str, setting_name: str) -> ImageTextModel:
    """Loads the model of `locate_model_files`."""
    config_path, tokenizer_path, weights_path = locate_model_files(source, setting_name)
    try:
        image_tower, text_tower = _build_towers(files.read_json(config_path))
        tensors = _split_attention_projections(state_dict.read_state_dict(weights_path))
        logit_scale = float(np.exp(tensors.pop("logit_scale")))
        image_variables, text_variables = _convert_towers(image_tower, text_tower, tensors)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{source} is not an OpenCLIP ViT model like {DEFAULT_WEIGHTS} "
            f"({type(error).__name__}: {error}); check {setting_name}"
        ) from error
    return ImageTextModel(
        image_tower=image_tower,
        image_variables=image_variables,
        text_tower=text_tower,
        text_variables=text_variables,
        tokenizer=_load_tokenizer(tokenizer_path, text_tower.context_length),
        logit_scale=logit_scale,
    )


def build_default_towers() -> tuple[ImageTower, TextTower]:
    return _build_towers(_DEFAULT_CONFIG)


def build_image_backbone(settings: BackboneSettings) -> Backbone:
    """Describes the image tower of `settings.weights` as a backbone, so that its features can be cached."""
    config = _DEFAULT_CONFIG
    if settings.weights:
        config = files.read_json(locate_model_files(settings.weights, "backbone.weights")[0])
    tower, _ = _build_towers(config)
    return Backbone(tower, tower.vit.patch_size, mean=tower.mean, std=tower.std, supports_float16=True)


def infer_tower_variables(tower: nn.Module, *inputs: Any) -> dict[str, Any]:
    """Returns the abstract variables of `tower`."""
    return jax.eval_shape(lambda *inputs: dict(tower.init(jax.random.key(0), *inputs)), *inputs)


def _build_towers(config: dict[str, Any]) -> tuple[ImageTower, TextTower]:
    model = config["model_cfg"]
    vision = model["vision_cfg"]
    text = model["text_cfg"]
    if model.get("quick_gelu"):
        raise ValueError("quick_gelu is not supported")
    vit = ViT(
        width=vision["width"],
        depth=vision["layers"],
        head_width=vision.get("head_width", 64),
        patch_size=vision["patch_size"],
        position_grid_size=vision["image_size"] // vision["patch_size"],
        norm_epsilon=_NORM_EPSILON,
        use_patch_bias=False,
        use_input_norm=True,
        use_layer_scale=False,
        use_value_map=True,
    )
    image_tower = ImageTower(
        vit=vit,
        embedding_width=model["embed_dim"],
        mean=tuple(config["preprocess_cfg"]["mean"]),
        std=tuple(config["preprocess_cfg"]["std"]),
    )
    text_tower = TextTower(
        vocabulary_size=text["vocab_size"],
        context_length=text["context_length"],
        width=text["width"],
        head_count=text["heads"],
        depth=text["layers"],
        embedding_width=model["embed_dim"],
    )
    return image_tower, text_tower


def _split_attention_projections(tensors: state_dict.StateDict) -> state_dict.StateDict:
    """Replaces each packed `in_proj_LEAF` by `query.LEAF`, `key.LEAF` and `value.LEAF`."""
    result = {}
    for key, tensor in tensors.items():
        if match := re.fullmatch(r"(.+)\.in_proj_(weight|bias)", key):
            for name, part in zip(("query", "key", "value"), np.split(tensor, 3), strict=True):
                result[f"{match[1]}.{name}.{match[2]}"] = part
        else:
            result[key] = tensor
    return result


def _convert_towers(
    image_tower: ImageTower, text_tower: TextTower, tensors: state_dict.StateDict
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the variables of both towers."""

    def convert_tower(
        tower: nn.Module,
        inputs: list[np.ndarray],
        tower_tensors: state_dict.StateDict,
        key_patterns: state_dict.KeyPatterns,
    ) -> dict[str, Any]:
        shapes = infer_tower_variables(tower, *inputs)["params"]
        variables = state_dict.convert_to_variables(
            tower_tensors, {"params": {"tower": shapes}}, key_patterns
        )
        return {"params": variables["params"]["tower"]}

    image_tensors = {
        key.removeprefix(_IMAGE_KEY_PREFIX): tensor
        for key, tensor in tensors.items()
        if key.startswith(_IMAGE_KEY_PREFIX)
    }
    image_tensors["class_embedding"] = image_tensors["class_embedding"][None, None]
    image_tensors["positional_embedding"] = image_tensors["positional_embedding"][None]
    text_tensors = {key: tensor for key, tensor in tensors.items() if not key.startswith(_IMAGE_KEY_PREFIX)}
    patch_size = image_tower.vit.patch_size
    image_inputs = [np.zeros((1, patch_size, patch_size, 3), np.float32)]
    text_inputs = [np.zeros((1, 1), np.int32), np.ones(1, np.int32)]
    return (
        convert_tower(image_tower, image_inputs, image_tensors, _IMAGE_KEY_PATTERNS),
        convert_tower(text_tower, text_inputs, text_tensors, _TEXT_KEY_PATTERNS),
    )


def _load_tokenizer(path: epath.Path, context_length: int) -> tokenizers.Tokenizer:
    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not a valid tokenizer file ({error}); download it again") from error
    tokenizer.enable_truncation(context_length)
    tokenizer.enable_padding()
    return tokenizer
