from data_prep.crawl.sources import get_default_sources
from tests.support.fake_downloads import FakeSearchResult, make_search_results
from tests.support.fake_web import list_bodies, read_manifest_rows, read_stored_images, run_crawl


def test_openverse_respects_burst_limit_and_omits_sensitive_results(fake_web, tmp_directory):
    sensitive_results = make_search_results("cat", 1, first_seed=999, is_mature=True)
    server = fake_web.start_server(sensitive_results + make_search_results("cat", 45), searches_per_minute=2)
    run_crawl(tmp_directory)
    assert read_stored_images(tmp_directory) == list_bodies(server.results[1:])
    assert not server.violations


def test_openverse_with_key_comes_first_and_reaches_depth_limit_in_five_calls(fake_web, tmp_directory):
    # Commons returns the same URLs, so only the last result is downloaded from it.
    results = [FakeSearchResult("cat", url="{}/missing.jpg") for _ in range(239)] + make_search_results(
        "cat", 2
    )
    server = fake_web.start_server(results)
    assert get_default_sources() == ("commons", "openverse")
    fake_web.set_openverse_key()
    run_crawl(tmp_directory, sources=(), per_class=2)
    assert [call.get("page_size") for call in server.search_calls[:6]] == ["48"] * 5 + [None]
    assert sorted(row["source"] for row in read_manifest_rows(tmp_directory)) == ["commons", "openverse"]
    assert not server.violations


def test_openverse_reuses_anonymous_pages_after_key_is_set(fake_web, tmp_directory):
    server = fake_web.start_server(make_search_results("cat", 25))
    run_crawl(tmp_directory, per_class=2)
    fake_web.set_openverse_key()
    assert run_crawl(tmp_directory, per_class=20)["cat"]["images"] == 20
    assert len(server.search_calls) == 1
