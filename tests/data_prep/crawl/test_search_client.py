import json
import pathlib

import pytest
from aiohttp import web

from data_prep.crawl.errors import SourceUnavailableError
from tests.support import fake_search_server
from tests.support.fake_downloads import (
    make_search_results,
)
from tests.support.fake_web import (
    SERVICE_NAMES,
    list_bodies,
    read_manifest_rows,
    read_stored_images,
    run_crawl,
)
from webseg_jax.workflows.crawl import check_sources


@pytest.mark.parametrize(
    ("source", "image_count"), [("openverse", 22), ("commons", 52), ("flickr", 102), ("searxng", 102)]
)
def test_search_returns_top_results_of_several_pages_and_is_cached(
    fake_web, tmp_directory, source, image_count
):
    server = fake_web.start_server(
        make_search_results("a cat asleep", image_count + 5) + make_search_results("dog", 2, first_seed=200)
    )
    assert run_crawl(tmp_directory, sources=source, per_class=image_count)["cat"]["images"] == image_count
    assert read_stored_images(tmp_directory) == list_bodies(server.results[:image_count])
    assert len(server.file_requests) == image_count + 1  # And robots.txt.
    assert not server.violations
    row = read_manifest_rows(tmp_directory)[0]
    assert (row["query"], row["tags"], row["source"]) == ("cat", ["cat"], source)
    assert row["url"].startswith(f"{server.url}/photos/") and row["page"]
    assert (row["creator"], row["licence"]) == (("", "") if source == "searxng" else ("Ana", "by"))
    assert run_crawl(tmp_directory, sources=source, per_class=image_count)["cat"]["images"] == image_count
    assert (len(server.search_calls), len(server.file_requests)) == (2, image_count + 1)


@pytest.mark.parametrize("source", SERVICE_NAMES)
def test_search_with_too_few_results_warns(fake_web, tmp_directory, source, caplog):
    fake_web.start_server(make_search_results("cat", 3))
    summary = run_crawl(tmp_directory, ["cat", "dog"], source, per_class=5)
    assert (summary["cat"]["images"], summary["dog"]["images"]) == (3, 0)
    assert "cat: the sources have only 3 of 5" in caplog.text


def test_exceeded_quota_names_remedy_and_resumes(fake_web, tmp_directory):
    server = fake_web.start_server(make_search_results("cat", 45), daily_search_limit=2)
    message = r"openverse is out of quota until 2\d\d\d-.*OPENVERSE_CLIENT_ID.* 40 of 45 images are kept"
    with pytest.raises(SourceUnavailableError, match=message):
        run_crawl(tmp_directory, per_class=45)
    assert not server.violations  # The rate headers prevented a third call.
    with pytest.raises(SourceUnavailableError, match=message):
        run_crawl(tmp_directory, per_class=45)
    server.daily_search_limit = 10
    assert run_crawl(tmp_directory, per_class=45)["cat"]["images"] == 45
    assert [call["page"] for call in server.search_calls] == ["1", "2", "3", "3"]


@pytest.mark.parametrize(
    ("source", "responses", "message"),
    [
        ("openverse", [(401, {"detail": "page_size may not exceed 20"})], "HTTP 401, page_size"),
        ("openverse", [(400, {"detail": {"q": ["bad"]}})], "HTTP 400"),
        ("openverse", [(403, "<html>")], "free key"),
        ("openverse", [(500, {"detail": "error"})] * 3, "HTTP 500"),
        ("openverse", [(200, {"other": 1})], "unexpected response format"),
        ("commons", [(200, {"error": {"code": "badvalue", "info": "No."}})], "badvalue"),
        ("commons", [(403, "<html>")], "WEBSEG_CONTACT"),
        ("commons", [(429, "<html>")] * 3, "WEBSEG_CONTACT"),
        ("flickr", [(200, {"stat": "fail", "code": 3, "message": "No terms"})], "No terms"),
        ("flickr", [(403, "<html>")], "FLICKR_API_KEY"),
        ("searxng", [(403, "Forbidden")], "search.formats"),
        ("searxng", [(429, "Too Many Requests")] * 3, "server.limiter"),
        (
            "searxng",
            [(200, {"results": [], "unresponsive_engines": [["bing", "timeout"]]})] * 5,
            "failed: bing",
        ),
    ],
)
def test_failed_search_is_reported_and_not_cached(fake_web, tmp_directory, source, responses, message):
    server = fake_web.start_server(make_search_results("cat", 2))
    server.scripted_responses = [
        web.Response(status=status, text=body if isinstance(body, str) else json.dumps(body))
        for status, body in responses
    ]
    with pytest.raises(SourceUnavailableError, match=f"{source} .*{message}"):
        run_crawl(tmp_directory, sources=source, per_class=2)
    assert run_crawl(tmp_directory, sources=source, per_class=2)["cat"]["images"] == 2


def test_searxng_with_suspended_engine_returns_every_image(fake_web, tmp_directory):
    server = fake_web.start_server(
        make_search_results("cat", 4) + make_search_results("tree", 1, first_seed=4)
    )
    server.suspended_engines = ["duckduckgo images"]
    assert run_crawl(tmp_directory / "cat", sources="searxng")["cat"]["images"] == 4
    assert [call["pageno"] for call in server.search_calls] == ["1", "2"]
    # Here the first page is empty, so only another query can show that the other engines work.
    assert run_crawl(tmp_directory / "dog", "dog", "searxng")["dog"]["images"] == 0


def test_secrets_appear_in_no_file_or_message(fake_web, tmp_directory, monkeypatch):
    results = make_search_results(f"cat {fake_search_server.FLICKR_KEY}", 2)
    server = fake_web.start_server(
        results + make_search_results("sheep", 3, first_seed=2), daily_search_limit=0
    )
    fake_web.set_openverse_key()
    assert run_crawl(tmp_directory / "flickr", sources="flickr", per_class=2)["cat"]["images"] == 2
    results[0].text = results[1].text = "cat"
    assert run_crawl(tmp_directory / "openverse", per_class=2)["cat"]["images"] == 2
    searxng = f"searxng:{server.url.replace('//', '//me:a-password@')}"
    run_crawl(tmp_directory / "searxng", sources=searxng, per_class=2)
    content = b"".join(path.read_bytes() for path in pathlib.Path(tmp_directory).rglob("*") if path.is_file())
    for secret in (
        fake_search_server.FLICKR_KEY,
        fake_search_server.OPENVERSE_TOKEN,
        *fake_search_server.OPENVERSE_CREDENTIALS.values(),
        "a-password",
    ):
        assert secret.encode() not in content
    monkeypatch.setenv("FLICKR_API_KEY", "a-wrong-key-1234")
    assert check_sources(["flickr", "commons"]) == {
        "flickr": "flickr failed (Invalid key ...; check FLICKR_API_KEY)",
        "commons": "",
    }
