"""The first stages of every recipe: collecting, validating and deduplicating the images."""

import collections
import dataclasses
import itertools
import operator
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

from etils import epath

from data_prep.crawl.query_plan import CrawlRequest
from data_prep.crawl.sources import DirectorySource, Source
from data_prep.datasets.class_names import ClassQueries
from data_prep.datasets.dataset import Dataset
from data_prep.datasets.validation import add_content_digests
from data_prep.errors import UserError, format_list, require
from data_prep.execution.progress import logger
from data_prep.imaging.perceptual_hash import NearDuplicateIndex
from data_prep.storage.files import Blob
from webseg_jax.evaluation.near_duplicates import load_training_hashes
from webseg_jax.paths import CRAWL_DIRECTORY, REPLAY_DIRECTORY, REVIEW_DIRECTORY
from webseg_jax.pipeline import review_decisions
from webseg_jax.pipeline.graph import Pipeline, Stage, StageInput, StageOutput, apply_function
from webseg_jax.pipeline.run_inputs import RunInputs
from webseg_jax.pipeline.run_records import ACCEPTED_MASKS_STAGE, VALIDATION_STAGE
from webseg_jax.recipes.common import concatenate_datasets
from webseg_jax.stages.crawl_filter import create_explicit_filter
from webseg_jax.stages.mask_validation import validate_partial_masks
from webseg_jax.stages.validation import validate_images

if TYPE_CHECKING:
    from data_prep.crawl.crawler import Crawler

# A warning is logged if fewer images than this show a class, or lack it.
_MIN_RECOMMENDED_IMAGE_COUNT = 10

# A search's class name, its query text, and the digests of its results in rank order.
ReplaySearch = tuple[str, str, list[str]]


def load_training_datasets(
    pipeline: Pipeline, inputs: RunInputs, masks: bool = False
) -> tuple[StageOutput[Dataset] | None, StageOutput[Dataset] | None]:
    """Returns the validated images of --data and of --source. Each is None if the run has no such input.

    With `masks`, the images of --data keep their masks, if `config.ground_truth_masks` allows it.
    """
    target = load_target_dataset(pipeline, "data", inputs, range(len(inputs.datasets)), keep_masks=masks)
    web = load_web_dataset(pipeline, "web", inputs, inputs.queries) if inputs.source_specs else None
    pipeline.add_check(
        check_class_coverage,
        concatenate_datasets(target, web, *_load_mask_datasets(pipeline, inputs)),
        inputs.queries,
        needs_negatives=not (inputs.base_model or masks or inputs.has_prior or inputs.mask_datasets),
        infers_tags=inputs.has_prior,
    )
    return target, web


def load_true_masks(pipeline: Pipeline, inputs: RunInputs) -> StageOutput[Dataset] | None:
    """Returns the images of --masks, and those whose mask the user has accepted, or None if neither exist.

    Masks have the run's classes, and tags are the classes in the mask. Call it once, after
    `load_training_datasets`: an accepted mask applies only to an image that an earlier stage has validated,
    so the result may be empty.
    """
    datasets = _load_mask_datasets(pipeline, inputs)
    class_lists = sorted({decision.classes for decision in inputs.decisions.values() if decision.mask})
    images = [
        stage.reported_output
        for stage, conditions, _ in pipeline.steps
        if isinstance(stage, Stage) and stage.validates_training_images and not conditions
    ]
    for index, class_list in enumerate(class_lists):
        accepted = apply_function(_attach_accepted_masks, inputs, class_list, *images)
        datasets.append(
            _add_mask_stage(
                pipeline, _get_stage_name(ACCEPTED_MASKS_STAGE, index), inputs, accepted, class_list
            )
        )
    return concatenate_datasets(*datasets) if datasets else None


def apply_restorations(filtered: StageOutput[Dataset], inputs: RunInputs) -> StageOutput[Dataset]:
    """Returns the result of a filter stage, plus the rejected images that the user has restored."""
    restored = filtered.map(review_decisions.restore_records, inputs.decisions)
    if isinstance(filtered, Stage):
        filtered.reported_output = restored
        filtered.is_restorable = True
    return restored


