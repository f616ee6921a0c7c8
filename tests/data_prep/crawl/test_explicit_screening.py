import pytest

from data_prep.crawl.crawler import Crawler
from data_prep.crawl.settings import CrawlSettings
from data_prep.crawl.sources import open_source
from data_prep.errors import UserError
from tests.support.fake_downloads import FakeSearchResult, encode_image, make_search_results, make_test_image
from tests.support.fake_web import list_bodies, read_manifest_rows, read_stored_images


def flag_dark_images(batch):
    return [image.mean() < 100 for image in batch]


def crawl_cats(directory, is_explicit):
    settings = CrawlSettings(per_class=4, expand=False)
    crawler = Crawler(directory, [open_source("commons")], settings, is_explicit=is_explicit)
    return crawler.crawl_classes({"cat": ("cat",)}, preview=True)["classes"]["cat"]


@pytest.fixture
def safe_results(fake_web):
    dark_results = [FakeSearchResult("cat", encode_image(make_test_image(seed) // 2)) for seed in (10, 11)]
    return fake_web.start_server(dark_results + make_search_results("cat", 4)).results[2:]


@pytest.mark.parametrize("was_crawled_without_filter", [False, True])
def test_flagged_images_are_replaced_and_never_listed(
    safe_results, tmp_directory, was_crawled_without_filter
):
    if was_crawled_without_filter:
        crawl_cats(tmp_directory, is_explicit=None)
    assert crawl_cats(tmp_directory, flag_dark_images)["left_out"] == {"explicit content": 2}
    assert read_stored_images(tmp_directory) == list_bodies(safe_results)
    assert len(read_manifest_rows(tmp_directory)) == 4
    assert (tmp_directory / "preview.html").read_text().count("<img") == 4


def test_classifier_error_stops_crawl_and_rejects_no_url(safe_results, tmp_directory):
    def fail_to_load(_):
        raise UserError("cannot load the weights")

    with pytest.raises(UserError, match="cannot load the weights"):
        crawl_cats(tmp_directory, fail_to_load)
    assert not read_stored_images(tmp_directory)
    assert crawl_cats(tmp_directory, flag_dark_images)["images"] == 4
