"""The expected number of search calls and duration of a crawl."""

import math
from collections.abc import Sequence

from data_prep.crawl import wikimedia
from data_prep.crawl.settings import CrawlSettings
from data_prep.crawl.sources.base import SearchService, get_contact_address
from data_prep.crawl.sources.commons import Commons
from data_prep.execution.progress import logger

_MIN_REPORTED_SECONDS = 30


def log_crawl_estimate(
    missing_counts: Sequence[int], services: Sequence[SearchService], settings: CrawlSettings
) -> None:
    """Logs one line if the rate limits make the crawl long.

    `missing_counts` has the number of images to download for each request. The estimate assumes that
    every result is usable, and that each service's images are on one host.
    """
    image_count = sum(missing_counts)
    call_count = 0
    seconds = 0.0
    hint = ""
    for service in services:
        result_counts = [min(count, service.max_result_count) for count in missing_counts]
        missing_counts = [max(count - service.max_result_count, 0) for count in missing_counts]
        service_call_count = sum(math.ceil(count / service.page_size) for count in result_counts)
        download_interval_seconds = 1 / settings.rate if settings.rate else 0.0
        if isinstance(service, Commons) and service_call_count:
            service_call_count += math.ceil(len(result_counts) / service.entity_batch_size)
            download_interval_seconds = max(
                download_interval_seconds, wikimedia.get_min_download_interval_seconds()
            )
            if not get_contact_address():
                hint = "; set WEBSEG_CONTACT to your email address for higher rate limits"
        call_count += service_call_count
        seconds += max(
            service_call_count * service.min_interval_seconds, sum(result_counts) * download_interval_seconds
        )
    if seconds >= _MIN_REPORTED_SECONDS:
        minute_count = math.ceil(seconds / 60)
        logger.info(
            f"crawl: {image_count} images need about {call_count} search calls and "
            f"{minute_count} minute{'s' * (minute_count > 1)}{hint}"
        )
