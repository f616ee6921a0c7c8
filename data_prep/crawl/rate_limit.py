"""Limits on connections, request rate and bandwidth, and the backoff of each host."""

import asyncio
import collections
import contextlib
import time
from collections.abc import AsyncIterator

import aiohttp
from aiolimiter import AsyncLimiter

from data_prep.crawl.errors import RetryableError, SlowHostError
from data_prep.crawl.journal import Journal

BACKOFF_REASON = "host suspended by Retry-After or Crawl-delay"
_CHUNK_BYTES = 2**18
# A host is slow if it imposes a delay above this, or if each of its latest requests took longer.
_SLOW_HOST_SECONDS = 10.0
_SLOW_REQUEST_COUNT = 4


class RequestBudget:
    """Limits for one host, or shared by a group of hosts. A value of 0 disables that limit."""

    def __init__(self, max_connections: int, min_interval_seconds: float, max_megabits: float = 0) -> None:
        self.connections = asyncio.Semaphore(max_connections) if max_connections else contextlib.nullcontext()
        self.min_interval_seconds = 0.0
        self._request_limiter: AsyncLimiter | None = None
        self._byte_limiter: AsyncLimiter | None = None
        if max_megabits:
            self._byte_limiter = AsyncLimiter(_CHUNK_BYTES, _CHUNK_BYTES * 8 / (max_megabits * 1e6))
        self.increase_min_interval(min_interval_seconds)

    def increase_min_interval(self, seconds: float) -> None:
        if seconds > self.min_interval_seconds:
            self.min_interval_seconds = seconds
            self._request_limiter = AsyncLimiter(1, seconds)

    async def wait_for_interval(self) -> None:
        if self._request_limiter:
            await self._request_limiter.acquire()

    async def read_body(self, response: aiohttp.ClientResponse, max_bytes: int) -> bytes:
        """Reads the body within the bandwidth limit. Stops after the chunk that exceeds `max_bytes`."""
        chunks = []
        byte_count = 0
        async for chunk in response.content.iter_chunked(_CHUNK_BYTES):
            chunks.append(chunk)
            byte_count += len(chunk)
            if byte_count > max_bytes:
                break
            if self._byte_limiter:
                await self._byte_limiter.acquire(len(chunk))
        return b"".join(chunks)


class HostRateLimiter:
    """Admits the requests to one host. Its backoff affects no other host, even one with the same budget."""

    def __init__(
        self, host: str, budget: RequestBudget, journal: Journal, max_retry_after_seconds: float
    ) -> None:
        self.budget = budget
        self._journal = journal
        self._journal_key = f"pause {host}"
        self._max_retry_after_seconds = max_retry_after_seconds
        self._get_time = asyncio.get_running_loop().time
        self._backoff_end_time = self._get_time() + (journal.get_value(self._journal_key) or 0) - time.time()
        self._request_durations = collections.deque([0.0], maxlen=_SLOW_REQUEST_COUNT)

    def start_backoff(self, seconds: float) -> None:
        """Delays all requests. A delay that this run would wait for also applies after a restart."""
        if seconds:
            self._backoff_end_time = max(self._backoff_end_time, self._get_time() + seconds)
            if seconds <= self._max_retry_after_seconds:
                self._journal.set_value(self._journal_key, time.time() + seconds)

    @contextlib.asynccontextmanager
    async def acquire_request_slot(self, can_defer: bool = False) -> AsyncIterator[None]:
        """Waits until a request may start. A `RetryableError` in the block starts a backoff.

        Raises `RetryableError` if the wait would exceed `max_retry_after_seconds`. With `can_defer`, raises
        `SlowHostError` instead of waiting for a slow host.
        """
        while True:
            # A backoff is waited for without a connection, because other hosts may share the budget.
            if backoff_seconds := self._check_delay(can_defer):
                await asyncio.sleep(backoff_seconds)
            async with self.budget.connections:
                if self._check_delay(can_defer):
                    continue
                await self.budget.wait_for_interval()
                if self._check_delay(can_defer):
                    continue
                start_time = self._get_time()
                try:
                    yield
                except RetryableError as error:
                    self.start_backoff(error.retry_after_seconds)
                    raise
                finally:
                    self._request_durations.append(self._get_time() - start_time)
                return

    def _check_delay(self, can_defer: bool) -> float:
        """Returns the remaining backoff in seconds, or raises as `acquire_request_slot` describes."""
        backoff_seconds = max(self._backoff_end_time - self._get_time(), 0)
        delay_seconds = backoff_seconds + self.budget.min_interval_seconds
        if delay_seconds > self._max_retry_after_seconds:
            raise RetryableError(BACKOFF_REASON, delay_seconds)
        if can_defer and max(delay_seconds, min(self._request_durations)) > _SLOW_HOST_SECONDS:
            raise SlowHostError("slow host")
        return backoff_seconds
