"""The user's inputs to a run, with every check that needs no image to be read."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence

from etils import epath
from ml_collections import ConfigDict

from data_prep.crawl.licence_filter import filter_by_licence
from data_prep.crawl.settings import CrawlSettings
from data_prep.crawl.sources import DirectorySource, Source, get_default_sources, open_source
from data_prep.datasets import validation
from data_prep.datasets.class_names import (
    ClassQueries,
    build_class_list,
    check_class_count,
    match_classes,
    merge_class_lists,
    parse_class_queries,
)
from data_prep.datasets.dataset import Dataset, Record
from data_prep.datasets.summary import format_summary_line
from data_prep.errors import UserError, format_list, format_suggestion, require, require_choice
from data_prep.imaging.perceptual_hash import NearDuplicateIndex
from data_prep.importers import import_dataset, load_dataset_captions
from data_prep.language import captions
from webseg_jax.config import parse_settings
from webseg_jax.evaluation import evaluator
from webseg_jax.pipeline.review_decisions import (
    DROPPED,
    DROPPED_FOR_BASE_MODEL,
    Decision,
    Decisions,
    load_decisions,
)
from webseg_jax.segmenter import Segmenter


@dataclasses.dataclass(frozen=True)
class RunInputs:
    """Datasets are listed but not decoded, and no source has been searched."""

    queries: ClassQueries  # The classes to learn.
    datasets: Sequence[Dataset] = ()  # One for each --data.
    directory_sources: Sequence[DirectorySource] = ()  # One for each --source folder:DIR.
    source_specs: Sequence[str] = ()  # Every --source, in order.
    base_model: Segmenter | None = None  # The model to extend.
    ground_truth_masks: str = "none"  # Which `datasets` keep their masks: "none", "first" or "all".
    validation_dataset: Dataset | None = None
    exclusion_index: NearDuplicateIndex[str] = dataclasses.field(default_factory=NearDuplicateIndex)
    crawl_settings: CrawlSettings = CrawlSettings()
    data_specs: Sequence[epath.PathLike] = ()  # The argument that each of `datasets` was imported from.
    summary_lines: Sequence[str] = ()  # One for each dataset as it was imported, and notes on their use.
    mask_datasets: Sequence[Dataset] = ()  # One for each --masks.
    has_prior: bool = False  # Whether the recipe finds classes from their names, with an image-text model.
    decisions: Decisions = dataclasses.field(default_factory=dict)  # From `webseg review`.
    workdir: epath.Path | None = None  # It holds the accepted masks of `decisions`.

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes of the final model, with `background` first."""
        return build_class_list([*(self.base_model.classes if self.base_model else ()), *self.queries])

    @property
    def needs_crawl(self) -> bool:
        """Whether a source is a search service."""
        return len(self.source_specs) > len(self.directory_sources)

    def open_sources(self) -> list[Source]:
        return [open_source(spec, self.crawl_settings.licences) for spec in self.source_specs]

    @property
    def has_unlabelled(self) -> bool:
        return any(record.is_unlabelled for dataset in self.datasets for record in dataset.records)

    def get_queries(self, class_names: Iterable[str]) -> ClassQueries:
        return {name: self.queries.get(name, (name,)) for name in class_names}

    def list_unlisted_classes(self, class_list: Sequence[str]) -> list[str]:
        """Returns the classes to learn that a mask with `class_list` cannot show."""
        listed_classes = {self.classes[index] for index in match_classes(class_list, self.classes)}
        return [name for name in self.queries if name not in listed_classes]

    def list_local_web_datasets(self, queries: ClassQueries) -> list[Dataset]:
        """Returns the results of `queries` in each `folder:` source."""
        return [source.build_dataset(queries) for source in self.directory_sources]

    def can_read_masks(self, dataset_index: int) -> bool:
        if self.ground_truth_masks == "first":
            return dataset_index == 0 and self.base_model is None
        return self.ground_truth_masks == "all"

    def attach_captions(self, dataset: Dataset) -> Dataset:
        """Adds the captions that are stored with the datasets and the directory sources."""
        return captions.attach_captions(dataset, self._captions_by_path)

    @functools.cached_property
    def _captions_by_path(self) -> dict[str, str]:
        specs = [*self.data_specs, *(source.root for source in self.directory_sources)]
        return {path: caption for spec in specs for path, caption in load_dataset_captions(spec).items()}


