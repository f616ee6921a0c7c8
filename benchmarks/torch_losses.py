"""The DeepLab, SEC and WILSON losses in PyTorch. Each module maps a batch to its total loss.

Without `is_tuned`, a module works as its paper's code does. With it, redundant work is omitted.
"""

import itertools

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks import torch_models
from webseg_jax.settings import CrfSettings

_MIN_PROBABILITY = 1e-4
_PAMR_DILATIONS = (1, 2, 4, 8, 12)
_SEC_CRF = CrfSettings(smooth_weight=3, smooth_sigma=3, weight=10, sigma_xy=80, sigma_rgb=13)


class SupervisedLoss(nn.Module):
    def __init__(self, depth: int, num_classes: int, width: int, dropout: float, is_tuned: bool) -> None:
        super().__init__()
        self.network = torch_models.DeepLab(depth, num_classes, width, dropout)
        self.is_tuned = is_tuned

    def compute_logits(self, image: Tensor) -> Tensor:
        return self.network(_prepare_pixels(image, self.is_tuned)).float()

    def forward(self, image: Tensor, mask: Tensor, tags: Tensor) -> Tensor:
        return F.cross_entropy(self.compute_logits(image), mask.long(), ignore_index=255)


class SecLoss(SupervisedLoss):
    def __init__(self, depth: int, num_classes: int, width: int, dropout: float, is_tuned: bool) -> None:
        super().__init__(depth, num_classes, width, dropout, is_tuned)
        self.register_buffer("decays", torch.tensor([0.999] + [0.996] * (num_classes - 1))[:, None])

    def forward(self, image: Tensor, mask: Tensor, tags: Tensor) -> Tensor:
        logits = self.compute_logits(image)
        with torch.autocast(image.device.type, enabled=False):
            guide = F.interpolate(
                image.permute(0, 3, 1, 2).float(), logits.shape[2:], mode="bilinear"
            ).round()
            run_crf = _run_dense_crf if self.is_tuned else _run_host_crf
            q = run_crf(guide, logits.detach(), spatial_scale=480 / logits.shape[3])
            q = F.normalize(q.flatten(2).clamp(min=_MIN_PROBABILITY), p=1, dim=1)
            p = F.normalize(logits.softmax(1).flatten(2) + _MIN_PROBABILITY, p=1, dim=1)
            constrain_loss = (q * (q / p).log()).sum(1).mean(1)

            cues = mask.flatten(1)[:, None] == torch.arange(p.shape[1], device=p.device)[:, None]
            seed_loss = -(cues * p.log()).sum((1, 2)) / cues.sum((1, 2)).clamp(min=1)

            weights = self.decays ** (torch.arange(p.shape[2], device=p.device) * 41 * 41 / p.shape[2])
            pooled = -((p.sort(2, descending=True).values * weights).sum(2) / weights.sum(1)).log()
            is_present = tags[:, 1:]
            is_absent = ~is_present
            present_loss = (pooled[:, 1:] * is_present).sum(1) / is_present.sum(1).clamp(min=1)
            absent_loss = -((1 - p[:, 1:].amax(2)).log() * is_absent).sum(1) / is_absent.sum(1).clamp(min=1)
            return (seed_loss + pooled[:, 0] + present_loss + absent_loss + constrain_loss).mean()


class WilsonLoss(nn.Module):
    """A step after the warm-up, with all five losses."""

    def __init__(
        self, depth: int, num_classes: int, width: int, old_class_count: int, is_tuned: bool
    ) -> None:
        super().__init__()
        self.network = torch_models.DeepLabV3(depth, num_classes, width)
        self.teacher = torch_models.DeepLabV3(depth, old_class_count, width).eval().requires_grad_(False)
        self.localizer = torch_models.Localizer(self.network.backbone.out_channels, width, num_classes)
        self.old_class_count = old_class_count
        self.is_tuned = is_tuned

    def forward(self, image: Tensor, mask: Tensor, tags: Tensor) -> Tensor:
        pixels = _prepare_pixels(image, self.is_tuned)
        with torch.no_grad():
            teacher_features, teacher_logits = self.teacher(pixels)
        features, logits = self.network(pixels)
        hidden = self.localizer.conv1(features)
        with torch.no_grad():
            inference_hidden = hidden if self.is_tuned else self.localizer.conv1(features)
            localizer_scores = self.localizer(inference_hidden, training=False).float().softmax(1)
        z = self.localizer(hidden, training=True).float()
        omega = teacher_logits.float().sigmoid()
        old = self.old_class_count
        with torch.autocast(image.device.type, enabled=False):
            m = z.softmax(1).flatten(2)
            area = m.mean(2)
            scores = (m * z.flatten(2)).sum(2) / (1 + m.sum(2)) + (1 - area) ** 3 * (0.01 + area).log()
            cls_loss = F.binary_cross_entropy_with_logits(scores[:, old:], tags[:, old:].float())
            kdl_loss = F.binary_cross_entropy_with_logits(z[:, :old], omega)
            kde_loss = F.mse_loss(features.float(), teacher_features.float())

            tagged_scores = localizer_scores * tags[..., None, None]
            q = (tagged_scores + (tagged_scores == tagged_scores.amax(1, keepdim=True))) / 2
            targets = torch.cat([torch.minimum(omega[:, :1], q[:, :1]), omega[:, 1:], q[:, old:]], 1)
            seg_loss = F.binary_cross_entropy_with_logits(logits.float(), targets) * z.shape[1]

            guide = F.interpolate(pixels, z.shape[2:], mode="bilinear", align_corners=True)
            sss_loss = _compute_sss_loss(z, _run_pamr(guide, localizer_scores), tags)
            return cls_loss + kdl_loss + kde_loss + seg_loss + sss_loss


