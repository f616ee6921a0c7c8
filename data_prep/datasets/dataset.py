"""Records and datasets in memory."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from data_prep.datasets.class_names import match_classes
from data_prep.errors import UserError, format_list
from data_prep.imaging import masks, shapes
from data_prep.imaging.mask_decoding import MaskEncoding, decode_mask
from data_prep.storage import files
from data_prep.storage.files import Blob

_NEGATIVES_PER_CLASS = 120


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    """One image and its annotations."""

    name: str  # The path inside the dataset, for messages and reports.
    image: Blob
    tags: tuple[str, ...] | None = None  # None is unknown; () means that no class is present.
    mask: Blob | None = None
    is_web_image: bool = False  # The tags are a search query or inferred, and may be wrong or incomplete.
    digest: str = ""
    mask_digest: str = ""
    height: int = 0
    width: int = 0
    perceptual_hash: str = ""
    caption: str | None = None
    rejection_reason: str = ""  # Why a stage excluded the image.

    @property
    def shape(self) -> tuple[int, int]:
        return self.height, self.width

    @property
    def is_unlabelled(self) -> bool:
        return self.tags is None and not self.mask

    @property
    def has_incomplete_tags(self) -> bool:
        """Whether the image may contain classes that `tags` omits. A web image of background does not."""
        return self.tags is None or (self.is_web_image and bool(self.tags))

    def replace(self, **changes: Any) -> "Record":
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True, slots=True)
class SkippedFile:
    """A file that an importer excluded."""

    name: str
    reason: str
    image: Blob | None = None  # Set for an image that only lacks annotations.


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Records with a class list."""

    classes: tuple[str, ...]  # `background` first. Masks hold indices into it.
    records: tuple[Record, ...]
    rejected_records: tuple[Record, ...] = ()
    mask_encoding: MaskEncoding = MaskEncoding()
    is_prepared: bool = False  # webseg wrote it, so a mask may have a lower resolution than its image.
    layout: str = ""  # The key in `IMPORTERS` of the importer that read it.
    skipped_files: tuple[SkippedFile, ...] = ()

    @classmethod
    def from_records(cls, classes: tuple[str, ...], records: Iterable[Record]) -> "Dataset":
        """Puts the records that have a `rejection_reason` into `rejected_records`."""
        records = tuple(records)
        return cls(
            classes,
            records=tuple(record for record in records if not record.rejection_reason),
            rejected_records=tuple(record for record in records if record.rejection_reason),
        )

    def __len__(self) -> int:
        return len(self.records)

    def __add__(self, other: "Dataset") -> "Dataset":
        assert self.classes == other.classes
        return Dataset(self.classes, self.records + other.records)

    def replace(self, **changes: Any) -> "Dataset":
        return dataclasses.replace(self, **changes)

    @property
    def has_all_masks(self) -> bool:
        return all(record.mask for record in self.records)

    def _with_records(self, records: Iterable[Record]) -> "Dataset":
        """Returns a dataset of `records` that reads masks in the same way, and has no rejected records."""
        return self.replace(records=tuple(records), rejected_records=())

    def filter_records(self, predicate: Callable[[Record], object]) -> "Dataset":
        return self._with_records(filter(predicate, self.records))

    def sample_evenly(self, max_count: int) -> "Dataset":
        """Returns at most `max_count` records at equal intervals."""
        count = min(max_count, len(self))
        return self._with_records(self.records[index * len(self) // count] for index in range(count))

    def sample_balanced(self, max_count: int) -> "Dataset":
        """Returns at most `max_count` records, taken from the foreground classes in round-robin order."""
        columns = self.build_tag_matrix().T[1:]
        groups = (list(itertools.compress(self.records, column)) for column in columns)
        return self._with_records(interleave_records(groups, max_count))

    def filter_by_tags(self, classes: Iterable[str], without: Iterable[str] = ()) -> "Dataset":
        """Returns the records that have a tag in `classes` and none in `without`."""
        included = set(classes)
        excluded = set(without)
        return self.filter_records(
            lambda record: included.intersection(record.tags or ()) and excluded.isdisjoint(record.tags or ())
        )

    def restrict_tags(self, classes: Iterable[str]) -> "Dataset":
        """Removes the masks, and the tags that are not in `classes`."""
        included = set(classes)
        return self._with_records(
            record.replace(
                tags=tuple(tag for tag in record.tags or () if tag in included), mask=None, mask_digest=""
            )
            for record in self.records
        )

    def with_classes(self, classes: tuple[str, ...]) -> "Dataset":
        """Returns the same records with another class list. Mask values are not converted."""
        return Dataset(classes, self.records)

    def rename_classes(self, queries: Mapping[str, Sequence[str]]) -> "Dataset":
        """Renames each class and tag that matches a key of `queries`, or one of its phrases, to that key.

        Mask values do not change, so `classes` repeats a name if several classes match one key.
        """
        target = (self.classes[0], *queries)
        matches = zip(self.classes, match_classes(self.classes, target, queries), strict=True)
        classes = tuple(target[index] if index else name for name, index in matches)
        if classes == self.classes:
            return self

        def rename_tags(record: Record) -> Record:
            tags = tuple(dict.fromkeys(classes[index] for index in self.get_class_indices(record.tags)))
            return record.replace(tags=tags) if tags else record

        return self.replace(classes=classes, records=tuple(map(rename_tags, self.records)))

    def slice_partition(self, index: int, parts: Sequence["Dataset"]) -> "Dataset":
        """Returns the records that correspond to `parts[index]`, if this dataset parallels their sum."""
        start = sum(map(len, parts[:index]))
        return self._with_records(self.records[start : start + len(parts[index])])

    def compute_negative_scarcity(self, class_count_threshold: int) -> float:
        """Returns how much a class lacks negative examples: 1 for one class, 0 from the threshold upwards.

        Every `_NEGATIVES_PER_CLASS` images without a tag count as one more class.
        """
        is_present = self.build_tag_matrix()[:, 1:]
        class_count = is_present.any(0).sum() + (~is_present.any(1)).sum() / _NEGATIVES_PER_CLASS
        return float(np.clip((class_count_threshold - class_count) / max(class_count_threshold - 1, 1), 0, 1))

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the content. It does not depend on paths or file names."""
        rows = [
            (record.digest, record.tags, record.mask_digest, record.is_web_image, record.caption)
            for record in self.records
        ]
        return files.hash_json(self.classes, dataclasses.astuple(self.mask_encoding), rows)

    @functools.cached_property
    def _tag_indices(self) -> dict[str, int]:
        """Cache of the class index of each tag."""
        return {}

    def get_class_indices(self, tags: Iterable[str] | None) -> list[int]:
        """Returns the sorted indices of the foreground classes that `tags` name."""
        unique_tags = set(tags or ())
        for tag in unique_tags.difference(self._tag_indices):
            self._tag_indices[tag] = match_classes([tag], self.classes)[0]
        return sorted({self._tag_indices[tag] for tag in unique_tags} - {0})

    def build_tag_matrix(self, records: Sequence[Record] | None = None) -> np.ndarray:
        """Returns bool [N, C]: the tags of `records` (default: all). Background is always true."""
        records = self.records if records is None else records
        is_present = np.zeros((len(records), len(self.classes)), bool)
        for row, record in zip(is_present, records, strict=True):
            row[[0, *self.get_class_indices(record.tags)]] = True
        return is_present

    def read_mask(self, record: Record) -> np.ndarray:
        """Returns the class indices of `record`, uint8 `record.shape`, checked against the class list."""
        if record.mask is None:
            raise UserError(f"{record.image.path} has no mask; add one, or remove the image")
        if shapes.holds_shapes(record.mask):
            return shapes.rasterize_shapes(record.mask, record.image, record.shape)
        num_classes = len(self.classes)
        mask = decode_mask(record.mask, num_classes, self.mask_encoding)
        if mask.shape != record.shape and self.is_prepared:
            mask = masks.resize_mask(mask, record.shape)
        if mask.shape != record.shape:
            mask = masks.apply_exif_orientation(mask, record.image)
        if mask.shape != record.shape:
            raise UserError(
                f"mask {record.mask.path} is {mask.shape[1]} x {mask.shape[0]} but its image "
                f"{record.name} is {record.width} x {record.height}; save it at the image's size"
            )
        invalid_values = np.flatnonzero(masks.count_pixels_per_class(mask)[num_classes : masks.VOID])
        if len(invalid_values):
            raise UserError(
                f"mask {record.mask.path} has the values {format_list(invalid_values + num_classes)}, but "
                f"the classes are 0 to {num_classes - 1}, and {masks.VOID} to ignore; correct the mask or "
                "the class list"
            )
        return mask


def interleave_records(groups: Iterable[Sequence[Record]], max_count: int) -> tuple[Record, ...]:
    """Returns at most `max_count` records with distinct digests, from `groups` in round-robin order."""
    records = (record for rank in itertools.zip_longest(*groups) for record in rank if record)
    return tuple({record.digest: record for record in records}.values())[:max_count]
