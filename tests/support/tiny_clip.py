"""Writes a small OpenCLIP model with random weights."""

import json

import numpy as np
import safetensors.numpy
import tokenizers

VOCABULARY = ("<unknown>", "a", "photo", "of", "cat", "dog", "<start>", "<end>")
MEAN = (0.4, 0.5, 0.6)
STD = (0.2, 0.3, 0.25)
CONFIG = {
    "model_cfg": {
        "embed_dim": 8,
        "vision_cfg": {"image_size": 12, "layers": 2, "width": 24, "head_width": 12, "patch_size": 4},
        "text_cfg": {
            "context_length": 7,
            "vocab_size": len(VOCABULARY),
            "width": 16,
            "heads": 2,
            "layers": 2,
        },
    },
    "preprocess_cfg": {"mean": MEAN, "std": STD},
}


def write_tiny_clip(directory):
    """Writes the configuration, the tokenizer and the weights, and returns the state dict."""
    shapes = {
        "logit_scale": (),
        "token_embedding.weight": (len(VOCABULARY), 16),
        "positional_embedding": (7, 16),
        "text_projection": (16, 8),
        "visual.conv1.weight": (24, 3, 4, 4),
        "visual.class_embedding": (24,),
        "visual.positional_embedding": (10, 24),
        "visual.proj": (24, 8),
    }
    weight_shapes = {"ln_final.": (16,), "visual.ln_pre.": (24,), "visual.ln_post.": (24,)}
    for prefix, width in (("", 16), ("visual.", 24)):
        for index in range(2):
            block = f"{prefix}transformer.resblocks.{index}"
            weight_shapes |= {
                f"{block}.ln_1.": (width,),
                f"{block}.ln_2.": (width,),
                f"{block}.attn.in_proj_": (3 * width, width),
                f"{block}.attn.out_proj.": (width, width),
                f"{block}.mlp.c_fc.": (4 * width, width),
                f"{block}.mlp.c_proj.": (width, 4 * width),
            }
    for prefix, shape in weight_shapes.items():
        shapes |= {f"{prefix}weight": shape, f"{prefix}bias": shape[:1]}
    generator = np.random.default_rng(0)
    tensors = {key: np.array(generator.normal(0, 0.4, shape), np.float32) for key, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, directory / "open_clip_model.safetensors")
    (directory / "open_clip_config.json").write_text(json.dumps(CONFIG))

    token_ids = {token: index for index, token in enumerate(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(token_ids, unk_token="<unknown>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<start> $A <end>", special_tokens=[(token, token_ids[token]) for token in VOCABULARY[-2:]]
    )
    tokenizer.save(str(directory / "tokenizer.json"))
    return tensors