def load_run_inputs(
    config: ConfigDict,
    class_arguments: Sequence[str] = (),
    *,
    data_specs: Sequence[epath.PathLike] = (),
    mask_specs: Sequence[epath.PathLike] = (),
    source_specs: Sequence[str] = (),
    validation_spec: epath.PathLike | None = None,
    class_map: Mapping[str, str] | None = None,
    exclusion_specs: Sequence[epath.PathLike] = (),
    base_model: Segmenter | None = None,
    accepts_unlabelled: bool = False,
    accepts_masks: bool = False,
    workdir: epath.Path | None = None,
) -> RunInputs:
    """Imports the datasets and opens the sources. Raises a UserError for inputs that cannot be trained on."""
    require_choice("ground_truth_masks", config.ground_truth_masks, ("none", "first", "all"))
    require(
        bool(class_arguments or data_specs or mask_specs or source_specs),
        "there is nothing to learn; name a class, or give --data, --masks or --source",
    )
    require(
        accepts_masks or not mask_specs,
        f"the recipe {config.recipe} cannot use --masks; use --config fast"
        + (", or give the masks as --data" if config.ground_truth_masks != "none" else ""),
    )
    require(
        config.ground_truth_masks != "all" or not source_specs,
        "this config trains on masks, which web images lack; leave out --source",
    )
    queries = parse_class_queries(class_arguments)
    inputs = RunInputs(
        queries,
        source_specs=source_specs or (() if data_specs or mask_specs else get_default_sources()),
        base_model=base_model,
        ground_truth_masks=config.ground_truth_masks,
        crawl_settings=parse_settings(CrawlSettings, config.crawl),
        data_specs=data_specs,
        has_prior=accepts_unlabelled and bool(config.get("prior", {}).get("enabled")),
        decisions=_load_run_decisions(workdir, base_model),
        workdir=workdir,
    )
    datasets = list(map(import_dataset, data_specs))
    mask_datasets = list(map(_import_mask_dataset, mask_specs))
    summary_lines = list(map(format_summary_line, [*data_specs, *mask_specs], datasets + mask_datasets))
    summary_lines += [
        f"{spec}: --data gives only its tags; to train on its masks, give it as --masks"
        + ("" if accepts_masks else " with --config fast")
        for index, (spec, dataset) in enumerate(zip(data_specs, datasets, strict=True))
        if not inputs.can_read_masks(index)
        and spec not in mask_specs
        and any(record.mask for record in dataset.records)
    ]
    licences = inputs.crawl_settings.licences
    datasets, mask_datasets = (
        [filter_by_licence(dataset, licences).rename_classes(queries) for dataset in group]
        for group in (datasets, mask_datasets)
    )
    directory_sources = [source for source in inputs.open_sources() if isinstance(source, DirectorySource)]
    data_classes = merge_class_lists(dataset.classes for dataset in datasets)[1:]
    source_classes = merge_class_lists(source.classes for source in directory_sources)[1:]
    mask_classes = merge_class_lists(dataset.classes for dataset in mask_datasets)[1:]
    default_classes = merge_class_lists([data_classes or source_classes, mask_classes])[1:]
    queries = queries or {name: (name,) for name in default_classes}
    require(bool(queries or data_specs), "there is no class; name one")
    if accepts_unlabelled:
        datasets = [_discard_unrelated_tags(dataset, build_class_list(queries)) for dataset in datasets]
    inputs = dataclasses.replace(
        inputs,
        queries=queries,
        datasets=datasets,
        mask_datasets=mask_datasets,
        directory_sources=directory_sources,
    )
    _check_annotations(inputs, accepts_unlabelled)
    _check_classes(inputs, [*data_classes, *source_classes, *mask_classes])
    summary_lines += _describe_class_lists(inputs, mask_specs)
    if inputs.decisions:
        summary_lines.append(f"review: applying the decisions on {len(inputs.decisions)} images")
    if not accepts_masks and any(decision.mask for decision in inputs.decisions.values()):
        summary_lines.append(f"review: the recipe {config.recipe} takes only tags from the accepted masks")
    validation_dataset = None
    if validation_spec:
        validation_dataset = evaluator.load_validation_dataset(
            validation_spec, inputs.classes, class_map, queries
        )
        summary_lines.append(format_summary_line(validation_spec, validation_dataset))
    exclusion_index = validation.build_duplicate_index(exclusion_specs)
    return dataclasses.replace(
        inputs,
        validation_dataset=validation_dataset,
        exclusion_index=exclusion_index,
        summary_lines=summary_lines,
    )


