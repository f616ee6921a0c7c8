"""The one-line description of an imported dataset."""

import collections

from etils import epath

from data_prep.datasets.dataset import Dataset
from data_prep.errors import format_list


def format_summary_line(dataset_spec: epath.PathLike, dataset: Dataset) -> str:
    """Returns the layout, the image count, the classes and the skipped files. It decodes no file."""
    image_counts = collections.Counter(
        index for record in dataset.records for index in dataset.get_class_indices(record.tags)
    )
    has_all_tags = all(record.tags is not None for record in dataset.records)
    classes = [
        f"{name} ({image_counts[index]})" if has_all_tags else name
        for index, name in enumerate(dataset.classes)
        if index
    ]
    mask_count = sum(record.mask is not None for record in dataset.records)
    parts = [
        f"layout {dataset.layout}",
        f"{len(dataset)} images" + (f", {mask_count} with masks" if mask_count else ""),
        f"classes {format_list(classes, limit=8)}" if classes else "no classes",
    ]
    if dataset.skipped_files:
        names = format_list((file.name for file in dataset.skipped_files), limit=3)
        parts.append(f"skipped {names} (`webseg inspect` lists the reasons)")
    return f"{dataset_spec}: {'; '.join(parts)}"
