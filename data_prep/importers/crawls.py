"""Prepared datasets, including crawls whose files the user has deleted, moved or added."""

import re

from etils import epath

from data_prep.datasets.class_names import build_class_list, normalize_class_name
from data_prep.datasets.dataset import Dataset, Record, SkippedFile
from data_prep.datasets.manifest import MANIFEST, load_dataset
from data_prep.importers.file_discovery import FileTree, get_basename
from data_prep.importers.location import DatasetLocation

_CRAWLED_NAME = re.compile(r".+/[0-9a-f]{32}\.\w+")


def matches_manifest(location: DatasetLocation) -> bool:
    return not location.is_file and not location.split and (location.path / MANIFEST).exists()


def read_manifest_dataset(location: DatasetLocation) -> Dataset:
    dataset = load_dataset(location.path)
    tree = location.tree
    is_crawl = bool(dataset.records) and all(
        record.is_web_image
        and _CRAWLED_NAME.fullmatch(record.name)
        and record.image.path == tree.get_path(record.name)
        for record in dataset.records
    )
    return _apply_file_changes(dataset, tree) if is_crawl else dataset


def read_crawl_dataset(root: epath.Path) -> Dataset:
    """Returns the images that are now in the class directories of the crawl in `root`."""
    return _apply_file_changes(load_dataset(root), FileTree(root))


def _apply_file_changes(dataset: Dataset, tree: FileTree) -> Dataset:
    """A file at its path in the manifest keeps its tags. A moved or added file gets its directory's class."""
    records_by_name = {record.name: record for record in dataset.records}
    records_by_file_name = {get_basename(record.name): record for record in dataset.records}
    classes_by_key = {_get_directory_key(name): name for name in dataset.classes}
    records = []
    for name in (name for name in tree.list_images() if "/" in name):
        directory = name.partition("/")[0]
        tag = classes_by_key.setdefault(_get_directory_key(directory), directory)
        if name in records_by_name:
            records.append(records_by_name[name])
        elif original := records_by_file_name.get(get_basename(name)):
            records.append(original.replace(name=name, image=tree.get_blob(name), tags=(tag,)))
        elif not _CRAWLED_NAME.fullmatch(name):
            records.append(Record(name, tree.get_blob(name), (tag,), is_web_image=True))
    manifest_order = {name: index for index, name in enumerate(records_by_name)}
    records.sort(key=lambda record: manifest_order.get(record.name, len(manifest_order)))
    present_file_names = {get_basename(record.name) for record in records}
    deleted_files = (
        SkippedFile(name, "deleted after the crawl")
        for name in records_by_name
        if get_basename(name) not in present_file_names
    )
    return dataset.replace(
        classes=build_class_list(
            [*dataset.classes, *(tag for record in records for tag in record.tags or ())]
        ),
        records=tuple(records),
        skipped_files=(
            *deleted_files,
            *tree.list_unused_images([record.name for record in records], f"not selected in {MANIFEST}"),
        ),
    )


def _get_directory_key(name: str) -> str:
    """A crawl replaces the punctuation of a class name in the name of its directory."""
    return re.sub(r"\W", "", normalize_class_name(name))
