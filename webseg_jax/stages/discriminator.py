"""The domain discriminator of Liu 2024, which selects the web images that resemble the target dataset."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jax import Array

from data_prep.datasets.dataset import Dataset, Record
from data_prep.errors import require
from data_prep.execution import process_group
from data_prep.execution.progress import logger, track_progress
from data_prep.imaging.transforms import View
from webseg_jax.engine import train_loop
from webseg_jax.models.network import SegmentationNetwork, Variables
from webseg_jax.models.pretrained import BackboneWeights
from webseg_jax.segmenter import Segmenter
from webseg_jax.settings import EngineSettings
from webseg_jax.stages import training
from webseg_jax.stages.context import StageContext

_CLASSES = ("background", "dataset")
_HELD_OUT_STRIDE = 5
_MAX_HELD_OUT_COUNT = 256  # Per domain.


@dataclasses.dataclass(frozen=True)
class DiscriminatorSettings:
    early_stop_accuracy: float = 0.8  # Balanced accuracy on the held-out images at which training stops.
    eval_interval_steps: int = 100
    max_images_per_class: int = 500
    # This fraction of min(max_images_per_class, class size) is kept even if its logits are negative.
    min_keep_fraction: float = 0.5

    def __post_init__(self) -> None:
        for name in ("eval_interval_steps", "max_images_per_class"):
            value = getattr(self, name)
            require(value >= 1, f"discriminator.selection.{name} must be at least 1, got {value}")


def compute_batch_domain_logits(
    network: SegmentationNetwork, variables: Variables, inputs: dict[str, Any]
) -> Array:
    """Returns [B]: the log-odds that each image is from the target dataset."""
    outputs: Any = network.apply(variables, inputs)
    return outputs["tags"][:, 1]


def compute_domain_logits(
    model: Segmenter, dataset: Dataset, view: View, engine: EngineSettings
) -> np.ndarray:
    """Returns [len(dataset)]: `compute_batch_domain_logits` for `view` of every image, on all processes."""

    def compute_shard_logits(records: Sequence[Record]) -> Iterable[float]:
        logits = model.map_network_function(records, view, engine, compute_batch_domain_logits)
        return map(float, track_progress(logits, "domain logits", len(records)))

    return np.array(process_group.flat_map_shards(compute_shard_logits, dataset.records))


def train_discriminator(
    context: StageContext,
    backbone: BackboneWeights,
    target_dataset: Dataset,
    web_dataset: Dataset,
    *,
    config: training.TrainingConfig,
    settings: DiscriminatorSettings,
) -> Segmenter:
    """Trains a binary classifier of target against web images, with early stopping on held-out images."""
    require(
        min(len(target_dataset), len(web_dataset)) >= _HELD_OUT_STRIDE,
        f"the discriminator needs at least {_HELD_OUT_STRIDE} images per domain, got {len(target_dataset)} "
        f"from the dataset and {len(web_dataset)} from the web; pass --config.new.discriminator=False",
    )
    target_train, target_held_out = _split_domain(target_dataset, tags=_CLASSES[1:])
    web_train, web_held_out = _split_domain(web_dataset, tags=())
    view = config.input.fixed_views[0]

    def should_stop(step: int, variables: Variables) -> bool:
        model = training.build_segmenter(_CLASSES, backbone, config, variables)
        target_recall = (compute_domain_logits(model, target_held_out, view, context.engine) > 0).mean()
        web_recall = (compute_domain_logits(model, web_held_out, view, context.engine) <= 0).mean()
        accuracy = (target_recall + web_recall) / 2
        logger.info(f"{context.name}: held-out balanced accuracy {accuracy:.0%} at step {step}")
        return bool(accuracy >= settings.early_stop_accuracy)

    components = training.build_training_components(
        (target_train, web_train), backbone, config, context.engine
    )
    variables = train_loop.run_train_loop(
        *components,
        context.directory,
        context.engine,
        context.name,
        (settings.eval_interval_steps, should_stop),
    )
    return training.build_segmenter(_CLASSES, backbone, config, variables)


def _split_domain(dataset: Dataset, tags: tuple[str, ...]) -> tuple[Dataset, Dataset]:
    """Returns the training and the held-out images of `dataset`, all labelled with `tags`."""
    records = tuple(record.replace(tags=tags, mask=None) for record in dataset.records)
    held_out_records = records[::_HELD_OUT_STRIDE][:_MAX_HELD_OUT_COUNT]
    excluded_records = set(held_out_records)
    train_records = tuple(record for record in records if record not in excluded_records)
    return Dataset(_CLASSES, train_records), Dataset(_CLASSES, held_out_records)


def filter_by_domain_score(
    context: StageContext,
    web_dataset: Dataset,
    model: Segmenter,
    *,
    view: View,
    settings: DiscriminatorSettings,
) -> Dataset:
    """Keeps the images of each class with the highest domain logits, within the limits of `settings`."""
    logits = compute_domain_logits(model, web_dataset, view, context.engine)
    class_sizes = collections.Counter(record.tags for record in web_dataset.records)
    ranks: collections.Counter[tuple[str, ...] | None] = collections.Counter()
    records = list(web_dataset.records)
    for index in np.argsort(-logits, kind="stable").tolist():
        tags = records[index].tags
        ranks[tags] += 1
        max_rank = min(settings.max_images_per_class, class_sizes[tags])
        if logits[index] <= 0:
            max_rank = math.ceil(settings.min_keep_fraction * max_rank)
        if ranks[tags] > max_rank:
            reason = f"rank {ranks[tags]} in its class by domain score"
            records[index] = records[index].replace(rejection_reason=reason)
    return Dataset.from_records(web_dataset.classes, records)
