"""Reads DATA in any supported layout (docs/data.md). Importers list files; validation decodes them."""

import dataclasses
import os
import re
from collections.abc import Callable

from etils import epath

from data_prep.datasets.class_names import BACKGROUND
from data_prep.datasets.dataset import Dataset, Record, SkippedFile
from data_prep.errors import UserError, capture_user_error, require
from data_prep.importers import (
    coco,
    crawls,
    csv_labels,
    directories,
    labelme,
    mask_pairs,
    tfds,
    unclaimed_files,
    voc,
    yolo,
)
from data_prep.importers.captions import find_captions
from data_prep.importers.class_lists import find_class_list
from data_prep.importers.location import DatasetLocation, SplitError, find_split, get_canonical_split
from data_prep.importers.tiff_stacks import expand_tiff_stacks
from data_prep.plugins import import_plugin


@dataclasses.dataclass(frozen=True)
class Importer:
    """One layout. If a split is requested, `matches` is true only if `read` itself selects splits."""

    matches: Callable[[DatasetLocation], bool]
    read: Callable[[DatasetLocation], Dataset]
    description: str


# The first entry that matches reads DATA. A directory that none matches holds only images.
IMPORTERS = {
    "tfds": Importer(tfds.matches_tfds, tfds.read_tfds_directory, "TFDS"),
    "manifest": Importer(crawls.matches_manifest, crawls.read_manifest_dataset, "manifest.jsonl"),
    "voc": Importer(voc.matches_voc, voc.read_voc_dataset, "VOC"),
    "coco": Importer(coco.matches_standard_coco, coco.read_standard_coco, "COCO"),
    "masks": Importer(
        mask_pairs.matches_mask_pairs, mask_pairs.read_mask_pairs, "images/ and masks/ with classes.txt"
    ),
    "table": Importer(csv_labels.matches_table, csv_labels.read_csv_dataset, "labels.csv"),
    "yolo": Importer(yolo.matches_yolo, yolo.read_yolo_dataset, "YOLO with data.yaml"),
    "coco-json": Importer(coco.matches_coco_json, coco.read_coco_json, "any COCO JSON"),
    "labelme": Importer(labelme.matches_labelme, labelme.read_labelme_dataset, "labelme JSON"),
}
_PLUGIN_SPEC = re.compile(r"(?P<reference>[A-Za-z_][\w.]+:[A-Za-z_]\w*)(:(?P<dataset_spec>.+))?")
_ANNOTATION_SUFFIXES = (".json", ".jsonl", ".xml", ".txt", ".xlsx")


def import_dataset(dataset_spec: epath.PathLike) -> Dataset:
    """Reads `PATH[@SPLIT]`, `tfds:NAME_OR_DIR[@SPLIT]` or `module:function[:PATH[@SPLIT]]`."""
    dataset = _read_dataset_spec(os.fspath(dataset_spec))
    require(
        all(dataset.classes), f"{dataset_spec} has a class with an empty name; name it in the annotations"
    )
    return _check_not_empty(dataset, dataset_spec)


def import_images(dataset_spec: epath.PathLike) -> Dataset:
    """Returns the images of DATA for a command that needs no annotations, such as `predict`.

    Unlike `import_dataset`, it includes the unannotated images of a directory, and accepts a directory whose
    annotations cannot be read.
    """
    location = _parse_location(os.fspath(dataset_spec))
    if location is None or location.is_file or location.split:
        return import_dataset(dataset_spec)
    dataset = capture_user_error(_read_location, location)
    if isinstance(dataset, UserError):
        if _find_importer(location) in (
            "tfds",
            "manifest",
            "voc",
            "coco",
        ):  # DATA is invalid or lacks a split.
            raise dataset
        image_names = location.tree.list_images()
        mask_names = set(unclaimed_files.find_masks(location.tree, image_names))
        records = tuple(
            Record(name, location.tree.get_blob(name)) for name in image_names if name not in mask_names
        )
        dataset = Dataset((BACKGROUND,), records, layout="images")
    records = tuple(Record(file.name, file.image) for file in dataset.skipped_files if file.image)
    skipped_files = tuple(file for file in dataset.skipped_files if not file.image)
    dataset = dataset.replace(records=dataset.records + records, skipped_files=skipped_files)
    if dataset.layout not in ("tfds", "manifest"):
        dataset = expand_tiff_stacks(
            dataset.replace(records=tuple(record.replace(mask=None) for record in dataset.records))
        )
    return _check_not_empty(dataset, dataset_spec)


def load_dataset_captions(dataset_spec: epath.PathLike) -> dict[str, str]:
    """Maps absolute image paths to the captions in DATA's directory or in its parent."""
    location = _parse_location(os.fspath(dataset_spec))
    return find_captions(location.path) if location else {}


def _check_not_empty(dataset: Dataset, dataset_spec: epath.PathLike) -> Dataset:
    require(bool(dataset.records), f"{dataset_spec} holds no images; check the path")
    return dataset


def _parse_location(dataset_spec: str) -> DatasetLocation | None:
    """Returns None for a `tfds:` or `module:function` specification."""
    is_plugin = _PLUGIN_SPEC.fullmatch(dataset_spec) and not os.path.exists(dataset_spec.partition("@")[0])
    return (
        None if dataset_spec.startswith(tfds.PREFIX) or is_plugin else DatasetLocation.from_spec(dataset_spec)
    )


