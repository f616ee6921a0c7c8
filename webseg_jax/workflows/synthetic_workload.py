"""A config's training stages on synthetic images and random weights, for `bench` and `bench --tune`."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
from etils import epath
from ml_collections import ConfigDict

from data_prep.datasets import synthetic, validation
from data_prep.datasets.dataset import Dataset
from data_prep.execution import process_group
from data_prep.importers import import_dataset, voc
from webseg_jax.config import parse_settings
from webseg_jax.engine import devices
from webseg_jax.engine.input_provider import InputProvider, release_features
from webseg_jax.models import pretrained
from webseg_jax.models.network import SegmentationNetwork, initialize_head
from webseg_jax.ops.platform import KernelChoices, get_compiler_options
from webseg_jax.ops.precision import resolve_compute_dtype
from webseg_jax.pipeline.graph import TrainingPlan
from webseg_jax.pipeline.run_records import get_package_versions
from webseg_jax.segmenter import Segmenter
from webseg_jax.settings import EngineSettings
from webseg_jax.stages import training

_IMAGE_COUNT = 32
_IMAGE_SHAPE = (375, 500)
_NEW_CLASS_COUNT = 5  # Added by a stage that extends a model.


@contextlib.contextmanager
def open_synthetic_workload(config: ConfigDict) -> Iterator[tuple[Dataset, EngineSettings]]:
    """Yields a temporary dataset, and the config's engine settings with a temporary feature cache."""
    devices.initialize_runtime()
    engine = parse_settings(EngineSettings, config.engine)
    with tempfile.TemporaryDirectory() as directory:
        with process_group.use_single_process():
            dataset = create_synthetic_dataset(epath.Path(directory))
        try:
            yield dataset, dataclasses.replace(engine, cache_dir=directory)
        finally:
            release_features()


def create_synthetic_dataset(directory: epath.Path) -> Dataset:
    """Writes and prepares JPEG files and masks with VOC's image size and classes."""
    synthetic.write_segmentation_dataset(directory / "synthetic", _IMAGE_COUNT, _IMAGE_SHAPE)
    dataset = validation.add_content_digests(import_dataset(directory / "synthetic"), keep_masks=True)
    dataset = dataclasses.replace(dataset, classes=voc.CLASSES)
    return validation.validate_dataset(directory / "prepared", dataset, classes=voc.CLASSES, keep_masks=True)


def create_random_backbone(plan: TrainingPlan) -> pretrained.BackboneWeights:
    return pretrained.load_backbone_weights(dataclasses.replace(plan.backbone, weights="random"))


def create_random_model(plan: TrainingPlan, classes: tuple[str, ...]) -> Segmenter:
    backbone = create_random_backbone(plan)
    network = SegmentationNetwork(backbone.settings, plan.config.head, len(classes))
    head_variables = initialize_head(network, plan.config.input.size, 0)
    return training.build_segmenter(classes, backbone, plan.config, head_variables)


def build_benchmark_components(
    dataset: Dataset, plan: TrainingPlan, engine: EngineSettings, kernel_choices: KernelChoices | None = None
) -> training.TrainingComponents:
    """Builds the step and loader of `plan`. `kernel_choices` defaults to the tuned choices."""
    initial_model: training.InitialModel
    if plan.extends_model:
        initial_model = create_random_model(plan, dataset.classes[:-_NEW_CLASS_COUNT])
        backbone = initial_model.backbone_weights
    else:
        initial_model = backbone = create_random_backbone(plan)
    with process_group.use_single_process():  # Each host has its own temporary cache.
        InputProvider(backbone, engine).populate_cache(
            dataset.records, lambda _: plan.config.input.fixed_views
        )
    streams = (dataset,) * plan.stream_count
    return training.build_training_components(streams, initial_model, plan.config, engine, kernel_choices)


def describe_environment(config: ConfigDict) -> dict[str, Any]:
    device = jax.devices()[0]
    return {
        "device": device.device_kind,
        "devices": jax.device_count(),
        "driver": device.client.platform_version,
        "versions": get_package_versions(),
        "xla_flags": os.environ.get("XLA_FLAGS", ""),
        "compiler_options": get_compiler_options(),
        "backbone": config.backbone.name,
        "dtype": resolve_compute_dtype(config.backbone.dtype),
    }
