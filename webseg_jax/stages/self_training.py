"""The second masks, from a head that was trained on the seeds, which averages out their errors."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from data_prep.datasets.dataset import Dataset, Record
from webseg_jax.engine.device_function import Program
from webseg_jax.inference.programs import infer_inference_variables
from webseg_jax.models.network import SegmentationNetwork, infer_feature_shapes, select_variables
from webseg_jax.segmenter import Segmenter
from webseg_jax.stages import edge_trimming, map_thresholding
from webseg_jax.stages.activation_maps import rescale_maps
from webseg_jax.stages.context import StageContext
from webseg_jax.stages.feature_mapping import Arrays, FeatureBatch, FeatureMapper, MapperPrograms

_STEP_COUNT = 2
# An incomplete tag may be wrong, so a probability below this is not scaled up to 1.
_MIN_UNVERIFIED_PEAK = 0.3


@dataclasses.dataclass(frozen=True)
class SelfTrainingSettings:
    enabled: bool = True
    temperature: float = 0.1  # Of the feature affinity.
    # With each tagged class's probability scaled to 0..1, values between these two thresholds are void.
    background_threshold: float = 0.25
    foreground_threshold: float = 0.55
    trim_edges: bool = True  # Removes the margin around each object, where the image's colours show one.

    def __post_init__(self) -> None:
        map_thresholding.check_thresholds("self_training", *self.thresholds)

    @property
    def thresholds(self) -> map_thresholding.Thresholds:
        return self.background_threshold, self.foreground_threshold


def compute_refined_maps(
    network: SegmentationNetwork, settings: SelfTrainingSettings, batch: FeatureBatch
) -> Array:
    """Returns [B, h, w, C]: the head's probabilities among each image's tags, scaled to 0..1.

    The scaling recovers an object that the head finds only weakly. An untagged class has its probability
    among all classes.
    """
    outputs: Any = network.apply(batch.constants["head"], {"features": batch.inputs["features"]})
    is_tagged = (jnp.arange(network.num_classes)[:, None] == batch.inputs["tag_indices"][:, None]).any(-1)
    is_tagged = is_tagged[:, None, None]
    logits = outputs["logits"]
    maps = batch.propagate_maps(
        jnp.where(is_tagged, jax.nn.softmax(logits, where=is_tagged), jax.nn.softmax(logits)), _STEP_COUNT
    )
    is_unverified = batch.inputs["has_incomplete_tags"][:, None, None, None]
    tagged_maps = is_tagged * rescale_maps(maps, jnp.where(is_unverified, _MIN_UNVERIFIED_PEAK, 1e-9))
    if settings.trim_edges:
        tagged_maps = edge_trimming.trim_maps(tagged_maps, batch.inputs["guide"], settings.thresholds)
    return jnp.where(is_tagged, tagged_maps, maps)


def refine_seed_masks(
    context: StageContext, dataset: Dataset, model: Segmenter, *, size: int, settings: SelfTrainingSettings
) -> Dataset:
    map_shape = infer_feature_shapes(model.network.backbone_settings, (size, size))[0]["map"].shape[1:3]

    def describe_record(record: Record) -> Arrays:
        row = {"is_possible": np.full(len(dataset.classes), record.has_incomplete_tags)}
        if settings.trim_edges:
            row["guide"] = edge_trimming.read_guide_image(record, map_shape)
        return row

    return map_thresholding.write_thresholded_masks(
        context,
        dataset,
        FeatureMapper(context.engine, dataset, model.backbone_weights, size, settings.temperature),
        functools.partial(compute_refined_maps, model.network, settings),
        {"head": select_variables(model.variables, "head")},
        settings.thresholds,
        describe_record,
    )


def describe_refinement_program(
    network: SegmentationNetwork, size: int, settings: SelfTrainingSettings, memory_bytes: int
) -> Program:
    """Returns the program of `refine_seed_masks`."""
    programs = MapperPrograms(network.backbone_settings, size, network.num_classes, False, memory_bytes)
    variables = infer_inference_variables(network, (size, size))
    guide_shape = np.multiply(programs.map_shape, edge_trimming.PIXELS_PER_CELL)
    return map_thresholding.describe_mask_program(
        programs,
        "refined-masks",
        functools.partial(compute_refined_maps, network, settings),
        {"head": select_variables(variables, "head")},
        settings.thresholds,
        {"guide": np.zeros((*guide_shape, 3), np.uint8)} if settings.trim_edges else {},
    )
