"""Prepared TFDS datasets: `tfds:NAME_OR_DIR@SPLIT`. Nothing is downloaded."""

import os
from typing import Any

import numpy as np

from data_prep.datasets.class_names import build_class_list
from data_prep.datasets.dataset import Dataset, Record
from data_prep.errors import UserError, format_list, require
from data_prep.imaging import masks
from data_prep.imaging.mask_decoding import MaskEncoding
from data_prep.importers.class_lists import ClassList, read_class_list
from data_prep.importers.location import DatasetLocation
from data_prep.storage import files, tf_records
from data_prep.storage.files import Blob

PREFIX = "tfds:"
INFO_FILE = "dataset_info.json"
_LABEL_KEYS = ("labels", "label", "objects/label")
_MASK_KEYS = ("mask", "segmentation_mask", "segmentation", "segmentation_label", "annotations")
_FILE_NAME_KEYS = ("image/filename", "file_name", "filename")


def matches_tfds(location: DatasetLocation) -> bool:
    return not location.is_file and (location.path / INFO_FILE).exists()


def read_tfds_directory(location: DatasetLocation) -> Dataset:
    return read_tfds_dataset(str(location.path), location.split)


def read_tfds_dataset(name_or_directory: str, split: str | None) -> Dataset:
    builder = _open_builder(name_or_directory)
    info = builder.info
    split = split or (next(iter(info.splits)) if len(info.splits) == 1 else "")
    require(
        split in list(info.splits),
        f"{name_or_directory} has the splits {format_list(info.splits)}; pick one with @",
    )
    require(
        "image" in info.features,
        f"{name_or_directory} has no feature called image; webseg reads image datasets",
    )
    label_key = next((key for key in _LABEL_KEYS if hasattr(_get_feature(info.features, key), "names")), None)
    mask_key = next(
        (key for key in _MASK_KEYS if hasattr(_get_feature(info.features, key), "encoding_format")), None
    )
    label_names = _get_feature(info.features, label_key).names if label_key else []
    class_list_path = files.resolve_path(builder.data_dir) / "classes.txt"
    if class_list_path.exists():
        class_list = read_class_list(class_list_path)
    else:
        require(
            bool(label_names) or not mask_key, f"{name_or_directory} names no classes; add {class_list_path}"
        )
        class_list = ClassList(build_class_list(label_names), MaskEncoding())

    def build_record(path: str, offset: int, size: int | None, example: Any) -> Record:
        tags = None
        if label_key and not _get_flag(example, "unlabelled"):
            label_ids = example[label_key].int64_list.value
            if min(label_ids, default=0) >= 0:  # Test splits have the label -1.
                tags = tuple(dict.fromkeys(label_names[label_id] for label_id in label_ids))
        mask = Blob(path, offset, size, feature_key=mask_key) if mask_key else None
        if mask and tags and info.name == "oxford_iiit_pet":
            mask = _convert_pet_trimap(mask, class_list.classes.index(tags[0]))
        file_names = filter(None, (_get_text(example, key) for key in _FILE_NAME_KEYS))
        return Record(
            name=next(file_names, f"{os.path.basename(path)}-{offset}"),
            image=Blob(path, offset, size, feature_key="image"),
            tags=tags,
            mask=mask,
            is_web_image=_get_flag(example, "web"),
            caption=_get_text(example, "caption"),
        )

    records = tuple(
        build_record(str(path), offset, size, example)
        for path in info.splits[split].filepaths
        for offset, size, example in tf_records.iterate_examples(path)
    )
    return Dataset(class_list.classes, records, mask_encoding=class_list.encoding)


def _open_builder(name_or_directory: str) -> Any:
    from tensorflow_datasets.core import read_only_builder, registered

    directory = files.resolve_path(name_or_directory)
    try:
        if (directory / INFO_FILE).exists():
            return read_only_builder.builder_from_directory(directory)
        return read_only_builder.builder_from_files(name_or_directory)
    except (registered.DatasetNotFoundError, ValueError, OSError) as error:
        raise UserError(
            f"{name_or_directory} is not a prepared TFDS dataset; give the directory that has its "
            f"{INFO_FILE}, or prepare it in $TFDS_DATA_DIR"
        ) from error


def _get_feature(features: Any, key: str) -> Any:
    """Returns the feature at the `/`-separated `key`, or None."""
    for part in [key] if key in features else key.split("/"):
        if part not in getattr(features, "keys", tuple)():
            return None
        features = features[part]
    return features


def _get_text(example: Any, key: str) -> str | None:
    values = example[key].bytes_list.value if key in example else []
    return next((value.decode() for value in values if value), None)


def _get_flag(example: Any, key: str) -> bool:
    return key in example and bool(example[key].int64_list.value[0])


def _convert_pet_trimap(trimap: Blob, class_index: int) -> Blob:
    """Converts an Oxford-IIIT Pet mask, in which 1 is the animal, 2 background and 3 the border."""
    lookup_table = np.full(256, masks.VOID, np.uint8)
    lookup_table[1:3] = class_index, 0
    return Blob(trimap.path, data=masks.encode_mask(lookup_table[masks.read_mask(trimap)]))
