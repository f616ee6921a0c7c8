"""webseg's networks in plain PyTorch, with timm's parameter names, for benchmarks and parity tests."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

BLOCK_COUNTS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}


def normalize_images(images: Tensor) -> Tensor:
    """uint8 [B, H, W, 3] -> float32 [B, 3, H, W], with channels last in memory."""
    # `torch.tensor` would copy from the host, which waits for the GPU's queued work.
    mean, std = (
        torch.stack([torch.full((), value, device=images.device) for value in values])
        for values in ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    )
    return ((images / 255 - mean) / std).permute(0, 3, 1, 2)


def create_random_dinov2() -> nn.Module:
    """Returns DINOv2-small with registers."""
    import transformers  # Deferred: the import takes several seconds.

    config = transformers.Dinov2WithRegistersConfig(
        hidden_size=384, num_attention_heads=6, image_size=518, patch_size=14
    )
    return transformers.Dinov2WithRegistersModel(config).eval()


def _create_conv(
    in_channels: int, out_channels: int, size: int = 1, stride: int = 1, dilation: int = 1
) -> nn.Conv2d:
    padding = dilation * (size // 2)
    return nn.Conv2d(in_channels, out_channels, size, stride, padding, dilation, bias=False)


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, width: int, bottleneck: bool, stride: int, dilation: int) -> None:
        super().__init__()
        self.out_channels = 4 * width if bottleneck else width
        if bottleneck:
            convs = [
                _create_conv(in_channels, width),
                _create_conv(width, width, 3, stride, dilation),
                _create_conv(width, self.out_channels),
            ]
        else:
            convs = [
                _create_conv(in_channels, width, 3, stride, dilation),
                _create_conv(width, width, 3, dilation=dilation),
            ]
        self.layers = [(conv, nn.BatchNorm2d(conv.out_channels)) for conv in convs]
        for index, (conv, norm) in enumerate(self.layers, 1):
            self.add_module(f"conv{index}", conv)
            self.add_module(f"bn{index}", norm)
        self.downsample: nn.Module = nn.Identity()
        if stride > 1 or in_channels != self.out_channels:
            projection = _create_conv(in_channels, self.out_channels, stride=stride)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(self.out_channels))

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for conv, norm in self.layers[:-1]:
            y = F.relu(norm(conv(y)), inplace=True)
        conv, norm = self.layers[-1]
        return F.relu(norm(conv(y)).add_(self.downsample(x)), inplace=True)


class ResNet(nn.Module):
    def __init__(self, depth: int, output_stride: int) -> None:
        super().__init__()
        self.conv1 = _create_conv(3, 64, size=7, stride=2)
        self.bn1 = nn.BatchNorm2d(64)
        self.out_channels = 64
        total_stride = 4
        dilation = 1
        for stage, block_count in enumerate(BLOCK_COUNTS[depth]):
            stride = 2 if stage else 1
            if total_stride * stride > output_stride:
                stride = 1
                dilation *= 2
            total_stride *= stride
            blocks = []
            for index in range(block_count):
                block_stride = 1 if index else stride
                blocks.append(
                    ResidualBlock(self.out_channels, 64 << stage, depth >= 50, block_stride, dilation)
                )
                self.out_channels = blocks[-1].out_channels
            self.add_module(f"layer{stage + 1}", nn.Sequential(*blocks))

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.bn1(self.conv1(x)), inplace=True), 3, stride=2, padding=1)
        return self.layer4(self.layer3(self.layer2(self.layer1(x))))


class DeepLab(nn.Module):
    """A ResNet at stride 8 with frozen norm statistics, and the LargeFOV head."""

    def __init__(self, depth: int, num_classes: int, width: int, dropout: float) -> None:
        super().__init__()
        self.backbone = ResNet(depth, output_stride=8).eval()
        self.fc6 = nn.Conv2d(self.backbone.out_channels, width, 3, padding=12, dilation=12)
        self.fc7 = nn.Conv2d(width, width, 1)
        self.classifier = nn.Conv2d(width, num_classes, 1)
        self.dropout = dropout

    def forward(self, x: Tensor) -> Tensor:
        x = F.dropout(F.relu(self.fc6(self.backbone(x))), self.dropout)
        return self.classifier(F.relu(self.fc7(x)))


class DeepLabV3(nn.Module):
    """WILSON's network: a ResNet at stride 16 and a DeepLabv3 head. Returns the features and the logits."""

    def __init__(self, depth: int, num_classes: int, width: int) -> None:
        super().__init__()
        self.backbone = ResNet(depth, output_stride=16)
        in_channels = self.backbone.out_channels
        self.rate0 = _create_conv(in_channels, width)
        self.scene = _create_conv(in_channels, width)
        self.rate12, self.rate24, self.rate36 = (
            _create_conv(in_channels, width, 3, dilation=dilation) for dilation in (6, 12, 18)
        )
        self.local_norm = nn.BatchNorm2d(4 * width)
        self.scene_norm = nn.BatchNorm2d(width)
        self.norm = nn.BatchNorm2d(width)
        self.project = _create_conv(4 * width, width)
        self.scene_project = _create_conv(width, width)
        self.classifier = nn.Conv2d(width, num_classes, 1)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        x = self.backbone(images)
        local = torch.cat([conv(x) for conv in (self.rate0, self.rate12, self.rate24, self.rate36)], 1)
        scene = self.scene_norm(self.scene(x.mean((2, 3), keepdim=True)))
        y = self.project(F.leaky_relu(self.local_norm(local))) + self.scene_project(F.leaky_relu(scene))
        return x, self.classifier(F.leaky_relu(self.norm(y)))


class Localizer(nn.Module):
    """The caller applies `conv1`, so that the training and inference passes can share its output."""

    def __init__(self, in_channels: int, width: int, num_classes: int) -> None:
        super().__init__()
        self.conv1 = _create_conv(in_channels, width, 3)
        self.conv2 = _create_conv(width, width, 3)
        self.norm1 = nn.BatchNorm2d(width)
        self.norm2 = nn.BatchNorm2d(width)
        self.classifier = nn.Conv2d(width, num_classes, 1)

    def forward(self, hidden: Tensor, training: bool) -> Tensor:
        def apply_norm(norm: nn.BatchNorm2d, x: Tensor) -> Tensor:
            return F.leaky_relu(
                F.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, training)
            )

        return self.classifier(apply_norm(self.norm2, self.conv2(apply_norm(self.norm1, hidden))))
