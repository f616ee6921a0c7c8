import socket

import pytest
from aiohttp import web

from data_prep.crawl.downloader import has_opt_out_directive
from tests.support import fake_downloads
from tests.support.fake_downloads import (
    FakeSearchResult,
    encode_image,
    make_response_handler,
    make_search_results,
    make_test_image,
)
from tests.support.fake_proxy import start_fake_proxy
from tests.support.fake_web import list_bodies, read_manifest_rows, read_stored_images, run_crawl


def test_download_is_retried_after_requested_delay(fake_web, tmp_directory):
    bodies = [encode_image(make_test_image(seed)) for seed in range(2)]
    handlers = [make_response_handler(429, Retry_After="8"), fake_downloads.make_truncated_handler(bodies[1])]
    server = fake_web.start_server(
        FakeSearchResult("cat", fake_downloads.make_fail_once_handler(handler, body))
        for handler, body in zip(handlers, bodies, strict=True)
    )
    server.scripted_responses = [web.json_response({"stat": "fail", "code": 105, "message": "Unavailable"})]
    start_time = fake_web.clock.get_time()
    run_crawl(tmp_directory, sources="flickr", per_class=2)
    assert read_stored_images(tmp_directory) == sorted(bodies)
    assert fake_web.clock.get_time() - start_time >= 8


def test_each_failing_url_is_rejected_independently(fake_web, tmp_directory):
    failures = fake_downloads.make_failing_results("cat", 50)
    placeholders = [FakeSearchResult("cat", encode_image(make_test_image(10**6))) for _ in range(5)]
    valid_results = [
        FakeSearchResult("cat", encode_image(make_test_image(1)), "/no extension/é", " {}/no extension/é "),
        FakeSearchResult("cat", encode_image(make_test_image(2)), "/a,b%.jpg", "{}/a%2Cb%.jpg"),
        FakeSearchResult("redirect target", encode_image(make_test_image(3), "PNG"), "/moved"),
    ]
    redirect = FakeSearchResult("cat", make_response_handler(301, Location="/moved"))
    near_duplicate = FakeSearchResult("cat", encode_image(make_test_image(1, (90, 120))[:, ::-1], quality=50))
    server = fake_web.start_server(
        [*valid_results, redirect, *(result for _, result in failures), *placeholders, near_duplicate]
    )
    summary = run_crawl(tmp_directory, deadline=0.7, max_megabytes=0.3, connections=1, megabits=0)["cat"]
    assert read_stored_images(tmp_directory) == list_bodies(valid_results)
    assert len(read_manifest_rows(tmp_directory)) == 3
    assert set(summary["left_out"]) == {reason for reason, _ in failures} | {"duplicate"}
    assert "/a%2Cb%25.jpg" in server.file_requests
    assert not server.violations


@pytest.mark.parametrize("uses_proxy", [False, True])
def test_download_reaches_no_private_address_except_configured_source(
    fake_web, tmp_directory, monkeypatch, uses_proxy
):
    other_server = fake_web.start_server(make_search_results("cat", 1), services=())
    private_url = other_server.url + other_server.results[0].path
    server = fake_web.start_server(make_search_results("cat", 3, first_seed=1))
    server.add_results(
        [
            FakeSearchResult("cat", url=private_url),
            FakeSearchResult("cat", make_response_handler(302, Location=private_url)),
            FakeSearchResult("cat", url=f"http://localhost:{server.port}/photos/0.jpg"),
            FakeSearchResult("cat", url=f"http://2130706433:{server.port}/photos/0.jpg"),
        ]
    )
    with start_fake_proxy() as proxy:
        if uses_proxy:
            monkeypatch.setenv("HTTP_PROXY", proxy.url)
        summary = run_crawl(tmp_directory)["cat"]
    assert read_stored_images(tmp_directory) == list_bodies(server.results[:3])
    assert summary["left_out"]["private address"] >= 3
    assert not other_server.file_requests
    assert server.download_counts["/photos/0.jpg"] == 1
    assert len(proxy.requests) == (len(server.search_calls) + len(server.file_requests) if uses_proxy else 0)


def test_download_through_proxy_checks_resolved_address(fake_web, tmp_directory, monkeypatch):
    addresses = {"public.test": "93.184.215.14", "private.test": "10.0.0.1", "127.0.0.1": "127.0.0.1"}

    def resolve_host(host, port, *_, **__):
        if host not in addresses:
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (addresses[host], port or 0))]

    server = fake_web.start_server(make_search_results("cat", 5))
    hosts = ["public.test", "unresolved.test", "private.test", "intranet", "wiki.internal"]
    for host, result in zip(hosts, server.results, strict=True):
        result.url = f"http://{host}:{server.port}{result.path}"
    monkeypatch.setattr(socket, "getaddrinfo", resolve_host)
    with start_fake_proxy() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        assert run_crawl(tmp_directory)["cat"]["left_out"] == {"private address": 3}
    assert read_stored_images(tmp_directory) == list_bodies(server.results[:2])


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        (["noai"], True),
        (["all", "NoIndex"], True),
        (["webseg: noimageai"], True),
        (["max-snippet: 2, noai"], True),
        ([], False),
        (["nofollow"], False),
        (["otherbot: nofollow, noindex"], False),
        (["max-image-preview: none"], False),
    ],
)
def test_has_opt_out_directive(headers, expected):
    assert has_opt_out_directive(headers) == expected
