"""The first masks, from tags and class names: completes the tags, and thresholds the activation maps."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from data_prep.datasets.dataset import Dataset, Record
from data_prep.errors import UserError, format_list, require
from data_prep.execution.progress import logger
from webseg_jax.engine.device_function import Program
from webseg_jax.models.pretrained import BackboneWeights
from webseg_jax.stages import activation_maps, class_detection, map_thresholding
from webseg_jax.stages.class_detection import TagPredictionSettings
from webseg_jax.stages.context import StageContext
from webseg_jax.stages.feature_mapping import Arrays, FeatureBatch, FeatureMapper, MapperPrograms
from webseg_jax.stages.text_prior import TextPrior

_WITHOUT_WEB_TAGS = TagPredictionSettings(web=False)
_TAG_ITERATION_COUNT = 2  # Many more would merge classes that look alike.
_PEAK_STEP_COUNT = 2
_MIN_SAMPLE_SIZE = 512
_SAMPLE_SIZE_PER_CLASS = 24


@dataclasses.dataclass(frozen=True)
class SeedSettings:
    ridge_penalty: float = 0.3
    temperature: float = 0.1  # Of the feature affinity, which propagates a map from a part to the object.
    spreads: int = 4  # The number of propagation steps.
    # With each map scaled to 0..1, values between these two thresholds are void.
    background_threshold: float = 0.45
    foreground_threshold: float = 0.75
    # An image with incomplete tags may show an untagged class whose peak exceeds this, on a scale from the
    # median of the images without the class (0) to that of the images with it (1).
    untagged_class_margin: float = 0.3

    def __post_init__(self) -> None:
        map_thresholding.check_thresholds("seeds", *self.thresholds)
        require(self.ridge_penalty > 0, f"seeds.ridge_penalty must be positive, got {self.ridge_penalty}")
        require(self.temperature > 0, f"seeds.temperature must be positive, got {self.temperature}")

    @property
    def thresholds(self) -> map_thresholding.Thresholds:
        return self.background_threshold, self.foreground_threshold


def generate_seed_masks(
    context: StageContext,
    dataset: Dataset,
    backbone: BackboneWeights,
    prior: TextPrior | None = None,
    *,
    size: int,
    settings: SeedSettings,
    tag_settings: TagPredictionSettings = _WITHOUT_WEB_TAGS,
    class_count_threshold: int = 1,
) -> Dataset:
    """Returns `dataset` with masks, and with the tags that it has inferred.

    `class_count_threshold` is that of `Dataset.compute_negative_scarcity`.
    """
    mapper = FeatureMapper(context.engine, dataset, backbone, size, settings.temperature, prior)
    has_incomplete_tags = any(record.has_incomplete_tags for record in dataset.records)
    sample_size = max(_MIN_SAMPLE_SIZE, _SAMPLE_SIZE_PER_CLASS * len(dataset.classes))
    is_sampled = len(dataset) > sample_size and not has_incomplete_tags
    evidence = class_detection.collect_prior_evidence(
        mapper,
        dataset.sample_balanced(sample_size) if is_sampled else dataset,
        tag_settings.min_area_fraction,
    )
    if prior and (names := list(np.array(dataset.classes)[1:][~evidence.is_recognized[1:]])):
        logger.info(f"{context.name}: learning {format_list(map(str, names))} from tags alone, not the name")

    def fit_maps(tagged: Dataset) -> dict[str, np.ndarray]:
        scarcity = tagged.compute_negative_scarcity(class_count_threshold)
        return activation_maps.fit_activation_maps(mapper, tagged, evidence, scarcity, settings.ridge_penalty)

    tagged = dataset
    possible_classes: dict[Record, Arrays] = {}
    if has_incomplete_tags:
        log_odds = class_detection.compute_prior_log_odds(evidence)
        tagged = class_detection.add_detected_tags(dataset, log_odds, tag_settings)
        for _ in range(_TAG_ITERATION_COUNT):
            statistics = mapper.gather_results(
                functools.partial(
                    compute_activation_statistics, area_fraction=tag_settings.min_area_fraction
                ),
                dataset.records,
                constants=fit_maps(tagged),
                describe_record=lambda record: {"is_tagged": dataset.build_tag_matrix([record])[0]},
                uses_prior=False,
            )
            scarcity = tagged.compute_negative_scarcity(class_count_threshold)
            log_odds = class_detection.compute_tag_log_odds(
                evidence, statistics, tagged.build_tag_matrix(), dataset.build_tag_matrix(), scarcity
            )
            tagged = class_detection.add_detected_tags(dataset, log_odds, tag_settings)
        is_possible = class_detection.find_possible_classes(dataset, log_odds, settings.untagged_class_margin)
        possible_classes = {
            record: {"is_possible": row} for record, row in zip(tagged.records, is_possible, strict=True)
        }

    return map_thresholding.write_thresholded_masks(
        context,
        tagged,
        mapper,
        functools.partial(activation_maps.compute_seed_maps, step_count=settings.spreads),
        fit_maps(tagged),
        settings.thresholds,
        lambda record: possible_classes.get(record, {}),
    )


def compute_activation_statistics(batch: FeatureBatch, area_fraction: float) -> Array:
    """Returns [B, 2, C]: each activation map's peak, and its overlap with the image's given tags."""
    maps = activation_maps.compute_activation_maps(batch, _PEAK_STEP_COUNT)
    overlaps = class_detection.compute_map_overlaps(
        activation_maps.rescale_maps(maps), batch.inputs["is_tagged"]
    )
    return jnp.stack([class_detection.compute_map_peaks(maps, area_fraction), overlaps], 1)


def require_detected_classes(dataset: Dataset, class_names: list[str]) -> None:
    """Raises a UserError for each class that no image of `dataset` has as a given or an inferred tag."""
    tags = {tag for record in dataset.records for tag in record.tags or ()}
    if missing_classes := [name for name in class_names if name not in tags]:
        raise UserError(
            f"found no image of {format_list(missing_classes)}; describe it in English, as in "
            "NAME=PHRASE, tag some images, add a --source, or name only the other classes"
        )


def list_seed_programs(programs: MapperPrograms, settings: SeedSettings) -> list[Program]:
    """Returns the programs of `generate_seed_masks` that follow the backbones."""
    class_count = programs.class_count
    constants = {
        "weights": np.zeros((programs.feature_width, class_count), np.float32),
        "prior_weights": np.zeros(class_count, np.float32),
    }
    area_fraction = TagPredictionSettings().min_area_fraction
    compute_maps = functools.partial(activation_maps.compute_seed_maps, step_count=settings.spreads)
    seed_programs = [
        programs.describe_program(
            "seed-pooling",
            activation_maps.pool_regions,
            {"scarcity": np.float32(0)},
            {"prior_classes": np.zeros(class_count, bool)},
        ),
        programs.describe_program(
            "seed-peaks",
            functools.partial(compute_activation_statistics, area_fraction=area_fraction),
            constants,
            {"is_tagged": np.zeros(class_count, bool)},
        ),
        map_thresholding.describe_mask_program(
            programs, "seed-masks", compute_maps, constants, settings.thresholds, {}
        ),
    ]
    if programs.has_prior:
        function = functools.partial(class_detection.compute_prior_statistics, area_fraction=area_fraction)
        seed_programs.append(programs.describe_program("prior-statistics", function))
    return seed_programs
