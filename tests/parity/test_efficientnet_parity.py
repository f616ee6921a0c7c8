import jax
import pytest

from tests import tiny
from webseg_jax.models import pretrained
from webseg_jax.models.network import SegmentationNetwork
from webseg_jax.models.state_dict import read_state_dict
from webseg_jax.settings import BackboneSettings

torch = pytest.importorskip("torch")
F = torch.nn.functional

STRIDED_BLOCKS = ("blocks.1.0", "blocks.2.0", "blocks.3.0", "blocks.5.0")


def run_pytorch_efficientnet(tensors, images):
    """Returns the feature map [B, h, w, 1280] of timm's EfficientNet-B0 for uint8 `images` [B, H, W, 3]."""

    def apply_conv_norm(x, conv_name, norm_name, stride=1):
        kernel = tensors[f"{conv_name}.weight"]
        x = F.conv2d(
            x, kernel, stride=stride, padding=kernel.shape[-1] // 2, groups=x.shape[1] // kernel.shape[1]
        )
        keys = ("running_mean", "running_var", "weight", "bias")
        return F.batch_norm(x, *(tensors[f"{norm_name}.{key}"] for key in keys))

    def apply_biased_conv(x, name):
        return F.conv2d(x, tensors[f"{name}.weight"], tensors[f"{name}.bias"])

    x = (torch.tensor(images) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor(
        [0.229, 0.224, 0.225]
    )
    x = F.silu(apply_conv_norm(x.permute(0, 3, 1, 2), "conv_stem", "bn1", stride=2))
    for block in sorted({key[:10] for key in tensors if key.startswith("blocks")}):
        has_expansion = block != "blocks.0.0"
        norm_names = (f"{block}.bn{index}" for index in (1, 2, 3))
        y = F.silu(apply_conv_norm(x, f"{block}.conv_pw", next(norm_names))) if has_expansion else x
        stride = 2 if block in STRIDED_BLOCKS else 1
        y = F.silu(apply_conv_norm(y, f"{block}.conv_dw", next(norm_names), stride))
        gate = F.silu(apply_biased_conv(y.mean((2, 3), keepdim=True), f"{block}.se.conv_reduce"))
        gate = F.sigmoid(apply_biased_conv(gate, f"{block}.se.conv_expand"))
        projection_name = "conv_pwl" if has_expansion else "conv_pw"
        y = apply_conv_norm(y * gate, f"{block}.{projection_name}", next(norm_names))
        x = x + y if x.shape == y.shape else y
    return F.silu(apply_conv_norm(x, "conv_head", "bn2")).permute(0, 2, 3, 1)


def test_efficientnet_matches_pytorch():
    settings = BackboneSettings("efficientnet-pixels", frozen=False, dtype="float32")
    weights = pretrained.load_backbone_weights(settings)
    arrays = read_state_dict(pretrained.locate_backbone_file("timm/efficientnet_b0.ra_in1k"))
    images = tiny.make_random_image(0, (1, 64, 96, 3))
    network = SegmentationNetwork(weights.settings)
    actual = jax.jit(lambda variables: network.apply(variables, images, method="encode_images"))(
        weights.variables
    )
    expected = run_pytorch_efficientnet({key: torch.tensor(array) for key, array in arrays.items()}, images)
    assert tiny.relative_error(actual["map"], expected) < 1e-4
