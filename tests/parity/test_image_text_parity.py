import re

import jax
import numpy as np
import pytest

from tests.support import tiny_clip
from tests.tiny import make_random_image, relative_error
from webseg_jax.models import image_text

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

# Substitutions from OpenCLIP's keys to those of transformers, applied in order.
KEY_SUBSTITUTIONS = (
    (r"^visual\.transformer\.resblocks", "vision_model.encoder.layers"),
    (r"^transformer\.resblocks", "text_model.encoder.layers"),
    (r"^visual\.conv1", "vision_model.embeddings.patch_embedding"),
    (r"^visual\.class_embedding", "vision_model.embeddings.class_embedding"),
    (r"^visual\.positional_embedding", "vision_model.embeddings.position_embedding.weight"),
    (r"^visual\.ln_pre", "vision_model.pre_layrnorm"),
    (r"^visual\.ln_post", "vision_model.post_layernorm"),
    (r"^visual\.proj", "visual_projection.weight"),
    (r"^token_embedding", "text_model.embeddings.token_embedding"),
    (r"^positional_embedding", "text_model.embeddings.position_embedding.weight"),
    (r"^ln_final", "text_model.final_layer_norm"),
    (r"^text_projection", "text_projection.weight"),
    (r"ln_(\d)", r"layer_norm\1"),
    (r"\.attn\.", ".self_attn."),
    (r"c_fc", "fc1"),
    (r"c_proj", "fc2"),
)


def build_transformers_model(tensors):
    state_dict = {}
    for key, array in tensors.items():
        for pattern, replacement in KEY_SUBSTITUTIONS:
            key = re.sub(pattern, replacement, key)
        tensor = torch.tensor(array)
        if "in_proj_" in key:
            parts = zip("qkv", tensor.chunk(3), strict=True)
            state_dict |= {key.replace("in_proj_", f"{name}_proj."): part for name, part in parts}
        else:
            state_dict[key] = tensor.T if "_projection" in key else tensor
    common = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_act": "gelu"}
    text = {"hidden_size": 16, "intermediate_size": 64, "vocab_size": 8, "max_position_embeddings": 7}
    vision = {"hidden_size": 24, "intermediate_size": 96, "image_size": 12, "patch_size": 4}
    config = transformers.CLIPConfig(
        text_config=common | text | {"bos_token_id": 6, "eos_token_id": 7},
        vision_config=common | vision,
        projection_dim=8,
    )
    model = transformers.CLIPModel(config).eval()
    model.load_state_dict(state_dict)
    return model


def test_image_text_model_matches_transformers(tmp_directory, monkeypatch):
    monkeypatch.setattr(image_text, "resolve_compute_dtype", lambda *_, **__: "float32")
    reference_model = build_transformers_model(tiny_clip.write_tiny_clip(tmp_directory))
    images = make_random_image(0, (3, 12, 12, 3))
    pixel_values = torch.tensor((images / 255 - tiny_clip.MEAN) / tiny_clip.STD).float().permute(0, 3, 1, 2)
    texts = ["cat", "a photo of dog", "a photo of a cat dog cat"]
    token_ids = torch.tensor([[6, 4, 7, 0, 0, 0, 0], [6, 1, 2, 3, 5, 7, 0], [6, 1, 2, 3, 1, 4, 7]])
    with torch.no_grad():
        expected = reference_model(input_ids=token_ids, pixel_values=pixel_values)
        vision = reference_model.vision_model
        block = vision.encoder.layers[-1]
        block_input = vision.encoder.layers[0](vision.pre_layrnorm(vision.embeddings(pixel_values)), None)
        values = block.self_attn.out_proj(block.self_attn.v_proj(block.layer_norm1(block_input)))
        expected_map = reference_model.visual_projection(vision.post_layernorm(values))[:, 1:]
        expected_map = torch.nn.functional.normalize(expected_map, dim=-1).reshape(3, 3, 3, -1)

    model = image_text.load_image_text_model(str(tmp_directory), "weights")
    with jax.default_matmul_precision("highest"):
        image_embeddings = np.asarray(
            model.image_tower.apply(model.image_variables, images, method="embed_images")
        )
        features = jax.jit(model.image_tower.apply)(
            model.image_variables, pixel_values.permute(0, 2, 3, 1).numpy()
        )
        text_embeddings = model.embed_texts(texts)
    assert relative_error(image_embeddings, expected.image_embeds) < 1e-4
    assert relative_error(features["map"], expected_map) < 1e-4
    assert relative_error(text_embeddings, expected.text_embeds) < 1e-4
    logits = model.logit_scale * image_embeddings @ text_embeddings.T
    assert relative_error(logits, expected.logits_per_image) < 1e-4
