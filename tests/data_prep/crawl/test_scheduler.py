import pytest
from aiohttp import web

from data_prep.crawl.errors import SourceUnavailableError
from data_prep.crawl.sources import open_source
from data_prep.storage import files
from tests.support.fake_downloads import (
    FakeSearchResult,
    encode_image,
    make_response_handler,
    make_search_results,
    make_test_image,
)
from tests.support.fake_web import list_bodies, read_manifest_rows, read_stored_images, run_crawl


def test_outage_stops_early_and_is_retried(fake_web, tmp_directory):
    server = fake_web.start_server(
        make_search_results("cat", 5) + [FakeSearchResult("cat") for _ in range(200)]
    )
    server.robots = make_response_handler(503)
    with pytest.raises(SourceUnavailableError, match=r"downloads of openverse's results fail \(HTTP 503\)"):
        run_crawl(tmp_directory, per_class=5)
    assert len(server.search_calls) <= 3
    server.robots = None
    run_crawl(tmp_directory, per_class=5)
    assert read_stored_images(tmp_directory) == list_bodies(server.results[:5])


def test_quota_stop_uses_every_fetched_hit(fake_web, tmp_directory):
    results = make_search_results("cat", 25) + make_search_results("kitten", 25, first_seed=25)
    fake_web.start_server(results, daily_search_limit=2)
    with pytest.raises(SourceUnavailableError, match="40 of 50 images are kept"):
        run_crawl(tmp_directory, "cat=kitten,tabby", per_class=50)


def test_every_class_name_is_searched_before_any_expansion(fake_web, tmp_directory, monkeypatch):
    monkeypatch.setattr("data_prep.language.queries.expand_query", lambda name, _: [f"small {name}", "puppy"])
    results = make_search_results("dog", 2) + make_search_results("puppy", 30, first_seed=2)
    server = fake_web.start_server(results + make_search_results("cat", 25, first_seed=40))
    summary = run_crawl(tmp_directory, ["dog", "cat"], per_class=22, expand=True)
    assert [call["q"] for call in server.search_calls] == ["dog", "cat", "cat", "small dog", "puppy"]
    assert [class_summary["images"] for class_summary in summary.values()] == [22, 22]


def test_new_phrase_is_searched_although_cached_hits_suffice(fake_web, tmp_directory):
    fake_web.start_server(make_search_results("dog", 6) + make_search_results("puppy", 6, first_seed=6))
    run_crawl(tmp_directory, "dog", per_class=6)
    run_crawl(tmp_directory, "dog=puppy", per_class=6)
    assert sorted(row["query"] for row in read_manifest_rows(tmp_directory)) == ["dog"] * 3 + ["puppy"] * 3


@pytest.mark.parametrize("has_key", [False, True])
def test_exceeded_openverse_quota_does_not_stop_default_sources(fake_web, tmp_directory, caplog, has_key):
    server = fake_web.start_server(make_search_results("cat", 8), services=["commons"])
    openverse = fake_web.start_server(services=["openverse"])
    openverse.scripted_responses = [web.Response(status=429, headers={"Retry-After": "7200"})]
    if has_key:
        fake_web.set_openverse_key()
    run_crawl(tmp_directory, sources=(), per_class=8 if has_key else 10)
    assert read_stored_images(tmp_directory) == list_bodies(server.results)
    assert "openverse is out of quota" in caplog.text


@pytest.mark.parametrize("failure", ["Retry-After: 600", "Retry-After: 60", "slow"])
def test_throttled_or_slow_host_does_not_stop_other_hosts(fake_web, tmp_directory, failure):
    async def respond_slowly(_):
        fake_web.clock.skipped_seconds += 12
        return web.Response(status=404)

    handler = (
        respond_slowly if failure == "slow" else make_response_handler(429, Retry_After=failure.split()[1])
    )
    # The downloader may reach only configured sources on loopback, so this host is one too.
    failing_host = fake_web.start_server(
        [FakeSearchResult("image", handler, wikimedia_width=3000) for _ in range(90)],
        services=["flickr"],
        host="localhost",
    )
    valid_results = make_search_results("cat", 10, wikimedia_width=3000)
    server = fake_web.start_server(services=["searxng"])
    for index, result in enumerate(valid_results):
        paths = [failing_result.path for failing_result in failing_host.results[9 * index : 9 * index + 9]]
        server.add_results(
            [*(FakeSearchResult("cat", url=failing_host.url + path) for path in paths), result]
        )
    run_crawl(tmp_directory, sources=["searxng", "flickr"], per_class=10, deadline=100)
    assert read_stored_images(tmp_directory) == list_bodies(valid_results)
    assert len(failing_host.file_requests) <= 8


def test_throttled_commons_host_is_replaced_by_openverse(fake_web, tmp_directory):
    handler = make_response_handler(429, Retry_After="600")
    commons = fake_web.start_server(
        [FakeSearchResult("cat", handler, wikimedia_width=3000) for _ in range(300)], services=["commons"]
    )
    openverse = fake_web.start_server(
        make_search_results("cat", 10), services=["openverse"], host="localhost"
    )
    run_crawl(tmp_directory, sources=(), per_class=10)
    assert read_stored_images(tmp_directory) == list_bodies(openverse.results)
    assert len(commons.search_calls) <= 2
    assert len(commons.file_requests) == 2  # robots.txt and one thumbnail.


def test_slow_host_is_used_if_no_other_has_images(fake_web, tmp_directory):
    server = fake_web.start_server(make_search_results("cat", 3))
    server.robots = "User-agent: *\nCrawl-delay: 20\n"
    start_time = fake_web.clock.get_time()
    assert run_crawl(tmp_directory, per_class=3)["cat"]["images"] == 3
    assert fake_web.clock.get_time() - start_time >= 2 * 20


@pytest.mark.parametrize("source", ["openverse", "commons"])
def test_selection_applies_exclusions_and_licences_and_merges_tags(fake_web, tmp_directory, source):
    server = fake_web.start_server(
        make_search_results("cat and dog", 2)
        + make_search_results("cat", 2, first_seed=2, licence="by-nc")
        + make_search_results("cat", 3, first_seed=4)
    )
    files.write_bytes(tmp_directory / "val" / "a.png", encode_image(make_test_image(4, (120, 160)), "PNG"))
    directory = tmp_directory / "crawl"
    run_crawl(directory, ["cat", "dog"], source, exclude=tmp_directory / "val", licences=("commercial",))
    assert (
        sorted(row["tags"] for row in read_manifest_rows(directory)) == [["cat"]] * 2 + [["cat", "dog"]] * 2
    )
    assert (server.download_counts["/photos/0.jpg"], server.download_counts["/photos/2.jpg"]) == (1, 0)
    assert len(open_source(f"folder:{directory}").build_dataset({"dog": ("dog",), "cat": ("cat",)})) == 6
