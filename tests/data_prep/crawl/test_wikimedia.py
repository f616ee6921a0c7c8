import numpy as np
import pytest

from data_prep.crawl import wikimedia
from tests.support.fake_downloads import FakeSearchResult, make_search_results
from tests.support.fake_web import run_crawl

ORIGINAL = "https://upload.wikimedia.org/wikipedia/commons/a/ab"
THUMBNAIL = "https://thumb.wikimedia.org/wikipedia/commons/thumb/a/ab"
LONG_NAME = "%C3%A9" * 80 + ".jpg"


@pytest.mark.parametrize(
    ("url", "width", "expected"),
    [
        (f"{ORIGINAL}/A%2C.JPG?utm_content=original", 3000, f"{THUMBNAIL}/A%2C.JPG/960px-A%2C.JPG"),
        (f"{ORIGINAL}/A.png", 960, f"{THUMBNAIL}/A.png/500px-A.png"),
        (f"{ORIGINAL}/A.jpg", None, f"{THUMBNAIL}/A.jpg/500px-A.jpg"),
        (f"{ORIGINAL}/A.tif", 300, f"{THUMBNAIL}/A.tif/lossy-page1-250px-A.tif.jpg"),
        (f"{ORIGINAL}/{LONG_NAME}", 1000, f"{THUMBNAIL}/{LONG_NAME}/960px-thumbnail.jpg"),
        (f"{THUMBNAIL}/A.jpg/960px-A.jpg", 3000, f"{THUMBNAIL}/A.jpg/960px-A.jpg"),
        ("https://images.example/a/ab/A.jpg", 3000, "https://images.example/a/ab/A.jpg"),
    ],
)
def test_convert_to_thumbnail_url(url, width, expected):
    assert wikimedia.convert_to_thumbnail_url(url, width) == expected


@pytest.mark.parametrize("source", ["commons", "openverse", "searxng"])
def test_crawl_requests_only_thumbnails_within_rate_limit(fake_web, tmp_directory, source):
    results = make_search_results("cat", 6, wikimedia_width=3000)
    results += make_search_results("cat", 6, first_seed=6, wikimedia_width=640)
    server = fake_web.start_server([*results, FakeSearchResult("cat", path="/wikipedia/commons/a/ab/A.pdf")])
    summary = run_crawl(tmp_directory, sources=source, connections=0, rate=100)["cat"]
    assert (summary["images"], summary["left_out"]) == (12, {"no Wikimedia thumbnail": 1})
    assert not server.violations


def test_contact_address_raises_thumbnail_rate(fake_web, tmp_directory, monkeypatch):
    monkeypatch.setenv("WEBSEG_CONTACT", "tester@example.org")
    server = fake_web.start_server(make_search_results("cat", 30, wikimedia_width=3000))
    run_crawl(tmp_directory, sources="commons", per_class=30, rate=100)
    assert np.median(np.diff(server.file_request_times)) < 1 / 2  # The interval without a contact.
    assert not server.violations