def _load_mask_datasets(pipeline: Pipeline, inputs: RunInputs) -> list[StageOutput[Dataset]]:
    """Returns the validated dataset of each --masks. Only the first call adds their stages."""
    outputs = []
    for index, dataset in enumerate(inputs.mask_datasets):
        name = _get_stage_name("masks", index)
        if name not in pipeline.stages:
            source = apply_function(add_content_digests, dataset, True)
            _add_mask_stage(pipeline, name, inputs, source, dataset.classes)
        output = pipeline.stages[name].reported_output
        assert output is not None
        outputs.append(output)
    return outputs


def _add_mask_stage(
    pipeline: Pipeline, name: str, inputs: RunInputs, dataset: StageOutput[Dataset], class_list: Sequence[str]
) -> StageOutput[Dataset]:
    function = validate_partial_masks if inputs.list_unlisted_classes(class_list) else validate_images
    return add_validation_stage(pipeline, name, dataset, inputs.classes, keep_masks=True, function=function)


def _attach_accepted_masks(inputs: RunInputs, class_list: tuple[str, ...], *datasets: Dataset) -> Dataset:
    """Returns the images of `datasets` that have an accepted mask with `class_list`, and no other mask."""
    assert inputs.workdir is not None
    records = [record for dataset in datasets for record in dataset.records]
    masked_digests = {record.digest for record in records if record.mask}
    accepted_records = {
        record.digest: record.replace(
            mask=Blob(str(inputs.workdir / REVIEW_DIRECTORY / decision.mask)), tags=None, is_web_image=False
        )
        for record in records
        if (decision := inputs.decisions.get(record.digest))
        and decision.mask
        and decision.classes == class_list
        and record.digest not in masked_digests
    }
    return add_content_digests(Dataset(class_list, tuple(accepted_records.values()), is_prepared=True), True)


def load_target_dataset(
    pipeline: Pipeline, name: str, inputs: RunInputs, indices: Sequence[int], *, keep_masks: bool
) -> StageOutput[Dataset] | None:
    """Validates the `inputs.datasets` with these `indices`, and concatenates them."""
    if not indices:
        return None
    datasets = [
        apply_function(add_content_digests, inputs.datasets[index], inputs.can_read_masks(index))
        for index in indices
    ]
    return _add_validation_stages(pipeline, name, datasets, inputs.classes, keep_masks=keep_masks)


def load_web_dataset(
    pipeline: Pipeline, name: str, inputs: RunInputs, queries: ClassQueries
) -> StageOutput[Dataset]:
    """Validates the results of `queries` in every source, and concatenates them."""
    datasets: list[StageInput[Dataset]] = [*inputs.list_local_web_datasets(queries)]
    crawl = apply_function(_crawl_classes, pipeline.workdir, inputs, queries)
    if inputs.needs_crawl:
        datasets.append(crawl.map(operator.itemgetter(0)))
    web = _add_validation_stages(
        pipeline,
        name,
        [apply_function(add_content_digests, dataset, False) for dataset in datasets],
        inputs.classes,
        exclusion_index=inputs.exclusion_index,
    )
    if inputs.needs_crawl:
        pipeline.add_result("crawl", crawl.map(operator.itemgetter(1)))
    return web


def crawl_replay_candidates(
    pipeline: Pipeline, name: str, inputs: RunInputs, requests: StageOutput[list[CrawlRequest]]
) -> tuple[StageOutput[Dataset], StageOutput[list[ReplaySearch]]]:
    """Returns the validated results of `requests`, and the ranking of each search."""
    crawl = apply_function(_crawl_requests, pipeline.workdir, inputs, requests)
    candidates = add_validation_stage(pipeline, name, crawl.map(operator.itemgetter(0)), inputs.classes)
    return candidates, crawl.map(operator.itemgetter(1))


def create_crawler(directory: epath.Path, sources: Sequence[Source], inputs: RunInputs) -> "Crawler":
    from data_prep.crawl.crawler import Crawler  # Deferred: it imports aiohttp.

    is_explicit = create_explicit_filter(inputs.crawl_settings)
    return Crawler(directory, sources, inputs.crawl_settings, inputs.exclusion_index, is_explicit=is_explicit)


