"""Mathematically equivalent replacements for SmolVLM's layers that double its speed on a CPU."""

from typing import Any

import torch
import transformers

from data_prep.execution.parallel import disable_malloc_trim, thread_map

_EXPECTED_TOKEN_COUNT = 1024  # oneDNN selects the weight layout for this number of input rows.


def _compute_attention_per_head(
    _: Any, query: Any, key: Any, value: Any, mask: Any, scaling: float, **__: Any
) -> tuple[Any, None]:
    """The vision encoder's attention: [1, heads, N, D] inputs, [1, N, heads, D] output.

    The scores of one head fit in a core's cache. PyTorch's fused kernel is three times slower in bfloat16.
    """
    heads = zip(*(tensor[0].contiguous() for tensor in (query * scaling, key, value)), strict=True)
    return torch.stack([(q @ k.T).softmax(-1) @ v for q, k, v in heads], 1)[None], None


def _compute_grouped_attention(
    _: Any, query: Any, key: Any, value: Any, mask: Any, scaling: float, **__: Any
) -> tuple[Any, None]:
    """The text model's attention. The queries of one key head form one product, so no key is copied."""
    batch_size, head_count, token_count, head_size = query.shape
    scores = (query * scaling).reshape(batch_size, key.shape[1], -1, head_size) @ key.mT
    weights = (scores.view(batch_size, head_count, token_count, -1) + (0 if mask is None else mask)).softmax(
        -1
    )
    return (weights.view_as(scores) @ value).view_as(query).transpose(1, 2), None


class _FusedLinear(torch.nn.Module):
    """A linear layer with weights prepacked for oneDNN, and an optional fused activation."""

    def __init__(self, layer: torch.nn.Linear, activation: str = "none", algorithm: str = "") -> None:
        super().__init__()
        self._packed_weight = torch.ops.mkldnn._reorder_linear_weight(
            layer.weight.data, _EXPECTED_TOKEN_COUNT
        )
        self._bias = layer.bias.data
        self._activation = activation
        self._algorithm = algorithm

    def forward(self, inputs: Any) -> Any:
        return torch.ops.mkldnn._linear_pointwise(
            inputs, self._packed_weight, self._bias, self._activation, [], self._algorithm
        )


def optimize_for_cpu(model: Any) -> None:
    """Modifies a SmolVLM or Idefics3 model to encode one image per core. Images must not be padded."""
    disable_malloc_trim()
    transformers.AttentionInterface.register("per_head", _compute_attention_per_head)
    transformers.AttentionInterface.register("grouped", _compute_grouped_attention)
    transformers.AttentionMaskInterface.register("grouped", transformers.masking_utils.eager_mask)
    model.set_attn_implementation({"vision_config": "per_head", "text_config": "grouped"})
    encoder = model.model.vision_model
    if encoder.config.hidden_act == "gelu_pytorch_tanh" and torch.backends.mkldnn.is_available():
        for layer in encoder.encoder.layers:
            for name in ("q_proj", "k_proj", "v_proj", "out_proj"):
                setattr(layer.self_attn, name, _FusedLinear(getattr(layer.self_attn, name)))
            layer.mlp = torch.nn.Sequential(
                _FusedLinear(layer.mlp.fc1, activation="gelu", algorithm="tanh"), _FusedLinear(layer.mlp.fc2)
            )
    original_forward = encoder.forward
    thread_count = torch.get_num_threads()

    @torch.inference_mode()
    def encode_image(image: Any) -> Any:
        torch.set_num_threads(1)
        return original_forward(image[None]).last_hidden_state

    def encode_images_in_parallel(pixel_values: Any, **_: Any) -> Any:
        try:
            hidden_states = torch.cat(list(thread_map(encode_image, pixel_values, thread_count)))
        finally:
            torch.set_num_threads(thread_count)
        return transformers.modeling_outputs.BaseModelOutput(last_hidden_state=hidden_states)

    encoder.forward = encode_images_in_parallel
