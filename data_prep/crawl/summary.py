"""Reports the results of a crawl: errors and warnings about missing images, and the summary."""

from collections.abc import Sequence
from typing import Any

from data_prep.crawl import query_plan
from data_prep.crawl.errors import IncompleteCrawlError, QuotaExceededError
from data_prep.crawl.journal import Journal
from data_prep.crawl.scheduler import CrawlResult
from data_prep.crawl.sources import Source
from data_prep.errors import format_list
from data_prep.execution.progress import logger


def check_results(results: Sequence[CrawlResult], sources: Sequence[Source]) -> None:
    """Raises `IncompleteCrawlError` if a rerun would find the missing images, and otherwise logs warnings."""
    incomplete_results = [result for result in results if result.missing_count]
    causes = [cause for result in incomplete_results for cause in _list_blocking_errors(result, sources[0])]
    causes = (
        causes
        or [
            f"most downloads for {result.request.name} fail ({_format_rejections(result)})"
            for result in incomplete_results
            if result.retryable_count > len(result.query_by_file)
        ][:1]
    )
    if causes:
        raise IncompleteCrawlError(
            ", and ".join(dict.fromkeys(causes)),
            file_names=[name for result in results for name in result.query_by_file],
            requested_count=sum(result.request.image_count for result in results),
        )
    for message in dict.fromkeys(str(e) for result in results for e in result.errors_by_source.values()):
        logger.warning(f"{message}; continuing with the other sources")
    for result in incomplete_results:
        if not result.request.allow_shortfall:
            rejections = f"; rejected: {_format_rejections(result)}" if result.rejection_counts else ""
            logger.warning(
                f"{result.request.name}: the sources have only {len(result.query_by_file)} of "
                f"{result.request.image_count} images{rejections}"
            )


def _list_blocking_errors(result: CrawlResult, primary_source: Source) -> list[str]:
    """The quota of a secondary source does not block a class that has images.

    Anonymous Openverse allows ten calls per day, so waiting for it could take weeks.
    """
    is_usable = bool(result.query_by_file) or result.request.allow_shortfall
    return [
        str(error)
        for identifier, error in result.errors_by_source.items()
        if not (
            is_usable and isinstance(error, QuotaExceededError) and identifier != primary_source.identifier
        )
    ]


def _format_rejections(result: CrawlResult) -> str:
    return format_list(f"{reason} ({count})" for reason, count in result.rejection_counts.most_common())


async def build_summary(
    results: Sequence[CrawlResult], sources: Sequence[Source], journal: Journal
) -> dict[str, Any]:
    """Returns the value that `webseg_jax.crawl` documents. Its keys are also stored in `results.json`."""
    classes = {}
    for result in results:
        expansions = await query_plan.get_expansions(result.request, journal)
        classes[result.request.name] = {
            "images": len(result.query_by_file),
            "wanted": result.request.image_count,
            "queries": [*result.request.phrases, *(expansions or ())],
            "ambiguous": expansions is None,
            "left_out": dict(result.rejection_counts.most_common()),
        }
    notices = [source.attribution_notice for source in sources if source.attribution_notice]
    return {"classes": classes, "notices": notices}
