"""Turns each page of a multi-page TIFF into a record."""

import dataclasses

from data_prep.datasets.dataset import Dataset, Record, SkippedFile
from data_prep.errors import UserError, capture_user_error
from data_prep.execution.parallel import thread_map
from data_prep.imaging import images, shapes
from data_prep.storage import object_store
from data_prep.storage.files import Blob


def expand_tiff_stacks(dataset: Dataset) -> Dataset:
    """Adds a record `NAME#2`, `NAME#3`... for each further page, with the tags of the file.

    Page i of an image pairs with page i of its mask. Pages beyond a single mask are reported as skipped.
    """
    tiff_records = [record for record in dataset.records if _is_tiff(record.image) or _is_tiff(record.mask)]
    if not tiff_records:
        return dataset
    thread_count = object_store.get_io_thread_count(tiff_records[0].image.path)
    pages_by_record = dict(
        zip(tiff_records, thread_map(_list_pages, tiff_records, thread_count), strict=True)
    )
    records = []
    skipped_files = list(dataset.skipped_files)
    for record in dataset.records:
        image_pages, mask_pages = pages_by_record.get(record, ([record.image], [record.mask]))
        for index, image in enumerate(image_pages):
            name = f"{record.name}#{index + 1}" if index else record.name
            if record.mask and index >= len(mask_pages):
                skipped_files.append(SkippedFile(name, "only the first page has a mask", image))
            else:
                records.append(record.replace(name=name, image=image, mask=record.mask and mask_pages[index]))
    return dataset.replace(records=tuple(records), skipped_files=tuple(skipped_files))


def get_file_name(record: Record) -> str:
    """Returns the name of `record` without the page number."""
    return record.name.rpartition("#")[0] if record.image.page_index and "#" in record.name else record.name


def _is_tiff(blob: Blob | None) -> bool:
    return (
        blob is not None
        and blob.path.lower().endswith(images.TIFF_SUFFIXES)
        and not shapes.holds_shapes(blob)
    )


def _list_pages(record: Record) -> tuple[list[Blob], list[Blob | None]]:
    image_pages = _split_pages(record.image)
    mask_pages = _split_pages(record.mask) if record.mask else []
    if len(mask_pages) > 1 and len(mask_pages) != len(image_pages):
        raise UserError(
            f"mask {mask_pages[0].path} has {len(mask_pages)} pages but its image {record.name} has "
            f"{len(image_pages)}; save one mask page per image page"
        )
    return image_pages, [*mask_pages]


def _split_pages(blob: Blob) -> list[Blob]:
    page_indices = capture_user_error(images.list_page_indices, blob) if _is_tiff(blob) else [0]
    if isinstance(page_indices, UserError):  # Validation reports the unreadable file.
        return [blob]
    return [dataclasses.replace(blob, page_index=page_index) for page_index in page_indices]
