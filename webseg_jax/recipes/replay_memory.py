"""Replay: images of the old classes, for a model that is learning new ones."""

import dataclasses
import math
from collections.abc import Sequence

from ml_collections import ConfigDict

from data_prep.datasets.dataset import Dataset, Record
from data_prep.datasets.validation import add_content_digests
from data_prep.errors import format_list
from data_prep.execution.progress import logger
from data_prep.language.settings import CaptionSettings
from data_prep.language.similarity import CaptionFilterSettings
from webseg_jax.config import parse_settings
from webseg_jax.pipeline.graph import Pipeline, StageInput, StageOutput, apply_function
from webseg_jax.pipeline.run_inputs import RunInputs
from webseg_jax.pipeline.run_records import load_training_records
from webseg_jax.recipes import ingestion
from webseg_jax.recipes.common import concatenate_datasets
from webseg_jax.stages import replay
from webseg_jax.stages.replay import ClassCaptions, ReplaySettings


def add_caption_stage(
    pipeline: Pipeline, name: str, dataset: StageOutput[Dataset], config: ConfigDict, inputs: RunInputs
) -> StageOutput[Dataset]:
    """Gives each image a caption: the one that is stored with it, or else a generated one."""
    settings = parse_settings(CaptionSettings, config.captioner)
    return pipeline.add_stage(
        name, replay.generate_captions, dataset.map(inputs.attach_captions), settings=settings
    )


class ReplayMemory:
    """Adds the replay stages. Only captions pass from one incremental step to the next."""

    def __init__(self, pipeline: Pipeline, config: ConfigDict, inputs: RunInputs) -> None:
        self._pipeline = pipeline
        self._config = config
        self._inputs = inputs
        self._settings = parse_settings(ReplaySettings, config.replay)
        self.captions: StageInput[ClassCaptions] = (
            inputs.base_model.replay_captions if inputs.base_model else ()
        )

    def add_captions(
        self, step: int, dataset: StageOutput[Dataset], step_classes: Sequence[str], total_class_count: int
    ) -> None:
        """Stores captions of a step's images: twice its part of the memory, as some name no class."""
        if self._settings.source != "captions" or not (self._inputs.source_specs or self._settings.export):
            return
        image_count = 2 * len(step_classes) * math.ceil(self._settings.memory / total_class_count)
        sample = dataset.map(Dataset.restrict_tags, step_classes).map(Dataset.sample_balanced, image_count)
        sample = add_caption_stage(self._pipeline, f"captions-{step}", sample, self._config, self._inputs)
        new_captions = self._pipeline.add_stage(
            f"replay-memory-{step}",
            replay.select_replay_captions,
            sample,
            queries=self._inputs.get_queries(step_classes),
        )
        self.captions = apply_function(_append_captions, self.captions, new_captions)

    def build_replay_dataset(
        self,
        name: str,
        old_classes: Sequence[str],
        new_classes: Sequence[str],
        earlier_datasets: Sequence[StageOutput[Dataset]] = (),
    ) -> StageOutput[Dataset] | None:
        """Returns images of `old_classes` from the sources, or from `earlier_datasets` if so configured."""
        settings = self._settings
        if settings.source == "data" and earlier_datasets:
            dataset = concatenate_datasets(*earlier_datasets).map(Dataset.restrict_tags, old_classes)
            return dataset.map(Dataset.sample_balanced, settings.memory)
        if settings.source in ("data", "none") or not self._inputs.source_specs:
            return None
        requests = apply_function(replay.build_replay_requests, old_classes, self.captions, settings)
        candidates, searches = ingestion.crawl_replay_candidates(
            self._pipeline, f"{name}-candidates", self._inputs, requests
        )
        filter_settings = parse_settings(CaptionFilterSettings, self._config.caption_filter)
        if filter_settings.threshold > 0:
            candidates = add_caption_stage(
                self._pipeline, f"{name}-captions", candidates, self._config, self._inputs
            )
        return self._pipeline.add_stage(
            name,
            replay.select_replay_images,
            candidates,
            searches=searches,
            new_class_queries=self._inputs.get_queries(new_classes),
            memory_size=settings.memory,
            settings=filter_settings,
        )

    def load_base_model_images(self, name: str, dataset: StageOutput[Dataset]) -> StageOutput[Dataset] | None:
        """Returns training images of the base model, for the old classes that `dataset` lacks.

        They are the negatives of the new classes. Returns None if the base model's work directory lists none.
        """
        base_model = self._inputs.base_model
        if base_model is None or self._settings.source == "none":
            return None
        old_classes = base_model.classes[1:]
        records = load_training_records(base_model.workdir, old_classes) if base_model.workdir else []
        base_images = None
        if records:
            sample = dataset.map(_sample_missing_classes, records, old_classes, self._settings.memory)
            base_images = ingestion.add_validation_stage(
                self._pipeline, f"{name}-base-images", sample, self._inputs.classes
            )
        self._pipeline.add_check(
            _warn_of_missing_classes, concatenate_datasets(dataset, base_images), old_classes
        )
        return base_images


def _append_captions(captions: ClassCaptions, new_captions: Sequence[Sequence[str]]) -> ClassCaptions:
    return (*captions, *((class_name, caption) for class_name, caption in new_captions))


def _list_missing_classes(dataset: Dataset, class_names: Sequence[str]) -> list[str]:
    tags = {tag for record in dataset.records for tag in record.tags or ()}
    return [name for name in class_names if name not in tags]


def _sample_missing_classes(
    dataset: Dataset, records: Sequence[Record], old_classes: Sequence[str], memory_size: int
) -> Dataset:
    """Samples the `records` that are not in `dataset`, for the `old_classes` that `dataset` lacks."""
    missing_classes = _list_missing_classes(dataset, old_classes)
    used_digests = {record.digest for record in dataset.records}
    # The images were not tagged for the new classes, so their tags are incomplete, like those of web images.
    unused_records = (
        record.replace(is_web_image=True) for record in records if record.digest not in used_digests
    )
    candidates = Dataset(dataset.classes, tuple(unused_records)).filter_by_tags(missing_classes)
    image_count = math.ceil(memory_size * len(missing_classes) / len(old_classes))
    sample = candidates.restrict_tags(old_classes).sample_balanced(image_count)
    # A file that has changed since the base model's run may no longer match its tags.
    expected_digests = {record.digest for record in sample.records}
    current = add_content_digests(sample, False)
    return dataclasses.replace(
        current, records=tuple(record for record in current.records if record.digest in expected_digests)
    )


def _warn_of_missing_classes(dataset: Dataset, old_classes: Sequence[str]) -> None:
    if missing_classes := _list_missing_classes(dataset, old_classes):
        logger.warning(
            "neither the inputs nor the base model's work directory have images of "
            f"{format_list(missing_classes)}, so the new classes lack these negatives; add some with --data"
        )
