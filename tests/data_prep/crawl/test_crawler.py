import pathlib
import shutil

import aiohttp
import pytest

from data_prep.crawl.crawler import Crawler
from data_prep.crawl.query_plan import CrawlRequest
from data_prep.crawl.settings import CrawlSettings
from data_prep.crawl.sources import get_default_sources, open_source
from data_prep.datasets.class_names import parse_class_queries
from data_prep.errors import UserError
from data_prep.importers import import_dataset
from data_prep.storage.ownership import OutputKind, claim_output_directory
from tests.support.fake_downloads import FakeSearchResult, make_response_handler, make_search_results
from tests.support.fake_web import read_manifest_rows, run_crawl

# Written by the first release with its default sources (Openverse, then Commons), from a fake server.
STORED_CRAWL = pathlib.Path(__file__).parents[2] / "stored" / "crawl-1"
STORED_CRAWL_URL = "http://127.0.0.1:18099"


@pytest.mark.parametrize("has_key", [False, True])
def test_stored_crawl_is_replayed_without_network(fake_web, tmp_directory, monkeypatch, has_key):
    def fail_test(*_, **__):
        pytest.fail("a completed crawl used the network or the explicit filter")

    for name in ("get", "request"):
        monkeypatch.setattr(aiohttp.ClientSession, name, fail_test)
    if has_key:
        fake_web.set_openverse_key()
    directory = tmp_directory / "crawl"
    shutil.copytree(STORED_CRAWL, directory)
    sources = [open_source(f"{name}:{STORED_CRAWL_URL}") for name in get_default_sources()]
    crawler = Crawler(directory, sources, CrawlSettings(per_class=4), is_explicit=fail_test)
    queries = parse_class_queries(["cat", "dog"])

    dataset, _ = crawler.crawl_dataset(queries)
    request = CrawlRequest(
        "bird", ("a black bird on a pond",), 2, required_terms=("bird",), allow_shortfall=True
    )
    (candidates,) = crawler.crawl_candidates([request])
    crawler.crawl_classes(queries)

    expected = {(row["image"], *row["tags"]) for row in read_manifest_rows(STORED_CRAWL)}
    assert {(record.name, *record.tags) for record in (*dataset.records, *candidates)} == expected
    assert len(import_dataset(directory)) == len(expected) == 10
    for name in ("manifest.jsonl", "attribution.csv"):
        assert (directory / name).read_bytes() == (STORED_CRAWL / name).read_bytes()


def test_completion_key_of_stored_crawl_is_reproduced():
    request = CrawlRequest("cat", ("cat",), image_count=4, expand_queries=True, required_terms=("cat",))
    assert request.serialize() == (
        "Wish(name='cat', phrases=('cat',), count=4, expand=True, keep=('cat',), optional=False)"
    )


def test_crawl_dataset_stays_offline_after_completion_with_shortfall(fake_web, tmp_directory):
    server = fake_web.start_server(
        [*make_search_results("cat", 2), FakeSearchResult("cat", make_response_handler(503))]
    )
    crawler = Crawler(tmp_directory, [open_source("commons")], CrawlSettings(expand=False), is_explicit=None)
    assert len(crawler.crawl_dataset({"cat": ("cat",)})[0]) == 2
    request_count = len(server.file_requests)
    assert len(crawler.crawl_dataset({"cat": ("cat",)})[0]) == 2
    assert len(server.file_requests) == request_count


def test_crawl_refuses_directory_that_it_does_not_own(fake_web, tmp_directory):
    fake_web.start_server()
    claim_output_directory(tmp_directory / "refined", OutputKind.GRABCUT)
    with pytest.raises(UserError, match="webseg grabcut"):
        run_crawl(tmp_directory / "refined")
    with pytest.raises(UserError, match="did not create"):
        run_crawl(tmp_directory)


def test_moved_file_takes_class_of_its_new_directory(fake_web, tmp_directory):
    fake_web.start_server(make_search_results("cat", 2) + make_search_results("dog", 2, first_seed=2))
    crawler = Crawler(tmp_directory, [open_source("commons")], CrawlSettings(expand=False), is_explicit=None)
    queries = parse_class_queries(["cat", "dog"])
    path = crawler.crawl_dataset(queries)[0].records[0].image.path
    moved_path = shutil.move(path, tmp_directory / "dog")
    for dataset in (
        open_source(f"folder:{tmp_directory}").build_dataset(queries),
        crawler.crawl_dataset(queries)[0],
        open_source(f"folder:{tmp_directory}", ["by"]).build_dataset(queries),
    ):
        assert sorted(record.tags for record in dataset.records) == [("cat",)] + [("dog",)] * 3
        assert [record.tags for record in dataset.records if record.image.path == moved_path] == [("dog",)]
