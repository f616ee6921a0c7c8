"""Matches the classes of validation data to those of a model."""

import dataclasses
from collections.abc import Iterable, Mapping

from data_prep.datasets.class_names import (
    BACKGROUND,
    ClassQueries,
    find_likely_misspellings,
    match_classes,
    normalize_class_name,
)
from data_prep.datasets.dataset import Dataset, Record
from data_prep.errors import UserError, format_list, format_suggestion, require


def parse_class_map(arguments: Iterable[str]) -> dict[str, str]:
    """Parses the values of `--class-map`, each of the form `DATA_CLASS=MODEL_CLASS`."""
    class_map: dict[str, str] = {}
    for argument in arguments:
        dataset_class, _, model_class = map(str.strip, argument.partition("="))
        require(
            bool(dataset_class and model_class),
            f"--class-map takes DATA_CLASS=MODEL_CLASS, such as puppy=dog, got {argument!r}",
        )
        require(dataset_class not in class_map, f"--class-map maps {dataset_class!r} twice; map it once")
        class_map[dataset_class] = model_class
    return class_map


def rename_to_model_classes(
    dataset: Dataset,
    model_classes: tuple[str, ...],
    class_map: Mapping[str, str],
    queries: ClassQueries | None = None,
) -> Dataset:
    """Gives each class of `dataset` that matches a model class the model's name. Mask values do not change.

    `class_map` maps dataset classes to model classes or to `background`, and takes precedence over matching
    by name or by a phrase in `queries`. Raises `UserError` if no class matches, or if an unmatched pair of
    names is a likely misspelling.
    """
    model_indices = match_classes(dataset.classes, model_classes, queries)
    classes = [
        model_classes[model_index] if model_index else name
        for name, model_index in zip(dataset.classes, model_indices, strict=True)
    ]
    mapped_indices = set()
    for dataset_class, model_class in class_map.items():
        index = _find_mapped_class(dataset_class, dataset.classes, "data")
        model_index = _find_mapped_class(model_class, model_classes, "model")
        require(index > 0, f"--class-map cannot map {BACKGROUND}; map a foreground class of the data")
        mapped_indices.add(index)
        # An unmatched class is background already. It keeps its name, so that the result lists it.
        if model_index or model_indices[index]:
            classes[index] = model_classes[model_index]

    unmapped_classes = [name for index, name in enumerate(classes) if index not in mapped_indices]
    for dataset_class, model_class in find_likely_misspellings(classes, model_classes).items():
        if dataset_class in unmapped_classes:
            raise UserError(
                f"the data has the class {dataset_class!r} and the model {model_class!r}; if they are the "
                f'same class, pass --class-map "{dataset_class}={model_class}" (class_map in Python), and '
                f'otherwise --class-map "{dataset_class}={BACKGROUND}"'
            )
    require(
        any(match_classes(classes, model_classes)),
        f"the data has the classes {format_list(dataset.classes[1:])} and the model "
        f"{format_list(model_classes[1:])}; match them with --class-map DATA_CLASS=MODEL_CLASS",
    )
    return _replace_class_names(dataset, tuple(classes))


def _find_mapped_class(name: str, classes: tuple[str, ...], owner: str) -> int:
    (index,) = match_classes([name], classes)
    if index == 0 and normalize_class_name(name) != BACKGROUND:
        raise UserError(
            f"--class-map takes DATA_CLASS=MODEL_CLASS, and the {owner} has no class {name!r}; "
            f"{format_suggestion(name, classes)}"
        )
    return index


def _replace_class_names(dataset: Dataset, classes: tuple[str, ...]) -> Dataset:
    if classes == dataset.classes:
        return dataset

    def rename_tags(record: Record) -> Record:
        if not record.tags:
            return record
        tags = dict.fromkeys(classes[index] for index in dataset.get_class_indices(record.tags))
        return record.replace(tags=tuple(tags))

    return dataclasses.replace(dataset, classes=classes, records=tuple(map(rename_tags, dataset.records)))
