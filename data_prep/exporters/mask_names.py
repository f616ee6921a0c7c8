"""File names for the masks of a list of images."""

import collections
import os
import re
from collections.abc import Sequence

from data_prep.datasets.dataset import Record

_MAX_NAME_BYTES = 200  # File systems allow 255 bytes, which must also hold a counter, a digest and a suffix.


def get_image_path(record: Record) -> str:
    """Returns the path of the image, followed by its name in a TFDS shard or its page number in a TIFF."""
    image = record.image
    if image.feature_key:
        return f"{image.path}/{record.name}"
    return f"{image.path}#{image.page_index + 1}" if image.page_index else image.path


def assign_mask_names(records: Sequence[Record]) -> list[str]:
    """Returns a file name without suffix for each record. The names differ even if letter case is ignored.

    A name is the image's stem if that is unique. Otherwise it is the image's path within its dataset, as in
    `sub_a_jpg`, with a counter if necessary.
    """
    stems = [_get_stem(record) for record in records]
    stem_counts = collections.Counter(stem.casefold() for stem in stems)
    assigned_names = {stem for stem, count in stem_counts.items() if count == 1}
    name_counters: collections.Counter[str] = collections.Counter()
    names = []
    for record, name in zip(records, stems, strict=True):
        if stem_counts[name.casefold()] > 1:
            name = base_name = _flatten_path(record.name)
            while name.casefold() in assigned_names:
                name_counters[base_name] += 1
                name = f"{base_name}_{name_counters[base_name] + 1}"
            assigned_names.add(name.casefold())
        names.append(name)
    return names


def _get_stem(record: Record) -> str:
    path = record.name if record.image.feature_key else record.image.path
    stem = os.path.splitext(os.path.basename(path))[0]
    return f"{stem}_page{record.image.page_index + 1}" if record.image.page_index else stem


def _flatten_path(path: str) -> str:
    name = re.sub(r"[\\/.#]", "_", path).strip("_")
    return os.fsencode(name)[-_MAX_NAME_BYTES:].decode(errors="ignore")
