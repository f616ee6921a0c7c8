"""Prepares an imported dataset for training: computes content digests, and decodes every file once."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from etils import epath

from data_prep.datasets.class_names import build_class_lookup_table, match_classes
from data_prep.datasets.dataset import Dataset, Record
from data_prep.datasets.shards import LabelledRecord, relabel_dataset
from data_prep.errors import UserError, capture_user_error
from data_prep.execution import process_group
from data_prep.execution.parallel import process_map, thread_map
from data_prep.execution.progress import track_progress
from data_prep.imaging import images, masks
from data_prep.imaging.perceptual_hash import HASH_IMAGE_SIZE, NearDuplicateIndex, compute_perceptual_hash
from data_prep.importers import import_images
from data_prep.storage import files, object_store
from data_prep.storage.files import Blob

_ImageMetadata = tuple[int, int, str]  # (height, width, perceptual hash)


def add_content_digests(dataset: Dataset, keep_masks: bool) -> Dataset:
    """Adds the digests of the files and sorts by them, so that no result depends on file names.

    Without `keep_masks`, only a record without tags keeps its mask, from which its tags are derived.
    """
    hash_stack = functools.cache(lambda path: files.hash_bytes(Blob(path).read()))

    def hash_blob(blob: Blob) -> str:
        if blob.page_index:
            return files.hash_json(hash_stack(blob.path), blob.page_index)
        return files.hash_bytes(blob.read())

    def hash_record(record: Record) -> tuple[str, str, str]:
        """Returns the image digest, the mask digest and the rejection reason."""
        digest = capture_user_error(hash_blob, record.image)
        if isinstance(digest, UserError):
            return "", "", str(digest)
        mask = record.mask if keep_masks or record.tags is None else None
        return digest, hash_blob(mask) if mask else "", ""

    def hash_records(records: Sequence[Record]) -> Iterable[tuple[str, str, str]]:
        thread_count = object_store.get_io_thread_count(records[0].image.path) if records else 0
        results = thread_map(hash_record, records, thread_count, 1 if thread_count else 64)
        return track_progress(results, "hashing images", len(records))

    results = process_group.flat_map_shards(hash_records, dataset.records)
    records = [
        record.replace(
            digest=digest,
            mask=record.mask if mask_digest else None,
            mask_digest=mask_digest,
            rejection_reason=rejection_reason,
        )
        for record, (digest, mask_digest, rejection_reason) in zip(dataset.records, results, strict=True)
    ]
    records.sort(key=lambda record: (record.digest, record.mask_digest, record.tags or ()))
    partitioned = Dataset.from_records(dataset.classes, records)
    return dataset.replace(records=partitioned.records, rejected_records=partitioned.rejected_records)


def add_image_metadata(record: Record) -> Record:
    """Returns `record` with the shape and the perceptual hash of its image."""
    return _apply_metadata(record, _read_metadata(record.image))


def iterate_with_image_metadata(records: Sequence[Record]) -> Iterator[Record]:
    """Applies `add_image_metadata` in parallel. An unreadable image gets a `rejection_reason`."""
    return map(
        _apply_metadata, records, process_map(_read_metadata_or_error, [record.image for record in records])
    )


def _read_metadata(blob: Blob) -> _ImageMetadata:
    """Decodes a JPEG at up to 1/8 scale, which still detects a truncated file."""
    pixels, (height, width) = images.read_image_and_shape(blob, at_least=(HASH_IMAGE_SIZE, HASH_IMAGE_SIZE))
    return height, width, compute_perceptual_hash(pixels)


def _read_metadata_or_error(blob: Blob) -> _ImageMetadata | UserError:
    return capture_user_error(_read_metadata, blob)


def _apply_metadata(record: Record, metadata: _ImageMetadata | UserError) -> Record:
    if isinstance(metadata, UserError):
        return record.replace(rejection_reason=str(metadata))
    height, width, perceptual_hash = metadata
    return record.replace(height=height, width=width, perceptual_hash=perceptual_hash)


def build_duplicate_index(dataset_specs: Iterable[epath.PathLike]) -> NearDuplicateIndex[str]:
    """Returns the perceptual hashes of all images of `dataset_specs`, labelled with the image names."""
    records = [record for dataset_spec in dataset_specs for record in import_images(dataset_spec).records]
    records_with_hashes = track_progress(thread_map(add_image_metadata, records), "exclusions", len(records))
    return NearDuplicateIndex((record.perceptual_hash, record.name) for record in records_with_hashes)


def validate_dataset(
    directory: epath.Path,
    dataset: Dataset,
    *,
    classes: tuple[str, ...],
    keep_masks: bool,
    ignore_background: bool = False,
) -> Dataset:
    """Decodes every image and mask, converts tags and masks to `classes`, and writes shards to `directory`.

    An unreadable image is rejected. An invalid mask raises a UserError, as its cause usually affects all.
    With `ignore_background`, mask value 0 becomes VOID. A class that `classes` lacks becomes background.
    """
    target = Dataset(classes, dataset.records)
    target_indices = match_classes(dataset.classes, classes)
    has_masks = any(record.mask for record in dataset.records)
    lookup_table = build_class_lookup_table(dataset.classes if has_masks else (), classes)
    if ignore_background:
        lookup_table[0] = masks.VOID

    def validate_record(record: Record) -> LabelledRecord:
        if record.rejection_reason or record.is_unlabelled:
            return record, None
        png = None
        if record.mask:
            mask = lookup_table.take(dataset.read_mask(record))
            class_indices = get_present_classes(masks.count_pixels_per_class(mask))
            png = masks.encode_mask(mask) if keep_masks else None
        else:
            class_indices = get_target_indices(record.tags)
        return record.replace(tags=tuple(classes[index] for index in class_indices)), png

    @functools.cache
    def get_target_indices(tags: tuple[str, ...] | None) -> list[int]:
        """Tags are matched through the dataset's class list, so that its classes stay distinct."""
        indices = set()
        for tag in tags or ():
            source_indices = dataset.get_class_indices([tag])
            indices.update(
                [target_indices[source_indices[0]]] if source_indices else target.get_class_indices([tag])
            )
        return sorted(indices - {0})

    def validate_records(records: list[Record]) -> Iterator[LabelledRecord]:
        records_with_metadata = iterate_with_image_metadata(records)
        if has_masks:
            return thread_map(validate_record, records_with_metadata, 0, 16)
        return map(validate_record, records_with_metadata)

    validated = relabel_dataset(target, directory, validate_records, "checking images")
    return validated if keep_masks else validated.replace(records=_merge_identical_images(validated))


def get_present_classes(pixel_counts: np.ndarray) -> list[int]:
    """Returns the foreground class indices that have pixels in the histogram `pixel_counts` [256]."""
    return (np.flatnonzero(pixel_counts[1 : masks.VOID]) + 1).tolist()


def _merge_identical_images(dataset: Dataset) -> tuple[Record, ...]:
    """Merges the tags of adjacent records with one digest. Otherwise each is a negative of the other's."""
    merged_records = []
    for _, group in itertools.groupby(dataset.records, key=lambda record: record.digest):
        record, *copies = group
        if copies and record.tags is not None:
            tags = (tag for member in (record, *copies) for tag in member.tags or ())
            record = record.replace(
                tags=tuple(dataset.classes[index] for index in dataset.get_class_indices(tags))
            )
        merged_records.append(record)
    return tuple(merged_records)
