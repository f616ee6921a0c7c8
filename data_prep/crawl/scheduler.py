"""Fills crawl requests from the sources, concurrently.

A run first replays the cached result pages against the journal, so its selection is a function of the
requests and settings. It then uses the network only for the images that are still missing, and tries the
cheapest option first: cached hits, then searches for each class's phrases, then searches for their
expansions, and last the hosts that were too slow.
"""

import asyncio
import collections
import dataclasses
import re
import threading
from collections.abc import AsyncIterator, Awaitable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from data_prep.crawl import estimate, licences, query_plan
from data_prep.crawl.downloader import Downloader
from data_prep.crawl.errors import (
    DownloadTimeoutError,
    PermanentDownloadError,
    RetryableError,
    SlowHostError,
    SourceUnavailableError,
)
from data_prep.crawl.explicit_screening import EXPLICIT_REASON, ExplicitImageScreener
from data_prep.crawl.image_processing import process_downloaded_image
from data_prep.crawl.image_store import ImageStore
from data_prep.crawl.journal import DownloadOutcome, Journal
from data_prep.crawl.query_plan import CrawlRequest, QueryHit
from data_prep.crawl.search_client import SearchClient
from data_prep.crawl.settings import CrawlSettings
from data_prep.crawl.sources import DirectorySource, Source
from data_prep.crawl.sources.base import SearchHit, SearchService
from data_prep.errors import UserError
from data_prep.execution.parallel import get_cpu_count
from data_prep.execution.progress import create_progress_bar
from data_prep.imaging.perceptual_hash import NearDuplicateIndex
from data_prep.storage import files

_CONCURRENT_REQUEST_COUNT = 16
_OUTAGE_FAILURE_COUNT = 50  # This many consecutive retryable failures are an outage, not dead links.
_LICENCE_REASON = "licence not allowed"
_DEFERRED = DownloadOutcome(rejection_reason="slow host", is_retryable=True)


@dataclasses.dataclass
class CrawlResult:
    """The images that were selected for one request, and why others were not."""

    request: CrawlRequest
    query_by_file: dict[str, str] = dataclasses.field(default_factory=dict)
    rejection_counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    retryable_count: int = 0  # Rejections that a later run will retry.
    errors_by_source: dict[str, SourceUnavailableError] = dataclasses.field(default_factory=dict)
    in_flight_count: int = 0
    visited_url_hashes: set[int] = dataclasses.field(default_factory=set)

    @property
    def missing_count(self) -> int:
        return max(self.request.image_count - len(self.query_by_file), 0)


@dataclasses.dataclass(frozen=True)
class _Pass:
    """What one iteration over the hits of all requests may do."""

    is_selection_only: bool = False  # Accept only the files that the previous run selected.
    can_download: bool = False
    can_search: bool = False
    can_defer: bool = True  # Skip slow hosts.


@dataclasses.dataclass
class _SourceState:
    source: Source
    client: SearchClient | DirectorySource
    in_flight_count: int = 0
    failure_reasons: list[str] = dataclasses.field(default_factory=list)  # Since the last completed download.
    completion_event: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)

    async def wait_for_download(self) -> None:
        self.completion_event.clear()
        await self.completion_event.wait()

    async def check_outage(self) -> None:
        """Waits for the downloads in flight before it reports an outage, because failures finish first."""
        while len(self.failure_reasons) >= _OUTAGE_FAILURE_COUNT:
            if not self.in_flight_count:
                reason = collections.Counter(self.failure_reasons).most_common(1)[0][0]
                raise SourceUnavailableError(
                    f"downloads of {self.source.name}'s results fail ({reason}); "
                    "retry later, or add another --source"
                )
            await self.wait_for_download()


def _normalize_url(url: str) -> str:
    """Returns the journal key of `url`, which omits tracking parameters."""
    return re.sub(r"[?&]utm_\w+=[^&#]*", "", url.strip()).encode(errors="replace").decode()


