"""`webseg inspect`: reads a dataset as training does, and describes it. It does not import JAX."""

import base64
import collections
import functools
import os
from collections.abc import Iterable
from typing import Any

import numpy as np
from etils import epath

from data_prep.datasets import validation
from data_prep.datasets.dataset import Dataset, Record, SkippedFile
from data_prep.errors import require
from data_prep.execution.parallel import thread_map
from data_prep.execution.progress import track_progress
from data_prep.imaging import images, masks
from data_prep.importers import import_dataset
from data_prep.importers.tiff_stacks import get_file_name
from data_prep.storage import files, templates

_PAGE_MARKER = b'<meta name="generator" content="webseg inspect">'
_MAX_PAGE_IMAGES = 120
_THUMBNAIL_SIZE = 256


def inspect(data: epath.PathLike, out: epath.PathLike | None = None) -> dict[str, Any]:
    """Decodes every image and mask of `data`. With `out`, also writes an HTML page of masks over images.

    Returns:
        `layout`; `classes`, with `background` first; `images`, the number of readable images; `tags`, the
        classes of each image, or None if it is unlabelled; `class_images` and `pixels`, the counts by class;
        `ignored_pixels`; and `skipped`, the `file` and `reason` of each excluded file.

    Raises:
        UserError: If training would reject the dataset, for example because a mask is invalid.
    """
    page_path = None if out is None else files.resolve_path(out)
    if page_path is not None and page_path.exists():
        is_own_page = not page_path.is_dir() and _PAGE_MARKER in files.Blob(str(page_path), size=1024).read()
        require(is_own_page, f"{out} exists and `webseg inspect` did not write it; set --out to a new file")
    dataset, pixel_counts = _decode_dataset(import_dataset(data))
    image_counts = collections.Counter(tag for record in dataset.records for tag in record.tags or ())
    has_masks = any(record.mask for record in dataset.records)
    summary = {
        "layout": dataset.layout,
        "classes": list(dataset.classes),
        "images": len(dataset),
        "tags": _collect_tags(dataset),
        "class_images": {name: image_counts[name] for name in dataset.classes[1:]},
        "pixels": dict(zip(dataset.classes, pixel_counts.tolist(), strict=False)) if has_masks else {},
        "ignored_pixels": int(pixel_counts[masks.VOID]),
        "skipped": [{"file": file.name, "reason": file.reason} for file in dataset.skipped_files],
    }
    if page_path is not None:
        _write_page(page_path, os.path.basename(os.fspath(data).rstrip("/")), dataset, summary)
    return summary


def _decode_dataset(dataset: Dataset) -> tuple[Dataset, np.ndarray]:
    """Returns the readable records with their shapes and final tags, and the histogram [256] of all masks."""

    def count_pixels(record: Record) -> tuple[Record, np.ndarray | None]:
        has_mask = record.mask and not record.rejection_reason
        return record, masks.count_pixels_per_class(dataset.read_mask(record)) if has_mask else None

    decoded_records = validation.iterate_with_image_metadata(dataset.records)
    results: Iterable[tuple[Record, np.ndarray | None]] = map(count_pixels, decoded_records)
    if any(record.mask for record in dataset.records):
        results = thread_map(count_pixels, decoded_records, 0, 16)
    records = []
    skipped_files = [SkippedFile(record.name, record.rejection_reason) for record in dataset.rejected_records]
    total_counts = np.zeros(256, np.int64)
    for record, counts in track_progress(results, "checking images", len(dataset)):
        if record.rejection_reason:
            reason = record.rejection_reason.replace(record.image.path, record.name)
            skipped_files.append(SkippedFile(record.name, reason))
            continue
        if counts is not None:
            total_counts += counts
        if not record.is_unlabelled:
            indices = (
                dataset.get_class_indices(record.tags)
                if counts is None
                else validation.get_present_classes(counts)
            )
            if (tags := tuple(dataset.classes[index] for index in indices)) != record.tags:
                record = record.replace(tags=tags)
        records.append(record)
    return dataset.replace(
        records=tuple(records), skipped_files=(*dataset.skipped_files, *skipped_files)
    ), total_counts


def _collect_tags(dataset: Dataset) -> dict[str, list[str] | None]:
    """Maps file names to tags, joining the pages of a file. Paths are the keys if two names are equal."""
    names = [get_file_name(record) for record in dataset.records]
    file_names = [os.path.basename(name) for name in names]
    keys = file_names if len(set(file_names)) == len(set(names)) else names
    tags_by_key: dict[str, list[str] | None] = {}
    for key, record in zip(keys, dataset.records, strict=True):
        tags = None if record.tags is None else list(record.tags)
        if previous_tags := tags_by_key.get(key):
            tags = sorted({*previous_tags, *(tags or ())}, key=dataset.classes.index)
        tags_by_key[key] = tags
    return tags_by_key


def _write_page(path: epath.Path, title: str, dataset: Dataset, summary: dict[str, Any]) -> None:
    """Shows an even sample of the images, and the first image of each class."""
    first_records = {tag: record for record in reversed(dataset.records) for tag in record.tags or ()}
    records = dict.fromkeys([*dataset.sample_evenly(_MAX_PAGE_IMAGES).records, *first_records.values()])
    templates.render_template(
        path,
        __package__,
        template_name="inspect.html",
        title=title,
        summary=summary,
        colours=[f"#{bytes(colour).hex()}" for colour in masks.PALETTE.tolist()],
        figures=list(thread_map(functools.partial(_build_figure, dataset), records)),
    )


def _build_figure(dataset: Dataset, record: Record) -> dict[str, Any]:
    scale = _THUMBNAIL_SIZE / max(record.shape)
    shape = max(round(record.height * scale), 1), max(round(record.width * scale), 1)
    thumbnail = images.resize_image(images.read_image(record.image, at_least=shape), shape)
    if record.mask:
        thumbnail = masks.draw_overlay(thumbnail, masks.resize_mask(dataset.read_mask(record), shape))
    jpeg = base64.b64encode(images.encode_jpeg(thumbnail, quality=80)).decode()
    return {"name": record.name, "tags": record.tags, "jpeg": jpeg}
