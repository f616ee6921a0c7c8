"""The files that describe a crawl: the manifest, the attribution table and the preview page."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from data_prep.crawl.image_store import ImageStore
from data_prep.crawl.journal import Journal
from data_prep.crawl.scheduler import CrawlResult
from data_prep.crawl.sources import DirectorySource
from data_prep.datasets.class_names import build_class_list
from data_prep.datasets.manifest import save_rows
from data_prep.storage import files, templates

ATTRIBUTION_FILE = "attribution.csv"
PREVIEW_FILE = "preview.html"
_ATTRIBUTION_COLUMNS = "image title creator licence licence_url page url source query".split()


def write_dataset(directory: epath.Path, journal: Journal, store: ImageStore) -> None:
    """Writes the manifest and attributions of every class in the journal, including those of earlier runs."""
    attributions = (map(row.get, _ATTRIBUTION_COLUMNS) for row in _iterate_manifest_rows(journal, store))
    files.write_csv(directory / ATTRIBUTION_FILE, itertools.chain([_ATTRIBUTION_COLUMNS], attributions))
    classes = build_class_list(journal.list_request_names())
    save_rows(directory, classes, _iterate_manifest_rows(journal, store))


def _iterate_manifest_rows(journal: Journal, store: ImageStore) -> Iterator[dict[str, Any]]:
    for image, query_by_class in journal.iterate_selected_images():
        if not store.has_file(image.file_name):
            continue
        row = {
            "name": image.file_name,
            "image": image.file_name,
            "tags": sorted(query_by_class),
            "web": True,
            "height": image.height,
            "width": image.width,
            "query": query_by_class[min(query_by_class)],
        }
        if image.hit.source == DirectorySource.name and image.hit.description:
            row["caption"] = image.hit.description
        yield row | image.hit.to_json()


def write_preview(
    directory: epath.Path, results: Sequence[CrawlResult], summary: dict[str, Any], journal: Journal
) -> None:
    images_by_class = {
        result.request.name: [
            (journal.get_image(name), query) for name, query in result.query_by_file.items()
        ]
        for result in results
    }
    templates.render_template(
        directory / PREVIEW_FILE, __package__, summary=summary, images_by_class=images_by_class
    )
