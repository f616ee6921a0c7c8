"""Images without annotation files: one directory per class, or unlabelled."""

from data_prep.datasets.class_names import BACKGROUND, build_class_list, normalize_class_name
from data_prep.datasets.dataset import Dataset, Record, SkippedFile
from data_prep.imaging import images
from data_prep.importers.file_discovery import FileTree
from data_prep.importers.location import DatasetLocation, get_canonical_split
from data_prep.storage.files import Blob

# Up to this many images outside of the class directories are skipped. More are read as unlabelled images.
_MAX_SKIPPED_COUNT = 2
_MAX_SKIPPED_FRACTION = 0.1


def read_single_image(location: DatasetLocation) -> Dataset:
    return Dataset((BACKGROUND,), (Record(location.path.name, Blob(str(location.path))),))


def read_image_directory(tree: FileTree, image_names: list[str]) -> Dataset:
    """Tags each image with its top-level directory, if most images are in one. Otherwise none has tags."""
    top_level_names = [name for name in image_names if "/" not in name]
    nested_count = len(image_names) - len(top_level_names)
    directories = sorted(
        {name.partition("/")[0] for name in image_names if "/" in name}, key=normalize_class_name
    )
    has_classes = (
        nested_count > len(top_level_names)
        and list(map(normalize_class_name, directories)) != ["images"]
        # `train` alone is a class as often as a split.
        and sum(get_canonical_split(directory) is not None for directory in directories) < 2
    )
    if has_classes and len(top_level_names) <= max(_MAX_SKIPPED_COUNT, _MAX_SKIPPED_FRACTION * nested_count):
        image_names = [name for name in image_names if "/" in name]
    records = tuple(
        Record(name, tree.get_blob(name), (name.partition("/")[0],) if has_classes and "/" in name else None)
        for name in image_names
    )
    other_files = (
        SkippedFile(name, "not a supported image format")
        for name in tree.names
        if not name.lower().endswith(images.SUFFIXES)
    )
    return Dataset(
        build_class_list(directories if has_classes else ()),
        records,
        layout="class-directories" if has_classes else "images",
        skipped_files=(*tree.list_unused_images(image_names, "not in a class directory"), *other_files),
    )