def _load_run_decisions(workdir: epath.Path | None, base_model: Segmenter | None) -> Decisions:
    """Returns the decisions of `workdir`. An image that was dropped for the base model stays dropped."""
    base_decisions = load_decisions(base_model.workdir) if base_model and base_model.workdir else {}
    base_drops = {
        digest: Decision(decision.name, DROPPED_FOR_BASE_MODEL)
        for digest, decision in base_decisions.items()
        if decision.status == DROPPED
    }
    return base_drops | (load_decisions(workdir) if workdir else {})


def _import_mask_dataset(spec: epath.PathLike) -> Dataset:
    dataset = import_dataset(spec)
    if names := [record.name for record in dataset.records if not record.mask]:
        raise UserError(
            f"--masks {spec} has no mask for {format_list(names, 2)}; give images without masks as --data"
        )
    return dataset


def _describe_class_lists(inputs: RunInputs, mask_specs: Sequence[epath.PathLike]) -> list[str]:
    """Returns a note for each --masks that lacks some classes. Raises a UserError if it lacks all."""
    lines = []
    for spec, dataset in zip(mask_specs, inputs.mask_datasets, strict=True):
        require(
            any(match_classes(dataset.classes, inputs.classes)),
            f"--masks {spec} has only the classes {format_list(dataset.classes[1:])}; name one of them, as "
            "CLASS or CLASS=NAME, or add the classes to learn to its class list",
        )
        if unlisted_classes := inputs.list_unlisted_classes(dataset.classes):
            lines.append(
                f"{spec}: its background pixels are ignored, as they may show "
                f"{format_list(unlisted_classes)}; if they do not, add these names to its class list"
            )
    return lines


def _discard_unrelated_tags(dataset: Dataset, classes: tuple[str, ...]) -> Dataset:
    """Marks a dataset as unlabelled if none of its classes is in `classes`.

    Such tags, for example the directory names of a photo album, do not imply that a class is absent. An
    image tagged `background` remains a negative, as does one with empty tags in a dataset without classes.
    """
    if len(dataset.classes) == 1 or any(match_classes(dataset.classes, classes)):
        return dataset

    def discard_tags(record: Record) -> Record:
        is_negative = bool(record.tags) and not dataset.get_class_indices(record.tags)
        return record.replace(tags=() if is_negative else None, mask=None)

    return Dataset(classes[:1], tuple(map(discard_tags, dataset.records)))


def _check_annotations(inputs: RunInputs, accepts_unlabelled: bool) -> None:
    require(
        bool(inputs.datasets) or not inputs.can_read_masks(0), "this config starts from masks; give --data"
    )
    for index, (spec, dataset) in enumerate(zip(inputs.data_specs, inputs.datasets, strict=True)):
        if inputs.can_read_masks(index) and not dataset.has_all_masks:
            needs_all_masks = inputs.ground_truth_masks == "all"
            hint = "use --config fast for tags" if needs_all_masks else "give the data with masks first"
            raise UserError(f"{spec} has images without masks, which this config needs; {hint}")
        unlabelled_names = [record.name for record in dataset.records if record.is_unlabelled]
        if unlabelled_names and not accepts_unlabelled:
            raise UserError(
                f"{spec} has no tags for {format_list(unlabelled_names, 2)}; put every image in a directory "
                "named after its class, add a labels.csv, or use --config fast with a --source"
            )


def _check_classes(inputs: RunInputs, input_classes: Sequence[str]) -> None:
    names = list(inputs.queries)
    require(
        bool(names),
        "no image has a class; name the classes, tag some images, or put them in a directory named after "
        "their class",
    )
    check_class_count(inputs.classes)
    if inputs.base_model:
        for name, index in zip(names, match_classes(names, inputs.base_model.classes), strict=True):
            require(not index, f"the model already has the class {name!r}; name only new classes")
    if inputs.needs_crawl or (inputs.has_prior and inputs.has_unlabelled):
        return
    web_datasets = inputs.list_local_web_datasets(inputs.queries)
    web_tags = {tag for dataset in web_datasets for record in dataset.records for tag in record.tags or ()}
    available_classes = build_class_list(input_classes)
    for name, index in zip(names, match_classes(names, available_classes), strict=True):
        if not index and name not in web_tags:
            hint = format_suggestion(name, available_classes[1:])
            if inputs.has_unlabelled:
                hint = "tag some images with it, add a --source, or set --config.prior.enabled=true"
            raise UserError(f"there are no images of {name!r}; {hint}")
