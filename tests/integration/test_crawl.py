"""`webseg crawl` in subprocesses that are killed, and with the real explicit-image model."""

import pathlib
import signal
import subprocess
import sys
import time

import cv2
import numpy as np
import pytest

import webseg_jax
from data_prep.errors import UserError
from tests.support.fake_downloads import (
    FakeSearchResult,
    encode_image,
    make_failing_results,
    make_search_results,
)
from tests.support.fake_web import (
    TEST_SETTINGS,
    FakeWeb,
    list_bodies,
    read_manifest_rows,
    read_stored_images,
    run_crawl,
)


@pytest.fixture
def fake_web(monkeypatch):
    with FakeWeb(monkeypatch) as web:
        yield web


def start_crawl_process(directory, setup_code="", **settings):
    call = f"webseg_jax.crawl('cat', {str(directory)!r}, 'flickr', **{TEST_SETTINGS | settings})"
    code = f"import os, webseg_jax\n{setup_code}\n{call}"
    return subprocess.Popen([sys.executable, "-c", code], cwd=pathlib.Path(__file__).parents[2])


@pytest.mark.parametrize(
    ("method", "expected_download_count"),
    [("journal.Journal.record_outcome", 2), ("image_store.ImageStore._commit_staged_file", 1)],
)
def test_staged_file_is_kept_only_if_journal_has_it(fake_web, tmp_directory, method, expected_download_count):
    (result,) = make_search_results("cat", 1)
    server = fake_web.start_server([result])
    setup_code = (
        "from data_prep.crawl import image_store, journal\n"
        f"{method} = lambda *_: os.kill(os.getpid(), {signal.SIGKILL:d})"
    )
    assert start_crawl_process(tmp_directory, setup_code, per_class=1).wait() == -signal.SIGKILL
    assert (read_stored_images(tmp_directory), read_stored_images(tmp_directory, "cat")) == (
        [result.body],
        [],
    )
    run_crawl(tmp_directory, sources="flickr", per_class=1)
    assert read_stored_images(tmp_directory) == read_stored_images(tmp_directory, "cat") == [result.body]
    assert server.download_counts[result.path] == expected_download_count


@pytest.mark.parametrize("result_count", [400, pytest.param(2000, marks=pytest.mark.slow)])
def test_crawl_with_failures_resumes_after_kills_without_repeating_downloads(
    fake_web, tmp_directory, result_count
):
    valid_results = make_search_results("cat", result_count * 4 // 5)
    seeds = range(result_count, result_count + result_count // 80)
    results = valid_results + [result for seed in seeds for _, result in make_failing_results("cat", seed)]
    assert len(results) == result_count
    np.random.default_rng(0).shuffle(results)
    server = fake_web.start_server(
        results, latency_seconds=0.01, max_connections=16, max_requests_per_second=500
    )
    settings = {"per_class": result_count, "connections": 16, "rate": 400, "megabits": 0}
    settings |= {"deadline": 1, "max_megabytes": 1}
    completed_downloads = set()
    for kill_count in (result_count // 5, result_count // 2):
        process = start_crawl_process(tmp_directory, **settings)
        while len(server.download_counts) < kill_count:
            assert process.poll() is None
            time.sleep(0.01)
        with pytest.raises(UserError, match="another run is using"):
            run_crawl(tmp_directory)
        process.kill()
        process.wait()
        stored_images = set(read_stored_images(tmp_directory, "cat"))
        completed_downloads |= {
            (result.path, server.download_counts[result.path])
            for result in valid_results
            if result.body in stored_images
        }
    run_crawl(tmp_directory, sources="flickr", **settings)
    assert read_stored_images(tmp_directory) == list_bodies(valid_results)
    assert len(read_manifest_rows(tmp_directory)) == len(valid_results)
    assert len(completed_downloads) > result_count // 4
    assert all(server.download_counts[path] == count for path, count in completed_downloads)
    assert not server.violations


def test_crawl_rejects_images_that_match_explicit_prompts(tmp_directory, monkeypatch, single_device):
    """A harmless prompt takes the place of the built-in ones."""
    checkerboard = np.kron(np.indices((8, 8)).sum(0) % 2, np.full((30, 30), 255)).astype(np.uint8)
    circle = cv2.circle(np.full((200, 300, 3), 255, np.uint8), (150, 100), 70, (255, 0, 0), cv2.FILLED)
    results = [FakeSearchResult("shape", encode_image(image)) for image in (checkerboard, circle)]
    with FakeWeb(monkeypatch) as fake_web:
        fake_web.start_server(results)
        summary = webseg_jax.crawl(
            "shape",
            tmp_directory,
            preview=True,
            expand=False,
            explicit_prompts=("a black and white checkerboard pattern",),
        )
    assert summary["classes"]["shape"]["left_out"] == {"explicit content": 1}
    assert read_stored_images(tmp_directory) == [results[1].body]
