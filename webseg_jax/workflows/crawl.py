"""`webseg crawl` and `webseg sources`."""

import dataclasses
import tempfile
from collections.abc import Sequence
from typing import Any

from etils import epath

from data_prep.arguments import as_list
from data_prep.crawl.crawler import Crawler
from data_prep.crawl.errors import IncompleteCrawlError
from data_prep.crawl.settings import CrawlSettings
from data_prep.crawl.sources import get_default_sources, open_source
from data_prep.datasets import validation
from data_prep.datasets.class_names import parse_class_queries
from data_prep.errors import UserError, require, require_choice
from data_prep.storage import files
from webseg_jax.stages.crawl_filter import create_explicit_filter

_PREVIEW_IMAGE_COUNT = 20


def crawl(
    classes: str | Sequence[str],
    out: epath.PathLike,
    sources: str | Sequence[str] = (),
    exclude: epath.PathLike | Sequence[epath.PathLike] = (),
    preview: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Downloads images of each class into the prepared dataset `out`. Repeating the call resumes it.

    Args:
        classes: Each is `name` or `name=phrase,phrase`.
        out: The output directory.
        sources: As for `--source`. Empty selects Commons and Openverse.
        exclude: Datasets whose near-duplicates are not selected.
        preview: Downloads at most 20 images per class, and writes `preview.html`.
        **settings: Fields of `CrawlSettings`.

    Returns:
        `notices`, which the sources' terms require, and `classes`. That maps each class to its number of
        `images`, the requested number (`wanted`), its `queries` in order of use, whether its name is
        `ambiguous`, and its rejection counts by reason (`left_out`).
    """
    for key in settings:
        require_choice("crawl setting", key, [field.name for field in dataclasses.fields(CrawlSettings)])
    crawl_settings = CrawlSettings(**settings)
    if preview:
        per_class = min(crawl_settings.per_class, _PREVIEW_IMAGE_COUNT)
        crawl_settings = dataclasses.replace(crawl_settings, per_class=per_class)
    queries = parse_class_queries(as_list(classes))
    require(bool(queries), "there is nothing to search for; name a class")
    crawler = Crawler(
        files.resolve_path(out),
        [open_source(spec, crawl_settings.licences) for spec in as_list(sources) or get_default_sources()],
        crawl_settings,
        exclusion_index=validation.build_duplicate_index(as_list(exclude)),
        is_explicit=create_explicit_filter(crawl_settings),
    )
    return crawler.crawl_classes(queries, preview)


def check_sources(sources: str | Sequence[str] = ()) -> dict[str, str]:
    """Downloads three images from each source and deletes them. Maps each name to an error message or ""."""
    return {spec.partition(":")[0]: _check_source(spec) for spec in as_list(sources) or get_default_sources()}


def _check_source(spec: str) -> str:
    with tempfile.TemporaryDirectory() as directory:
        try:
            summary = crawl("sheep", directory, spec, per_class=3, expand=False, explicit_filter=False)
        except IncompleteCrawlError as error:
            return error.cause
        except UserError as error:
            return str(error)
    class_summary = summary["classes"]["sheep"]
    return "" if class_summary["images"] else f"no image; rejected: {class_summary['left_out'] or 'none'}"
