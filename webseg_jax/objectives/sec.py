"""Seed, expand and constrain (Kolesnikov and Lampert 2016): Eq. 1 of Shen 2018.

Each loss takes the smoothed probabilities p [B, N, C] of N positions, and returns one value per image.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from data_prep.errors import require
from webseg_jax.models.network import SegmentationNetwork, Variables
from webseg_jax.objectives.base import Batch, Result, forward, make_per_image_term
from webseg_jax.ops import crf
from webseg_jax.ops.platform import is_cpu_target
from webseg_jax.ops.precision import resolve_compute_dtype
from webseg_jax.settings import CrfSettings

_MIN_PROBABILITY = 1e-4
_REFERENCE_POSITION_COUNT = 41 * 41  # The grid for which `rank_pool_decays` is specified.
_REFERENCE_IMAGE_SIZE = 480  # The image side, in pixels, for which the CRF's spatial sigmas are specified.


@dataclasses.dataclass(frozen=True)
class SecSettings:
    expand: bool = True  # Whether to add the expand loss.
    rank_pool_decays: tuple[float, ...] = (0.996, 0.999)  # For foreground classes and for background.
    # smooth_weight, smooth_sigma, weight, sigma_xy and sigma_rgb of `CrfSettings`.
    crf_parameters: tuple[float, ...] = (3.0, 3.0, 10.0, 80.0, 13.0)
    crf_on_logits: bool = True  # With False, the CRF's unary input is the softmax, as in the paper's code.

    def __post_init__(self) -> None:
        require(
            len(self.rank_pool_decays) == 2 and all(0 < decay <= 1 for decay in self.rank_pool_decays),
            f"loss.rank_pool_decays must be 2 values in (0, 1], got {self.rank_pool_decays}",
        )
        require(
            len(self.crf_parameters) == 5, f"loss.crf_parameters must be 5 values, got {self.crf_parameters}"
        )

    @property
    def crf_settings(self) -> CrfSettings:
        smooth_weight, smooth_sigma, weight, sigma_xy, sigma_rgb = self.crf_parameters
        return CrfSettings(smooth_weight, smooth_sigma, weight, sigma_xy, sigma_rgb)


def smoothed_softmax(logits: Array) -> Array:
    """(softmax(logits) + eps) / (1 + C eps), which keeps the losses' logarithms finite."""
    return (jax.nn.softmax(logits) + _MIN_PROBABILITY) / (1 + logits.shape[-1] * _MIN_PROBABILITY)


def _masked_mean(values: Array, mask: Array, axis: int | tuple[int, ...]) -> Array:
    """Is 0 for an empty `mask`: an image may have no cue, no tag, or no absent class."""
    return jnp.where(mask, values, 0).sum(axis) / jnp.maximum(mask.sum(axis), 1)


def seed_loss(p: Array, cues: Array) -> Array:
    """-log p, averaged over the true entries of `cues`, bool [B, N, C]."""
    return _masked_mean(-jnp.log(p), cues, (1, 2))


def rank_pool(sorted_p: Array, decays: Array) -> Array:
    """Ascending [B, C, N] -> [B, C]: rank pooling, sum_j d^j p_(j) / sum_j d^j, p_(0) the largest."""
    weights = decays[:, None] ** jnp.arange(sorted_p.shape[2] - 1, -1, -1)
    return (sorted_p * weights).sum(2) / weights.sum(1)


def expand_loss(p: Array, tags: Array, decays: tuple[float, ...]) -> Array:
    """-log rank_pool(p) for the tagged classes and background, and -log(1 - max p) for the absent classes.

    `decays` is (foreground, background).
    """
    is_foreground = jnp.arange(p.shape[2]) > 0
    class_decays = jnp.where(is_foreground, decays[0], decays[1]) ** (_REFERENCE_POSITION_COUNT / p.shape[1])
    sorted_p = jnp.sort(p.swapaxes(1, 2), stable=False)
    pooled_losses = -jnp.log(rank_pool(sorted_p, class_decays))
    # The gradient of `p.max` divides by count(p == max), which is 0 if XLA recomputes p with other rounding.
    absent_loss = _masked_mean(-jnp.log1p(-sorted_p[..., -1]), is_foreground & ~tags, 1)
    return _masked_mean(pooled_losses, is_foreground & tags, 1) + absent_loss + pooled_losses[:, 0]


def constrain_loss(p: Array, refined: Array) -> Array:
    """KL(Q || p) averaged over positions. Q is the CRF's output `refined`, clipped and without gradient."""
    q = jnp.maximum(jax.lax.stop_gradient(refined), _MIN_PROBABILITY)
    q /= q.sum(-1, keepdims=True)
    return (q * jnp.log(q / p)).sum(-1).mean(1)


def sec_objective(
    network: SegmentationNetwork,
    variables: Variables,
    batch: Batch,
    keys: Array,
    *,
    settings: SecSettings = SecSettings(),
) -> Result:
    """The sum of the three losses. The cues of a position are the classes in its cell of the mask."""
    outputs, stats = forward(network, variables, batch, keys)
    logits = outputs["logits"]
    batch_size, height, width, num_classes = logits.shape
    cells = batch["mask"].reshape(batch_size, height, -1, width, batch["mask"].shape[2] // width)
    cues = (cells[..., None] == jnp.arange(num_classes)).any((2, 4))
    unary = jax.lax.stop_gradient(logits if settings.crf_on_logits else jax.nn.softmax(logits))
    crf_settings = settings.crf_settings.scale_spatial_sigmas(_REFERENCE_IMAGE_SIZE / width)
    # On an accelerator, the N x N kernel is read in each iteration, so its size limits the speed.
    kernel_dtype = "float32" if is_cpu_target() else resolve_compute_dtype(network.backbone_settings.dtype)
    refined = crf.run_exact_mean_field(outputs["guide"], unary, crf_settings, kernel_dtype)

    flat_shape = (batch_size, height * width, num_classes)
    p = smoothed_softmax(logits).reshape(flat_shape)
    losses = {
        "seed": seed_loss(p, cues.reshape(flat_shape)),
        "constrain": constrain_loss(p, refined.reshape(flat_shape)),
    }
    if settings.expand:
        losses["expand"] = expand_loss(p, batch["tags"], settings.rank_pool_decays)
    return Result({name: make_per_image_term(loss) for name, loss in losses.items()}, {}, stats)
