"""WILSON (Cermelli et al. 2022): learns new classes from tags, and old classes from the previous model.

All maps have the features' resolution. As in the paper, z [B, h, w, C] are the localizer's logits, and
omega [B, h, w, O] are the teacher's scores for background and the old classes.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from optax import sigmoid_binary_cross_entropy

from webseg_jax.models.network import ACTIVATIONS, SegmentationNetwork, Variables
from webseg_jax.objectives.base import Batch, Result, forward, make_per_image_term
from webseg_jax.objectives.segmentation import unbiased_cross_entropy
from webseg_jax.ops import pamr

# Key of the teacher's variables in the "stats" collection, which is not differentiated.
TEACHER_KEY = "teacher"


@dataclasses.dataclass(frozen=True)
class WilsonSettings:
    alpha: float = 0.5  # Weight of the localizer's argmax against its softmax in the student's targets.
    seed_loss_weight: float = 10.0  # Weight of the localizer's loss on seed masks, if the batch has them.


def compute_ngwp_scores(z: Array) -> Array:
    """Returns image-level logits [B, C]: normalized global weighted pooling (nGWP) plus the focal penalty."""
    m = jax.nn.softmax(z)
    area = m.mean((1, 2))
    return (m * z).sum((1, 2)) / (1 + m.sum((1, 2))) + (1 - area) ** 3 * jnp.log(0.01 + area)


def build_soft_targets(localizer_scores: Array, omega: Array, tags: Array, alpha: float) -> Array:
    """Returns the student's targets: the teacher's scores for old classes, the localizer's for new ones."""
    tagged_scores = localizer_scores * tags[:, None, None]
    is_maximum = tagged_scores.argmax(-1, keepdims=True) == jnp.arange(tags.shape[-1])
    q = alpha * is_maximum + (1 - alpha) * tagged_scores
    background = jnp.minimum(omega[..., :1], q[..., :1])
    return jnp.concatenate([background, omega[..., 1:], q[..., omega.shape[-1] :]], -1)


def sss_loss(z: Array, refined: Array, tags: Array) -> Array:
    """[B]: class-balanced cross-entropy of z at positions where exactly one class of `refined` is confident.

    The loss is 0 for an image in which a tagged class has no such position.
    """
    refined *= tags[:, None, None]
    peak_fractions = jnp.where(jnp.arange(z.shape[-1]) == 0, 0.7, 0.6)
    is_confident = refined > jnp.maximum(0.2, peak_fractions * refined.max((1, 2), keepdims=True))
    seeds = is_confident & (is_confident.sum(-1, keepdims=True) == 1)
    seed_counts = seeds.sum((1, 2))
    total_count = seed_counts.sum(1, keepdims=True)
    losses = -(seeds * jax.nn.log_softmax(z)).mean((1, 2)) * (total_count - seed_counts) / (1 + total_count)
    return losses.sum(1) * ((seed_counts > 0).sum(1) == tags.sum(1))


def wilson_objective(
    network: SegmentationNetwork,
    variables: Variables,
    batch: Batch,
    keys: Array,
    *,
    old_class_count: int,
    teacher_activation: str = "sigmoid",
    settings: WilsonSettings = WilsonSettings(),
    prelude: bool = False,
) -> Result:
    """The CLS, KDL, KDE, SEG and SSS losses. During the `prelude`, SEG and SSS are omitted.

    If the batch has seed masks, a further term trains the localizer on them.
    """
    stats = dict(variables["stats"])
    teacher_variables = stats.pop(TEACHER_KEY)
    teacher = network.clone(
        num_classes=old_class_count, head_settings=dataclasses.replace(network.head_settings, localizer=())
    )
    teacher_outputs: Any = teacher.apply(teacher_variables, batch)
    outputs, stats = forward(network, {"params": variables["params"], "stats": stats}, batch, keys)
    z = outputs["localizer_logits"]
    omega = ACTIVATIONS[teacher_activation](teacher_outputs["logits"])
    # The tags of a replayed image are the classes that the teacher predicts in its crop.
    teacher_tags = (omega.argmax(-1)[..., None] == jnp.arange(z.shape[-1])).any((1, 2))
    tags = jnp.where(batch["second"][:, None], teacher_tags.at[:, 0].set(True), batch["tags"])

    new_class_logits = compute_ngwp_scores(z)[:, old_class_count:]
    losses = {
        "cls": sigmoid_binary_cross_entropy(new_class_logits, tags[:, old_class_count:]).mean(1),
        "kdl": sigmoid_binary_cross_entropy(z[..., :old_class_count], omega).mean((1, 2, 3)),
    }
    if not network.backbone_settings.frozen:
        losses["kde"] = ((outputs["map"] - teacher_outputs["map"]) ** 2).mean((1, 2, 3))
    if not prelude:
        localizer_scores = jax.nn.softmax(outputs["localizer_inference_logits"])
        guide = (
            pamr.resize_align_corners(batch["image"], z.shape[1:3]) if "image" in batch else outputs["guide"]
        )
        targets = build_soft_targets(localizer_scores, omega, tags, settings.alpha)
        losses["seg"] = sigmoid_binary_cross_entropy(outputs["logits"], targets).sum(-1).mean((1, 2))
        losses["sss"] = sss_loss(z, pamr.refine_masks(guide, localizer_scores), tags)
    if "mask" in batch:
        # Seed masks label only the new classes, so the old classes are merged with background.
        loss_sum, pixel_count = unbiased_cross_entropy(z, batch["mask"], old_class_count)
        losses["seeds"] = settings.seed_loss_weight * loss_sum / jnp.maximum(pixel_count, 1)
    terms = {name: make_per_image_term(loss) for name, loss in losses.items()}
    return Result(terms, {}, {**stats, TEACHER_KEY: teacher_variables})
