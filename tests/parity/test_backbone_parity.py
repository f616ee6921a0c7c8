import functools

import jax
import numpy as np
import pytest
import safetensors.numpy

from tests.tiny import make_random_image, relative_error
from webseg_jax.models import backbones, pretrained
from webseg_jax.models.network import SegmentationNetwork
from webseg_jax.models.state_dict import read_state_dict
from webseg_jax.settings import BackboneSettings

torch = pytest.importorskip("torch")
torch_models = pytest.importorskip("benchmarks.torch_models")
F = torch.nn.functional

IMAGES = make_random_image(0, (2, 70, 98, 3))
PATCH_COUNT = 5 * 7
NORMALIZED_IMAGES = torch.tensor(
    (IMAGES / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225], dtype=torch.float32
).permute(0, 3, 1, 2)


def load_float32_weights(name, source="", **settings):
    return pretrained.load_backbone_weights(
        BackboneSettings(name=name, weights=str(source), frozen=False, dtype="float32", **settings)
    )


def encode_images(weights):
    encode = functools.partial(SegmentationNetwork(weights.settings).apply, method="encode_images")
    with jax.default_matmul_precision("highest"):  # A GPU would round float32 to TF32.
        return jax.jit(encode)(weights.variables, IMAGES)


@pytest.mark.parametrize(
    ("depth", "stride"), [(18, 8), (18, 32), (50, 16), pytest.param(101, 8, marks=pytest.mark.slow)]
)
def test_resnet_matches_pytorch(tmp_directory, depth, stride):
    torch.manual_seed(0)
    model = torch_models.ResNet(depth, stride).eval()
    # Batch norm's initial ones and zeros would hide a swapped tensor.
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor.add_(tensor.clone().uniform_(-0.2, 0.2))
    tensors = {key: tensor.numpy() for key, tensor in model.state_dict().items()}
    safetensors.numpy.save_file(tensors, tmp_directory / "model.safetensors")
    actual = encode_images(load_float32_weights(f"resnet{depth}", tmp_directory, stride=stride))
    expected = model(NORMALIZED_IMAGES).permute(0, 2, 3, 1).detach()
    assert relative_error(actual["map"], expected) < 1e-4


@pytest.mark.parametrize(
    "name",
    ["dinov2-small", "dinov2-small-registers", pytest.param("dinov2-base-registers", marks=pytest.mark.slow)],
)
def test_dinov2_matches_transformers(name):
    transformers = pytest.importorskip("transformers")
    weights = load_float32_weights(name)
    backbone = backbones.build_backbone(weights.settings)
    model = transformers.AutoModel.from_pretrained(backbone.default_weights, attn_implementation="eager")
    with torch.no_grad():
        expected = model(NORMALIZED_IMAGES, output_attentions=True)
    tokens = expected.last_hidden_state
    attention = expected.attentions[-1][:, :, 0, -PATCH_COUNT:]
    expected_saliency = (attention / attention.sum(-1, keepdim=True)).mean(1)

    actual = encode_images(weights)
    assert relative_error(actual["map"].reshape(2, PATCH_COUNT, -1), tokens[:, -PATCH_COUNT:]) < 1e-3
    assert relative_error(actual["pooled"], tokens[:, 0]) < 1e-3
    assert relative_error(np.exp(actual["saliency"]).reshape(2, PATCH_COUNT), expected_saliency) < 1e-3


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.06), ("float16", 0.01)])
def test_dinov2_matches_float32_in_half_precision(dtype, tolerance):
    weights = load_float32_weights("dinov2-small-registers")
    module = backbones.build_backbone(weights.settings).module
    images = NORMALIZED_IMAGES.permute(0, 2, 3, 1).numpy().astype(dtype)
    actual = jax.jit(module.apply)({"params": weights.variables["params"]["backbone"]}, images)
    assert actual["map"].dtype == dtype
    assert relative_error(actual["map"], encode_images(weights)["map"]) < tolerance


def test_vgg16_matches_pytorch():
    tensors = read_state_dict(pretrained.locate_backbone_file("timm/vgg16.tv_in1k"))

    def apply_layer(x, key, dilation, subsample=lambda kernel: kernel):
        kernel = subsample(torch.tensor(tensors[f"{key}.weight"]))
        bias = torch.tensor(tensors[f"{key}.bias"])
        return F.relu(F.conv2d(x, kernel, bias[:: len(bias) // len(kernel)], 1, "same", dilation))

    x = NORMALIZED_IMAGES
    for index in (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28):
        x = apply_layer(x, f"features.{index}", 2 if index > 21 else 1)
        if index in (2, 7, 14, 21, 28):
            x = F.max_pool2d(x, 3, 2 if index < 17 else 1, 1)
    pooled = F.avg_pool2d(x, 3, 1, 1)
    fc6_outputs = (
        apply_layer(pooled, "pre_logits.fc1", dilation, lambda kernel: kernel[::4, :, ::3, ::3] * 7 / 3)
        for dilation in (2, 3)
    )
    expected = sum(
        apply_layer(x, "pre_logits.fc2", 1, lambda kernel: kernel[::4, ::4] * 2) for x in fc6_outputs
    )

    actual = encode_images(load_float32_weights("vgg16", fc_rates=(2, 3), mean_pool=True, scene=True))
    assert relative_error(actual["map"], expected.permute(0, 2, 3, 1)) < 1e-4
    assert actual["scene"].shape == (2, 2, 3, 1024)