def _prepare_pixels(image: Tensor, is_tuned: bool) -> Tensor:
    pixels = torch_models.normalize_images(image)
    return pixels if is_tuned else pixels.contiguous()


def _run_host_crf(guide: Tensor, logits: Tensor, spatial_scale: float) -> Tensor:
    from benchmarks.crf_peer import run_pydensecrf

    settings = _SEC_CRF.scale_spatial_sigmas(spatial_scale)
    images, energies = (x.permute(0, 2, 3, 1).cpu().numpy() for x in (guide.byte(), -logits))
    refined = np.stack([run_pydensecrf(*pair, settings) for pair in zip(images, energies, strict=True)])
    return torch.from_numpy(refined).to(logits.device)


def _run_dense_crf(guide: Tensor, logits: Tensor, spatial_scale: float) -> Tensor:
    def compute_exponents(x: Tensor) -> Tensor:
        """[..., N, D] -> |x_i - x_j|^2 / 2, [..., N, N]."""
        if torch.compiler.is_compiling():  # Inductor fuses this form into its consumers.
            return sum((values[..., None] - values[..., None, :]).square() for values in x.unbind(-1)) / 2
        return torch.cdist(x, x).square() / 2

    def build_kernel(exponents: Tensor) -> Tensor:
        weights = (-exponents).exp()
        scale = weights.sum(-1).rsqrt()
        return scale[..., None] * weights * scale[..., None, :]

    axes = [torch.arange(length, device=guide.device) * float(spatial_scale) for length in guide.shape[2:]]
    spatial = compute_exponents(torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).flatten(0, 1))
    colour = compute_exponents(guide.flatten(2).transpose(1, 2))
    smoothness = build_kernel(spatial / _SEC_CRF.smooth_sigma**2)
    appearance = build_kernel(spatial / _SEC_CRF.sigma_xy**2 + colour / _SEC_CRF.sigma_rgb**2)
    dtype = torch.bfloat16 if guide.is_cuda else torch.float32  # As in webseg.
    pairwise = (_SEC_CRF.smooth_weight * smoothness + _SEC_CRF.weight * appearance).to(dtype)
    unary = logits.flatten(2)
    q = unary.softmax(1)
    for _ in range(_SEC_CRF.iterations):
        q = (unary + q.to(dtype) @ pairwise).softmax(1)
    return q


def _compute_sss_loss(z: Tensor, refined: Tensor, tags: Tensor) -> Tensor:
    refined = refined * tags[..., None, None]
    thresholds = 0.6 * refined.amax((2, 3), keepdim=True)
    thresholds[:, 0] *= 7 / 6
    is_confident = refined > thresholds.clamp(min=0.2)
    seeds = is_confident & (is_confident.sum(1, keepdim=True) == 1)
    counts = seeds.sum((2, 3))
    weights = (counts.sum(1, keepdim=True) - counts) / (1 + counts.sum(1, keepdim=True))
    has_all_tags = (counts > 0).sum(1) == tags.sum(1)
    return -(((seeds * z.log_softmax(1)).mean((2, 3)) * weights).sum(1) * has_all_tags).mean()


def _run_pamr(image: Tensor, masks: Tensor) -> Tensor:
    def stack_neighbours(x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        padded = F.pad(x, [12] * 4, "replicate")
        offsets = itertools.product(_PAMR_DILATIONS, (-1, 0, 1), (-1, 0, 1))
        starts = [(12 + dilation * dy, 12 + dilation * dx) for dilation, dy, dx in offsets if dy or dx]
        return torch.stack([padded[..., top : top + height, left : left + width] for top, left in starts], 2)

    neighbours = stack_neighbours(image)
    centre = image[:, :, None]
    deviation = torch.cat([neighbours, *[centre] * len(_PAMR_DILATIONS)], 2).std(2, keepdim=True)
    affinity = (-(neighbours - centre).abs() / (1e-8 + 0.1 * deviation)).mean(1, keepdim=True).softmax(2)
    for _ in range(10):
        masks = (stack_neighbours(masks) * affinity).sum(2)
    return masks
