import logging

from data_prep.crawl.estimate import log_crawl_estimate
from data_prep.crawl.settings import CrawlSettings
from data_prep.crawl.sources import get_default_sources, open_source


def test_log_crawl_estimate_reports_only_long_crawls(fake_web, caplog):
    caplog.set_level(logging.INFO, "webseg")
    services = [open_source(f"{name}:http://127.0.0.1:9") for name in get_default_sources()]
    log_crawl_estimate([3], services, CrawlSettings())
    assert not caplog.messages
    log_crawl_estimate([120, 120], services, CrawlSettings())
    assert caplog.messages[0].startswith(
        "crawl: 240 images need about 7 search calls and 3 minutes; set WEBSEG_CONTACT"
    )
