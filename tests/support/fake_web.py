"""Points every search service at a fake server, and helps to run and inspect crawls."""

import contextlib
import json
import os
import pathlib

from tests.support.fake_clock import FakeClock
from tests.support.fake_search_server import FLICKR_KEY, OPENVERSE_CREDENTIALS, FakeSearchServer
from webseg_jax.workflows.crawl import crawl

SERVICE_NAMES = ("openverse", "commons", "flickr", "searxng")
# Settings that need neither WordNet nor model weights.
TEST_SETTINGS = {"expand": False, "explicit_filter": False}


class FakeWeb(contextlib.ExitStack):
    """An environment with no key, contact address or proxy, and a `FakeClock`."""

    def __init__(self, monkeypatch):
        super().__init__()
        self._monkeypatch = monkeypatch
        self.clock = FakeClock(monkeypatch)
        for name in list(os.environ):
            if name.lower().endswith("_proxy") or name.startswith(("OPENVERSE_", "WEBSEG_CONTACT")):
                monkeypatch.delenv(name)
        monkeypatch.setenv("FLICKR_API_KEY", FLICKR_KEY)

    def start_server(self, results=(), services=SERVICE_NAMES, **options):
        """Starts a `FakeSearchServer`, and makes it the endpoint of `services`."""
        server = self.enter_context(FakeSearchServer(results, **{"clock": self.clock} | options))
        for name in services:
            self._monkeypatch.setenv(f"WEBSEG_{name.upper()}_URL", server.url)
        return server

    def set_openverse_key(self):
        for name, value in OPENVERSE_CREDENTIALS.items():
            self._monkeypatch.setenv(f"OPENVERSE_{name.upper()}", value)


def run_crawl(directory, classes="cat", sources="openverse", **settings):
    """Returns the summary of each class. `sources=()` selects the default sources."""
    return crawl(classes, directory, sources, **TEST_SETTINGS | settings)["classes"]


def read_manifest_rows(directory):
    return [json.loads(line) for line in pathlib.Path(directory, "manifest.jsonl").read_text().splitlines()]


def read_stored_images(directory, subdirectory="*"):
    """Returns the sorted contents of the image files. `*` includes the staging directory."""
    return sorted(path.read_bytes() for path in pathlib.Path(directory).glob(f"{subdirectory}/*"))


def list_bodies(results):
    return sorted(result.body for result in results)