def _crawl_classes(
    workdir: epath.Path, inputs: RunInputs, queries: ClassQueries
) -> tuple[Dataset, dict[str, Any]]:
    services = [source for source in inputs.open_sources() if not isinstance(source, DirectorySource)]
    return create_crawler(workdir / CRAWL_DIRECTORY, services, inputs).crawl_dataset(queries)


def _crawl_requests(
    workdir: epath.Path, inputs: RunInputs, requests: list[CrawlRequest]
) -> tuple[Dataset, list[ReplaySearch]]:
    crawler = create_crawler(workdir / REPLAY_DIRECTORY, inputs.open_sources(), inputs)
    rankings = crawler.crawl_candidates(requests)
    candidates = add_content_digests(
        Dataset(inputs.classes, tuple(dict.fromkeys(itertools.chain(*rankings)))), False
    )
    digests = {record.name: record.digest for record in candidates.records}
    searches = [
        (
            request.name,
            request.phrases[0],
            [digests[record.name] for record in ranking if record.name in digests],
        )
        for request, ranking in zip(requests, rankings, strict=True)
    ]
    return candidates, searches


def add_validation_dataset(pipeline: Pipeline, inputs: RunInputs) -> None:
    """Sets `pipeline.validation_dataset` to the images of --val that the base model has not trained on."""
    if inputs.validation_dataset is None:
        return
    source = apply_function(add_content_digests, inputs.validation_dataset, True)
    stage = pipeline.add_stage(
        VALIDATION_STAGE, validate_images, source, classes=inputs.validation_dataset.classes, keep_masks=True
    )
    dataset: StageOutput[Dataset] = stage
    pipeline.add_check(_require_readable_images, source, stage)
    if inputs.base_model:
        base_index = NearDuplicateIndex(load_training_hashes(inputs.base_model).items())
        duplicates = stage.map(_find_near_duplicates, base_index)
        dataset = stage.reported_output = stage.map(_exclude_base_model_images, duplicates)
        pipeline.add_result("base_model_twins", duplicates)
    pipeline.validation_dataset = dataset


def _require_readable_images(*datasets: Dataset) -> None:
    for dataset in datasets:
        if dataset.rejected_records:
            raise UserError(dataset.rejected_records[0].rejection_reason)


def _exclude_base_model_images(dataset: Dataset, duplicates: dict[str, str]) -> Dataset:
    remaining = _reject_duplicates(dataset, duplicates, "the base model's training image")
    require(
        bool(remaining), "the base model has trained on every image of --val; give other validation images"
    )
    if duplicates:
        logger.warning(
            f"{len(duplicates)} validation images are not scored, as the base model has trained on "
            f"near-duplicates: {format_list(duplicates, 3)}"
        )
    return remaining


def _add_validation_stages(
    pipeline: Pipeline,
    name: str,
    datasets: Sequence[StageOutput[Dataset]],
    classes: tuple[str, ...],
    **options: Any,
) -> StageOutput[Dataset]:
    """Validates each dataset in its own stage: `name`, `name-2` and so on."""
    return concatenate_datasets(
        *(
            add_validation_stage(pipeline, _get_stage_name(name, index), dataset, classes, **options)
            for index, dataset in enumerate(datasets)
        )
    )


def _get_stage_name(name: str, index: int) -> str:
    return name if index == 0 else f"{name}-{index + 1}"


def add_validation_stage(
    pipeline: Pipeline,
    name: str,
    dataset: StageOutput[Dataset],
    classes: tuple[str, ...],
    *,
    keep_masks: bool = False,
    exclusion_index: NearDuplicateIndex[str] | None = None,
    function: Callable[..., Dataset] = validate_images,
) -> StageOutput[Dataset]:
    """Rejects unreadable images, and near-duplicates of the validation images and of `exclusion_index`.

    The records of `dataset` have digests. Near-duplicates are rejected outside the cached stage, so that
    --val is in no training stage's fingerprint. The drops and tags of `webseg review` are applied last.
    """
    stage = pipeline.add_stage(name, function, dataset, classes=classes, keep_masks=keep_masks)
    stage.validates_training_images = True
    output = stage.map(_merge_unreadable_records, dataset, name)
    if exclusion_index is not None:
        duplicates = output.map(_find_near_duplicates, exclusion_index)
        output = output.map(_reject_duplicates, duplicates, "the --exclude image")
    if pipeline.validation_dataset is not None:
        duplicates = output.map(
            _find_near_duplicates, pipeline.validation_dataset.map(_build_duplicate_index)
        )
        output = output.map(_exclude_validation_images, duplicates, name)
        pipeline.add_result("twins", duplicates.map(_invert_mapping))
    if pipeline.decisions:
        output = output.map(review_decisions.apply_drops_and_tags, pipeline.decisions)
    stage.reported_output = output
    return output


