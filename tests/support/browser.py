"""Headless Chromium, from PATH."""

import contextlib
import os
import shutil

import pytest
from playwright import sync_api

TIMEOUT_MS = 180_000
# Only loopback resolves, so the browser contacts no other host.
_FLAGS = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]

requires_chromium = pytest.mark.skipif(
    not (shutil.which("chromium") or os.environ.get("CI")), reason="chromium is not on PATH: make chromium"
)


@contextlib.contextmanager
def open_page():
    """Yields a Playwright page, and then fails if a script has raised an exception."""
    sync_api.expect.set_options(timeout=TIMEOUT_MS)
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_FLAGS)
        page = browser.new_page()
        page.set_default_timeout(TIMEOUT_MS)
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        yield page
        browser.close()
    assert errors == []