def _read_dataset_spec(dataset_spec: str) -> Dataset:
    if location := _parse_location(dataset_spec):
        dataset = _read_location(location)
        return dataset if dataset.layout == "manifest" else expand_tiff_stacks(dataset)
    if dataset_spec.startswith(tfds.PREFIX):
        name_or_directory, _, split = dataset_spec.removeprefix(tfds.PREFIX).partition("@")
        return tfds.read_tfds_dataset(name_or_directory, split).replace(layout="tfds")
    match = _PLUGIN_SPEC.fullmatch(dataset_spec)
    assert match is not None
    reference = match["reference"]
    dataset = import_plugin("importer", reference)(DatasetLocation.from_spec(match["dataset_spec"] or "."))
    require(
        isinstance(dataset, Dataset) and dataset.classes[:1] == (BACKGROUND,),
        f"the importer {reference} must return a Dataset whose first class is `background`",
    )
    return dataset.replace(layout=reference)


def _find_importer(location: DatasetLocation) -> str | None:
    return next((layout for layout, importer in IMPORTERS.items() if importer.matches(location)), None)


def _read_annotated(location: DatasetLocation) -> Dataset | None:
    """Returns None if no entry of `IMPORTERS` matches."""
    layout = _find_importer(location)
    return IMPORTERS[layout].read(location).replace(layout=layout) if layout else None


def _read_location(location: DatasetLocation) -> Dataset:
    if (dataset := _read_annotated(location)) is not None:
        return dataset
    if location.split:
        return _read_split_directory(location, location.split)
    if not location.is_file:
        return _read_unannotated(location)
    if location.path.suffix.lower() in _ANNOTATION_SUFFIXES:
        raise _build_unclaimed_error(location.path, "is not an annotation file that can be given as DATA")
    return directories.read_single_image(location).replace(layout="images")


def _list_subdirectories(location: DatasetLocation) -> list[str]:
    return [] if location.is_file else sorted(name for name in location.tree.directories if "/" not in name)


def _read_split_directory(location: DatasetLocation, split: str) -> Dataset:
    """Reads the subdirectory `split` with its own annotations, or else with those of `location`."""
    subdirectories = _list_subdirectories(location)
    directory = find_split(split, subdirectories)
    if directory and (dataset := _read_annotated(location.get_subdirectory(directory))) is not None:
        return dataset
    available_splits = list(filter(get_canonical_split, subdirectories))
    try:
        dataset = _read_annotated(DatasetLocation(location.path, None, location.tree))
    except SplitError as error:  # The annotations are those of other splits.
        available_splits += error.available_splits
    else:
        if dataset is not None and (dataset := _select_directory(dataset, location, split)).records:
            return dataset
    if directory is None:
        raise SplitError(location, set(available_splits))
    return _read_unannotated(location.get_subdirectory(directory))


def _select_directory(dataset: Dataset, location: DatasetLocation, split: str) -> Dataset:
    """Returns the part of `dataset` that lies in directories called `split`."""

    def is_in_split(name: str) -> bool:
        return find_split(split, set(name.split("/")[:-1])) is not None

    root = location.tree.get_path("")
    dataset = dataset.filter_records(lambda record: is_in_split(record.image.path.removeprefix(root)))
    return dataset.replace(
        skipped_files=tuple(file for file in dataset.skipped_files if is_in_split(file.name))
    )


def _read_unannotated(location: DatasetLocation) -> Dataset:
    """Reads a directory that no importer matches, unless it holds annotation files or masks."""
    tree = location.tree
    image_names = tree.list_images()
    annotation_name = unclaimed_files.find_annotation_file(location)
    mask_names = [] if annotation_name else unclaimed_files.find_masks(tree, image_names)
    subdirectories = _list_subdirectories(location)
    is_wrapper = len(subdirectories) == 1 and all("/" in name for name in image_names)
    splits = list(filter(get_canonical_split, subdirectories))
    annotated_subdirectories = [
        name
        for name in (subdirectories if is_wrapper else splits)
        if _find_importer(location.get_subdirectory(name))
    ]
    if annotated_subdirectories and not is_wrapper:
        raise SplitError(location, splits)
    if annotated_subdirectories or (is_wrapper and ("/" in (annotation_name or "") or mask_names)):
        return _read_location(location.get_subdirectory(subdirectories[0]))
    if annotation_name:
        raise _build_unclaimed_error(tree.root / annotation_name, "holds annotations that no importer reads")
    if mask_names:
        has_class_list = find_class_list([tree.root, tree.root.parent]) is not None
        cause = (
            "no importer reads"
            if has_class_list
            else "has no classes.txt with one name per line, `background` first"
        )
        raise _build_unclaimed_error(tree.root / mask_names[0], f"is a mask that {cause}")
    dataset = directories.read_image_directory(tree, image_names)
    outputs = tuple(
        SkippedFile(f"{name}/", "an output directory of webseg") for name in tree.output_directories
    )
    return dataset.replace(skipped_files=dataset.skipped_files + outputs)


def _build_unclaimed_error(path: epath.Path, cause: str) -> UserError:
    layouts = "; ".join(importer.description for importer in IMPORTERS.values())
    return UserError(
        f"{path} {cause}. Convert the data to one of these layouts, or move such files out of the directory: "
        f"{layouts}; one directory per class"
    )
