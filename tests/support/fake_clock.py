"""A clock for asyncio that skips every wait during which no HTTP request is in flight.

Rate limits and backoffs then take no real time, while timeouts of requests still do.
"""

import asyncio
import contextlib
import selectors
import time

import aiohttp


class FakeClock:
    def __init__(self, monkeypatch):
        """Installs the clock in every event loop that `asyncio.run` creates."""
        self.skipped_seconds = 0.0
        self._in_flight_count = 0
        monkeypatch.setattr(asyncio.events, "new_event_loop", self._create_event_loop)
        for name in ("get", "request"):
            monkeypatch.setattr(
                aiohttp.ClientSession, name, self._track_requests(getattr(aiohttp.ClientSession, name))
            )

    def get_time(self):
        return time.monotonic() + self.skipped_seconds

    def _track_requests(self, send_request):
        @contextlib.asynccontextmanager
        async def send_tracked_request(*args, **kwargs):
            self._in_flight_count += 1
            try:
                async with send_request(*args, **kwargs) as response:
                    yield response
            finally:
                self._in_flight_count -= 1

        return send_tracked_request

    def _create_event_loop(self):
        clock = self

        class SkippingSelector(selectors.DefaultSelector):
            def select(self, timeout=None):
                if not timeout or clock._in_flight_count:
                    return super().select(timeout)
                if not (events := super().select(0)):
                    clock.skipped_seconds += timeout
                return events

        loop = asyncio.SelectorEventLoop(SkippingSelector())
        loop.time = self.get_time
        return loop