class DownloadScheduler:
    """Runs `requests` once. Unless `is_online`, it selects only images that are stored already."""

    def __init__(
        self,
        requests: Sequence[CrawlRequest],
        sources: Sequence[Source],
        *,
        settings: CrawlSettings,
        journal: Journal,
        store: ImageStore,
        exclusion_index: NearDuplicateIndex[str],
        screener: ExplicitImageScreener | None,
        is_online: bool,
    ) -> None:
        self._results = [CrawlResult(request) for request in requests]
        self._settings = settings
        self._journal = journal
        self._store = store
        self._exclusion_index = exclusion_index
        self._screener = screener
        self._is_online = is_online
        self._licences = licences.resolve_allowed_licences(settings.licences)
        self._services = [source for source in sources if isinstance(source, SearchService)]
        class_queries = query_plan.list_class_queries(requests)
        self._source_states = [
            _SourceState(source, source)
            if isinstance(source, DirectorySource)
            else _SourceState(source, SearchClient(source, settings, journal, class_queries))
            for source in {source.identifier: source for source in sources}.values()
        ]
        trusted_addresses = {service.trusted_address for service in self._services if service.trusted_address}
        self._downloader = Downloader(settings, journal, trusted_addresses)
        self._decode_executor = ThreadPoolExecutor(get_cpu_count())
        self._downloads_by_url: dict[str, asyncio.Future[DownloadOutcome]] = {}
        self._failed_url_hashes: set[int] = set()  # Retryable failures of this run.
        self._active_request_count = 0
        self._has_deferred_downloads = False
        self._progress_bar = create_progress_bar("crawling", sum(r.image_count for r in requests))

    async def close(self) -> None:
        self._progress_bar.close()
        self._decode_executor.shutdown(cancel_futures=True)
        await self._downloader.close()
        for state in self._source_states:
            if isinstance(state.client, SearchClient):
                await state.client.close()

    async def run_requests(self, timeout_seconds: float | None = None) -> list[CrawlResult]:
        """After `timeout_seconds` online, each incomplete result has an error for the first source."""
        await self._run_pass(_Pass(is_selection_only=True))
        await self._run_pass(_Pass())
        if not self._is_online:
            return self._results
        missing_counts = [result.missing_count for result in self._results if result.missing_count]
        estimate.log_crawl_estimate(missing_counts, self._services, self._settings)
        if timeout_seconds is None:
            await self._download_missing_images()
        elif not await _complete_within(self._download_missing_images(), timeout_seconds):
            self._deselect_removed_files()
            error = SourceUnavailableError(f"the crawl exceeded its timeout of {timeout_seconds:g} seconds")
            for result in self._results:
                if result.missing_count:
                    result.errors_by_source[self._source_states[0].source.identifier] = error
        return self._results

    async def _download_missing_images(self) -> None:
        while True:
            await self._run_pass(_Pass(can_download=True))
            await self._run_pass(_Pass(can_download=True, can_search=True))
            if self._has_deferred_downloads:
                for state in self._source_states:
                    state.failure_reasons.clear()
                for result in self._results:
                    if result.missing_count:
                        result.errors_by_source.clear()
                await self._run_pass(_Pass(can_download=True, can_search=True, can_defer=False))
            if not self._deselect_removed_files():
                return

    def _deselect_removed_files(self) -> bool:
        """A placeholder is detected only after several copies, when the first may have been selected."""
        removed = [
            (r, name) for r in self._results for name in r.query_by_file if not self._store.has_file(name)
        ]
        for result, file_name in removed:
            del result.query_by_file[file_name]
        return bool(removed)

    async def _run_pass(self, current_pass: _Pass) -> None:
        """Tries all requests' phrases before any expansion, so that a small quota covers every class."""

        async def fill_requests(pending_results: Iterator[CrawlResult], uses_expansions: bool) -> None:
            self._active_request_count += 1
            for result in pending_results:
                for state in self._source_states:
                    if result.missing_count:
                        await self._fill_request(result, state, current_pass, uses_expansions)
            self._active_request_count -= 1

        for uses_expansions in (False, True):
            pending_results = iter(self._results)
            try:
                async with asyncio.TaskGroup() as task_group:
                    for _ in range(_CONCURRENT_REQUEST_COUNT):
                        task_group.create_task(fill_requests(pending_results, uses_expansions))
            except ExceptionGroup as error_group:
                error: BaseException = error_group
                while isinstance(error, ExceptionGroup):
                    error = error.exceptions[0]
                raise error from None

    async def _iterate_hits(
        self, request: CrawlRequest, state: _SourceState, current_pass: _Pass, uses_expansions: bool
    ) -> AsyncIterator[QueryHit]:
        phrases: Sequence[str] = request.phrases
        if uses_expansions:
            if isinstance(state.source, DirectorySource):
                return
            phrases = await query_plan.get_expansions(request, self._journal, current_pass.can_search) or ()
        async for query_hit in query_plan.iterate_search_hits(
            state.client,
            phrases,
            request,
            can_search=current_pass.can_search,
            requires_every_phrase=self._is_online and not current_pass.can_search and not uses_expansions,
        ):
            yield query_hit

    async def _fill_request(
        self, result: CrawlResult, state: _SourceState, current_pass: _Pass, uses_expansions: bool
    ) -> None:
        """Takes hits from one source. It never has more downloads in flight than images are missing."""
        selected_files = None
        if current_pass.is_selection_only:
            selected_files = self._journal.get_selected_files(result.request.name)
            # The journal stores one selection per name, and the requests for sentences share their names.
            if not selected_files or result.request.allow_shortfall:
                return
        hits = self._iterate_hits(result.request, state, current_pass, uses_expansions)
        async with asyncio.TaskGroup() as task_group:
            while result.missing_count:
                # Each request has its own share of the concurrency, so a slow host cannot occupy all of it.
                concurrency_share = max(self._settings.concurrency // self._active_request_count, 1)
                if result.in_flight_count >= min(result.missing_count, concurrency_share):
                    await state.wait_for_download()
                    continue
                try:
                    await state.check_outage()
                    query, hit = await anext(hits)
                except StopAsyncIteration:
                    break
                except SourceUnavailableError as error:
                    if current_pass.can_search:
                        result.errors_by_source[state.source.identifier] = error
                    break
                url = _normalize_url(hit.url)
                if hash(url) in result.visited_url_hashes:
                    continue
                outcome = self._get_known_outcome(url, hit)
                if outcome is None or (outcome.is_retryable and hash(url) not in self._failed_url_hashes):
                    if not current_pass.can_download:
                        continue
                    result.in_flight_count += 1
                    state.in_flight_count += 1
                    task_group.create_task(
                        self._download_hit(result, state, (query, hit), current_pass, is_retry=bool(outcome))
                    )
                elif selected_files and outcome.file_name and outcome.file_name not in selected_files:
                    continue
                else:
                    self._apply_outcome(result, query, outcome)
                result.visited_url_hashes.add(hash(url))

    def _get_known_outcome(self, url: str, hit: SearchHit) -> DownloadOutcome | None:
        if self._licences and hit.licence not in self._licences:
            return DownloadOutcome(rejection_reason=_LICENCE_REASON)
        outcome = self._journal.get_outcome(url)
        if outcome and outcome.rejection_reason == EXPLICIT_REASON and not self._screener:
            return None
        return outcome

    async def _download_hit(
        self,
        result: CrawlResult,
        state: _SourceState,
        query_hit: QueryHit,
        current_pass: _Pass,
        is_retry: bool,
    ) -> None:
        query, hit = query_hit
        url = _normalize_url(hit.url)
        try:
            if url not in self._downloads_by_url:  # Two requests may need the same URL at the same time.
                download = self._fetch_and_store(url, hit, result.request.name, current_pass.can_defer)
                self._downloads_by_url[url] = asyncio.ensure_future(download)
            outcome = await self._downloads_by_url[url]
        finally:
            self._downloads_by_url.pop(url, None)
            result.in_flight_count -= 1
            state.in_flight_count -= 1
            state.completion_event.set()
        if not outcome.is_retryable:
            state.failure_reasons.clear()
        elif not is_retry:  # Otherwise the failures of an earlier run could block the hits after them.
            state.failure_reasons.append(outcome.rejection_reason)
        if outcome is _DEFERRED:
            self._has_deferred_downloads = True
            result.visited_url_hashes.discard(hash(url))
        else:
            self._apply_outcome(result, query, outcome)

    async def _fetch_and_store(
        self, url: str, hit: SearchHit, class_name: str, can_defer: bool
    ) -> DownloadOutcome:
        is_local = hit.source == DirectorySource.name
        try:
            data = (
                _read_local_file(hit.url)
                if is_local
                else await self._downloader.fetch_image(hit.url, can_defer)
            )
            image = await asyncio.get_running_loop().run_in_executor(
                self._decode_executor, process_downloaded_image, data, self._settings
            )
            if (
                self._screener
                and not is_local
                and await self._screener.is_explicit(files.Blob("", data=image.data))
            ):
                raise PermanentDownloadError(EXPLICIT_REASON)
        except SlowHostError:
            return _DEFERRED
        except PermanentDownloadError as error:
            outcome = DownloadOutcome(rejection_reason=str(error))
        except (RetryableError, DownloadTimeoutError) as error:
            outcome = DownloadOutcome(rejection_reason=str(error), is_retryable=True)
            self._failed_url_hashes.add(hash(url))
        else:
            return self._store.add_image(url, hit, image, class_name)
        self._journal.record_outcome(url, outcome)
        return outcome

    def _apply_outcome(self, result: CrawlResult, query: str, outcome: DownloadOutcome) -> None:
        if reason := outcome.rejection_reason or self._find_rejection_reason(result, outcome.file_name):
            result.rejection_counts[reason] += 1
            result.retryable_count += outcome.is_retryable
        else:
            result.query_by_file[outcome.file_name] = query
            self._progress_bar.update()

    def _find_rejection_reason(self, result: CrawlResult, file_name: str) -> str:
        """Returns why a stored image cannot be selected for `result`, or "" if it can."""
        if file_name in result.query_by_file:
            return "duplicate"
        if not self._store.has_file(file_name):
            return "deleted by the user"
        image = self._journal.get_image(file_name)
        assert image
        # The file may have been stored for a near-duplicate hit with another licence.
        if self._licences and image.hit.licence not in self._licences:
            return _LICENCE_REASON
        if self._exclusion_index.find_duplicate(image.perceptual_hash):
            return "near-duplicate of an excluded image"
        return ""


async def _complete_within(awaitable: Awaitable[None], timeout_seconds: float) -> bool:
    """Returns False if `awaitable` was cancelled after `timeout_seconds`.

    The timer is a thread, so that it measures real time even if the event loop has a simulated clock.
    """
    task = asyncio.ensure_future(awaitable)
    timer = threading.Timer(timeout_seconds, asyncio.get_running_loop().call_soon_threadsafe, [task.cancel])
    timer.start()
    try:
        await task
    except asyncio.CancelledError:
        if (caller := asyncio.current_task()) and caller.cancelling():
            raise
        return False
    finally:
        timer.cancel()
        timer.join()
    return True


def _read_local_file(path: str) -> bytes:
    try:
        return files.Blob(path).read()
    except UserError as error:
        raise PermanentDownloadError(str(error)) from error