def _merge_unreadable_records(validated: Dataset, source: Dataset, name: str) -> Dataset:
    """Adds the files that could not be opened for their digest, which the stage has not received."""
    unreadable = source.rejected_records + validated.rejected_records
    if not unreadable:
        return validated
    logger.warning(
        f"{name}: skipped {len(unreadable)} unreadable: {format_list(record.name for record in unreadable)}"
    )
    return dataclasses.replace(validated, rejected_records=unreadable)


def _build_duplicate_index(dataset: Dataset) -> NearDuplicateIndex[str]:
    return NearDuplicateIndex((record.perceptual_hash, record.name) for record in dataset.records)


def _find_near_duplicates(dataset: Dataset, index: NearDuplicateIndex[str]) -> dict[str, str]:
    """Maps the name of each image with a near-duplicate in `index` to the name of that near-duplicate."""
    return {
        record.name: name
        for record in dataset.records
        if (name := index.find_duplicate(record.perceptual_hash))
    }


def _invert_mapping(mapping: dict[str, str]) -> dict[str, str]:
    return {value: key for key, value in mapping.items()}


def _reject_duplicates(dataset: Dataset, duplicates: dict[str, str], description: str) -> Dataset:
    if not duplicates:
        return dataset
    rejected_records = tuple(
        record.replace(rejection_reason=f"near-duplicate of {description} {duplicates[record.name]}")
        for record in dataset.records
        if record.name in duplicates
    )
    records = tuple(record for record in dataset.records if record.name not in duplicates)
    return dataclasses.replace(
        dataset, records=records, rejected_records=dataset.rejected_records + rejected_records
    )


def _exclude_validation_images(dataset: Dataset, duplicates: dict[str, str], name: str) -> Dataset:
    if duplicates:
        logger.warning(
            f"{name}: excluded {len(duplicates)} near-duplicates of validation images from training: "
            f"{format_list(duplicates, 3)}"
        )
    return _reject_duplicates(dataset, duplicates, "the validation image")


def check_class_coverage(
    dataset: Dataset, class_names: Collection[str], needs_negatives: bool = False, infers_tags: bool = False
) -> None:
    """Raises a UserError for a class without images, and warns of one with few.

    With `needs_negatives`, also warns of a class that nearly every image shows. With `infers_tags`, an
    unlabelled image may show any class.
    """
    if infers_tags and any(record.tags is None for record in dataset.records):
        return
    counts = collections.Counter(tag for record in dataset.records for tag in record.tags or ())
    if missing_classes := [name for name in class_names if name not in counts]:
        raise UserError(
            f"no readable image shows {format_list(missing_classes)}, not counting near-duplicates of "
            "--val and --exclude, or images dropped in review; add other images, or name only the other "
            "classes"
        )
    if rare_classes := [
        f"{name} ({counts[name]})" for name in class_names if counts[name] < _MIN_RECOMMENDED_IMAGE_COUNT
    ]:
        logger.warning(f"few images show {format_list(rare_classes)}, which may be learnt badly; add some")
    ubiquitous_classes = [
        name for name in class_names if len(dataset) - counts[name] < _MIN_RECOMMENDED_IMAGE_COUNT
    ]
    if needs_negatives and ubiquitous_classes:
        logger.warning(
            f"few images lack {format_list(ubiquitous_classes)}, so the model may mark similar objects; "
            "add images of other objects in a directory named `background`, or with empty tags"
        )
