"""The stored format of a prepared dataset (docs/formats.md)."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from data_prep.datasets.class_names import build_class_list
from data_prep.datasets.dataset import Dataset, Record
from data_prep.errors import wrap_parse_errors
from data_prep.storage import files, object_store
from data_prep.storage.files import Blob

FORMAT = 1
MANIFEST = "manifest.jsonl"
_HEADER_FILE = "dataset.json"
_REJECTED_FILE = "rejected.jsonl"

_FIELDS = dataclasses.fields(Record)
# The manifest key that stores each field of `Record`.
_MANIFEST_KEYS = {
    "name": "name",
    "image": "image",
    "tags": "tags",
    "mask": "mask",
    "is_web_image": "web",
    "digest": "digest",
    "mask_digest": "mask_digest",
    "height": "height",
    "width": "width",
    "perceptual_hash": "look",
    "caption": "caption",
    "rejection_reason": "rejected",
}
_FIELD_NAMES = {key: field_name for field_name, key in _MANIFEST_KEYS.items()}
# The JSON types that each manifest key accepts.
_VALUE_TYPES: dict[str, Any] = {_MANIFEST_KEYS[field.name]: field.type for field in _FIELDS}
_VALUE_TYPES |= dict.fromkeys(("image", "mask", "tags"), str | list) | {"web": int}


def serialize_record(record: Record, directory: str) -> dict[str, Any]:
    """Returns the manifest row of `record`. Paths inside `directory` become relative, so that it can move."""
    row = {}
    for field in _FIELDS:
        value = getattr(record, field.name)
        if isinstance(value, Blob):
            value = _serialize_blob(value, directory)
        if value != field.default:
            row[_MANIFEST_KEYS[field.name]] = value
    return row


def _serialize_blob(blob: Blob, directory: str) -> str | list[Any]:
    path = blob.path.removeprefix(f"{directory}{os.sep}")
    if blob.page_index:
        return [path, blob.offset, blob.size, blob.feature_key, blob.page_index]
    if blob.feature_key:
        return [path, blob.offset, blob.size, blob.feature_key]
    return path if blob.size is None else [path, blob.offset, blob.size]


def _parse_blob(value: str | list[Any], directory: str) -> Blob:
    parts: list[Any] = [value, 0, None] if isinstance(value, str) else value
    path, offset, size, *optional_parts = parts
    path = path if object_store.is_remote(path) else os.path.join(directory, path)
    return Blob(path, offset, size, None, *optional_parts)


@functools.lru_cache(4096)
def _intern_tags(tags: tuple[str, ...]) -> tuple[str, ...]:
    """Returns one shared tuple for equal `tags`, which saves memory in a large dataset."""
    return tags


def parse_record(row: dict[str, Any], directory: str, records_by_digest: Mapping[str, Record]) -> Record:
    """Inverts `serialize_record`. An image in `records_by_digest` takes the path and name that it has there.

    `directory` is a string because `epath` operations would dominate the running time.
    """
    hint = 'each needs "image" and may have "tags", as docs/formats.md describes'
    with wrap_parse_errors(f"{directory}/{MANIFEST} has an invalid line ({{}}); {hint}"):
        values = {key: value for key, value in row.items() if key in _VALUE_TYPES and value is not None}
        for key, value in values.items():
            if not isinstance(value, _VALUE_TYPES[key]):
                raise TypeError(f"{key} is {value!r}")
        if current := records_by_digest.get(values.get("digest", "")):
            values |= {"image": current.image, "name": current.name, "digest": current.digest}
        else:
            values["image"] = _parse_blob(row["image"], directory)
        values["mask"] = _parse_blob(row["mask"], directory) if row.get("mask") else None
        if (tags := values.get("tags")) is not None:
            values["tags"] = _intern_tags((tags,) if isinstance(tags, str) else tuple(map(str.strip, tags)))
        values.setdefault("name", values["image"].path)
        return Record(**{_FIELD_NAMES[key]: value for key, value in values.items()})


def save_dataset(dataset: Dataset, directory: epath.Path) -> None:
    """Writes the manifest of `dataset`. Images and masks are not copied."""
    serialize = functools.partial(serialize_record, directory=str(directory))
    save_rows(
        directory, dataset.classes, map(serialize, dataset.records), map(serialize, dataset.rejected_records)
    )


def save_rows(
    directory: epath.Path,
    classes: tuple[str, ...],
    rows: Iterable[dict[str, Any]],
    rejected_rows: Iterable[dict[str, Any]] = (),
) -> None:
    """Writes a prepared dataset from manifest rows. The manifest is written last."""
    files.write_jsonl(directory / _REJECTED_FILE, rejected_rows)
    files.write_json(directory / _HEADER_FILE, {"format": FORMAT, "classes": classes})
    files.write_jsonl(directory / MANIFEST, rows)


def load_dataset(directory: epath.Path, records_by_digest: Mapping[str, Record] | None = None) -> Dataset:
    """Reads a prepared dataset. Without a header file, the tags determine the classes.

    `records_by_digest` supplies the current paths of images that may have moved.
    """
    parse = functools.partial(
        parse_record, directory=str(directory), records_by_digest=records_by_digest or {}
    )
    records = tuple(map(parse, files.iterate_jsonl(directory / MANIFEST)))
    header_path = directory / _HEADER_FILE
    if not header_path.exists():
        tags = {tag for record in records for tag in record.tags or ()}
        return Dataset(build_class_list(sorted(tags)), records)
    header = files.read_json(header_path)
    files.check_format_version(header, FORMAT, header_path)
    rejected_records = tuple(map(parse, files.iterate_jsonl(directory / _REJECTED_FILE)))
    with wrap_parse_errors(f"{header_path} has no list of classes; restore the file"):
        background, *classes = map(str.strip, header["classes"])
        return Dataset((background, *classes), records, rejected_records, is_prepared=True)
