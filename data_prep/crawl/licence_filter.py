"""Applies `--licence` to images that an earlier crawl downloaded, using that crawl's manifest."""

import functools
import os
from collections.abc import Iterable

from etils import epath

from data_prep.crawl.licences import resolve_allowed_licences
from data_prep.crawl.sources.directory import read_crawl_hits
from data_prep.datasets.dataset import Dataset, Record


def filter_by_licence(dataset: Dataset, licences: Iterable[str]) -> Dataset:
    """Removes the crawled images whose licence `licences` does not allow. Other images are the user's own."""
    allowed_codes = resolve_allowed_licences(licences)
    if not allowed_codes:
        return dataset
    read_hits = functools.cache(lambda directory: read_crawl_hits(epath.Path(directory)))

    def is_allowed(record: Record) -> bool:
        class_directory, base_name = os.path.split(record.image.path)
        hit = read_hits(os.path.dirname(class_directory)).get(base_name)
        return hit is None or hit.licence in allowed_codes

    return dataset.filter_records(is_allowed)
