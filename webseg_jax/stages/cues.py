"""SEC's localization cues (Kolesnikov and Lampert 2016), from two classifiers trained on tags."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from data_prep.datasets.dataset import Dataset, Record
from data_prep.datasets.shards import LabelledRecord, relabel_dataset
from data_prep.errors import require
from data_prep.execution.parallel import thread_map
from data_prep.imaging import masks
from data_prep.imaging.transforms import View
from webseg_jax.models.network import SegmentationNetwork, Variables
from webseg_jax.segmenter import Segmenter
from webseg_jax.stages.context import StageContext

# A position can have cues for several classes, but a mask pixel holds one. So each position is stored as a
# square cell of this many pixels per side. The SEC stage sets `input.mask_scale` to the same value.
CUE_CELL_SIZE = 3


@dataclasses.dataclass(frozen=True)
class CueSettings:
    # A position is a cue for a class if its activation exceeds this fraction of the class's maximum.
    foreground_threshold: float = 0.2
    # This fraction of the positions, those with the lowest saliency, are background cues.
    background_quantile: float = 0.1

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            require(0 < value < 1, f"cues.{name} must be between 0 and 1 exclusive, got {value}")


def make_cues(
    context: StageContext,
    dataset: Dataset,
    foreground_classifier: Segmenter,
    background_classifier: Segmenter,
    *,
    settings: CueSettings,
) -> Dataset:
    """Returns `dataset` with each image's cues as its mask, in the encoding of `encode_cues_as_mask`."""

    def map_classifier(
        model: Segmenter, function: Callable[..., Array], records: list[Record]
    ) -> Iterator[np.ndarray]:
        view = View((model.inference.size, model.inference.size))
        return model.map_network_function(records, view, context.engine, function)

    def label_record(item: tuple[Record, np.ndarray, np.ndarray]) -> LabelledRecord:
        record, activation_maps, saliency = item
        (tags,) = dataset.build_tag_matrix([record])
        cues = find_cues(activation_maps, saliency, tags, settings)
        return record, masks.encode_mask(encode_cues_as_mask(cues))

    def label_records(records: list[Record]) -> Iterator[LabelledRecord]:
        activation_maps = map_classifier(foreground_classifier, compute_activation_maps, records)
        saliencies = map_classifier(background_classifier, compute_gradient_saliency, records)
        return thread_map(label_record, zip(records, activation_maps, saliencies, strict=True))

    return relabel_dataset(dataset, context.directory, label_records, context.name)


def compute_activation_maps(
    network: SegmentationNetwork, variables: Variables, inputs: dict[str, Any]
) -> Array:
    """Returns the class activation maps [B, h, w, C]."""
    outputs: Any = network.apply(variables, inputs)
    return outputs["logits"]


def compute_gradient_saliency(
    network: SegmentationNetwork, variables: Variables, inputs: dict[str, Any]
) -> Array:
    """Returns max_k |d sum_c logit_c / d a_k| as [B, h, w], where c ranges over the foreground classes.

    `a` is the activation that the network exposes as its cue perturbation.
    """
    apply_with_perturbations = functools.partial(network.apply, mutable="perturbations")
    _, perturbation_shapes = jax.eval_shape(apply_with_perturbations, variables, inputs)
    require(
        bool(perturbation_shapes),
        f"the backbone {network.backbone_settings.name} exposes no activation for gradient cues; "
        "call self.perturb in its module",
    )

    def sum_foreground_logits(perturbations: Variables) -> Array:
        outputs: Any = network.apply(variables | perturbations, inputs)
        return outputs["tags"][:, 1:].sum()

    zero_perturbations = jax.tree.map(jnp.zeros_like, perturbation_shapes)
    (gradient,) = jax.tree.leaves(jax.grad(sum_foreground_logits)(zero_perturbations))
    return jnp.abs(gradient).max(-1).astype(jnp.float32)


def find_cues(
    activation_maps: np.ndarray, saliency: np.ndarray, tags: np.ndarray, settings: CueSettings
) -> np.ndarray:
    """Returns bool [h, w, C] from `activation_maps` [h, w, C], `saliency` [h', w'] and `tags` bool [C]."""
    thresholds = settings.foreground_threshold * np.maximum(activation_maps.max((0, 1)), 0)
    cues = (activation_maps > thresholds) & tags
    saliency = cv2.medianBlur(saliency.astype(np.float32), 3)
    is_background = saliency < np.sort(saliency, None)[int(settings.background_quantile * saliency.size)]
    cues[..., 0] = masks.resize_mask(is_background.astype(np.uint8), activation_maps.shape)
    return cues


def encode_cues_as_mask(cues: np.ndarray) -> np.ndarray:
    """Converts bool [h, w, C] to uint8 [CUE_CELL_SIZE * h, CUE_CELL_SIZE * w].

    The pixels of a cell cycle through the classes of its position. A cell with no cue is void.
    """
    height, width, _ = cues.shape
    cue_counts = cues.sum(-1, keepdims=True)
    # A stable sort lists the classes that have a cue first, in index order.
    class_indices = np.argsort(~cues, kind="stable")
    cells = np.take_along_axis(class_indices, np.arange(CUE_CELL_SIZE**2) % np.maximum(cue_counts, 1), -1)
    cells = np.where(cue_counts > 0, cells, masks.VOID).astype(np.uint8)
    cells = cells.reshape(height, width, CUE_CELL_SIZE, CUE_CELL_SIZE)
    return cells.swapaxes(1, 2).reshape(CUE_CELL_SIZE * height, CUE_CELL_SIZE * width)
