"""Runs crawl requests into a directory, for `webseg crawl` and for the recipes."""

import asyncio
import contextlib
import dataclasses
import pathlib
import sqlite3
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from etils import epath

from data_prep.crawl import mirror, outputs, summary
from data_prep.crawl.errors import IncompleteCrawlError
from data_prep.crawl.explicit_screening import ExplicitClassifier, ExplicitImageScreener
from data_prep.crawl.image_store import ImageStore, sanitize_directory_name
from data_prep.crawl.journal import JOURNAL_FILE, Journal
from data_prep.crawl.query_plan import CrawlRequest
from data_prep.crawl.scheduler import CrawlResult, DownloadScheduler
from data_prep.crawl.settings import CrawlSettings
from data_prep.crawl.sources import Source, list_equivalent_source_orders
from data_prep.crawl.sources.base import SearchService
from data_prep.datasets.class_names import ClassQueries, build_class_list
from data_prep.datasets.dataset import Dataset, Record
from data_prep.datasets.manifest import load_dataset
from data_prep.errors import UserError
from data_prep.execution import process_group
from data_prep.execution.progress import logger
from data_prep.imaging.perceptual_hash import NearDuplicateIndex
from data_prep.language.queries import list_negative_queries
from data_prep.storage import files, locks, ownership

CrawlSummary = dict[str, Any]  # See `summary.build_summary`.

_SCREENED_KEY = "screened"  # In the journal: whether every stored image has passed the explicit filter.
# In the journal, before a completion key. A crawl without it was completed with no search for negatives.
_ALLOWS_NEGATIVES_PREFIX = "allows negatives"
_NEGATIVE_REQUEST_NAME = "negative"
# The timeout of the search for negatives is about three times its duration at Commons' lowest rate limits.
_NEGATIVE_BASE_TIMEOUT_SECONDS = 120
_NEGATIVE_TIMEOUT_SECONDS_PER_IMAGE = 1.5


@dataclasses.dataclass(frozen=True)
class Crawler:
    """Downloads images from `sources` into `directory`.

    Near-duplicates of the images in `exclusion_index` are not selected. Images from search services that
    `is_explicit` flags are never stored; None disables that filter.
    """

    directory: epath.Path
    sources: Sequence[Source]
    settings: CrawlSettings
    exclusion_index: NearDuplicateIndex[str] = dataclasses.field(default_factory=NearDuplicateIndex)
    is_explicit: ExplicitClassifier | None = dataclasses.field(kw_only=True)
    timeout_seconds: float | None = dataclasses.field(default=None, kw_only=True)  # For all network requests.

    def crawl_classes(self, queries: ClassQueries, preview: bool = False) -> CrawlSummary:
        """Downloads the missing images of each class, even if the same crawl has completed before."""
        return self._run_requests(self._build_requests(queries), preview=preview)[1]

    def crawl_dataset(self, queries: ClassQueries) -> tuple[Dataset, CrawlSummary]:
        """Returns each class's images, tagged with it. A completed crawl is replayed without the network."""
        file_names, crawl_summary = self._run_on_main_process(self._build_requests(queries))
        records = (
            self._build_record(file_name, class_name)
            for class_name, class_file_names in zip(queries, file_names, strict=True)
            for file_name in class_file_names
        )
        return Dataset(build_class_list(queries), tuple(records)), crawl_summary

    def crawl_candidates(self, requests: Sequence[CrawlRequest]) -> list[list[Record]]:
        """Returns each request's images in rank order, with their captions if a directory source had any."""
        self._run_on_main_process(requests)
        # The first run selects images in order of download completion, and its replay in rank order.
        file_names, _ = self._run_on_main_process(requests)
        captions = {record.name: record.caption for record in load_dataset(self.directory).records}
        return [
            [self._build_record(name, request.name).replace(caption=captions.get(name)) for name in names]
            for request, names in zip(requests, file_names, strict=True)
        ]

    def crawl_negatives(
        self, queries: ClassQueries, all_queries: ClassQueries, directory: epath.Path, image_count: int
    ) -> list[Record]:
        """Downloads up to `image_count` images that probably show no class of `all_queries` into `directory`.

        It searches only the first source, and only after `crawl_dataset(queries)` has completed. The records
        have no tags. A failure logs one warning, and the next call resumes.
        """

        def crawl_files() -> Sequence[str]:
            try:
                if (plan := self._plan_negative_search(queries, all_queries)) is None:
                    return []
                source, phrases = plan
                request = CrawlRequest(
                    _NEGATIVE_REQUEST_NAME,
                    phrases,
                    image_count,
                    allow_shortfall=True,
                    is_first_page_only=True,
                )
                timeout = _NEGATIVE_BASE_TIMEOUT_SECONDS + _NEGATIVE_TIMEOUT_SECONDS_PER_IMAGE * image_count
                crawler = dataclasses.replace(
                    self, directory=directory, sources=[source], timeout_seconds=timeout
                )
                (result,), _ = crawler._run_requests([request], is_for_training=True)
            except IncompleteCrawlError as error:
                logger.warning(
                    f"negatives: continuing with {len(error.file_names)} of {image_count} web images, "
                    f"because {error.cause}; the same command searches for the others"
                )
                return error.file_names
            except UserError as error:
                logger.warning(f"negatives: continuing without web images, because {error}")
                return []
            return list(result.query_by_file)

        return [
            Record(name, files.Blob(str(directory / name)), is_web_image=True)
            for name in process_group.run_on_main_process(crawl_files)
        ]

    def _plan_negative_search(
        self, queries: ClassQueries, all_queries: ClassQueries
    ) -> tuple[Source, tuple[str, ...]] | None:
        """Returns the source and the phrases, or None if the crawl of `queries` allows no such search.

        The phrases are cached, so that a rerun needs no WordNet.
        """
        requests = self._build_requests(queries)
        with (
            self._open_local_directory(wait=True) as directory,
            contextlib.closing(Journal(pathlib.Path(directory))) as journal,
        ):
            sources = self._find_completed_source_order(requests, journal)
            if not sources or not journal.get_value(
                f"{_ALLOWS_NEGATIVES_PREFIX} {self._build_completion_key(requests, sources)}"
            ):
                return None
            key = f"negative phrases {files.hash_json(list(all_queries.items()))}"
            if journal.get_value(key) is None:
                journal.set_value(key, list_negative_queries(all_queries))
            return sources[0], tuple(journal.get_value(key))

    def _build_requests(self, queries: ClassQueries) -> list[CrawlRequest]:
        has_service = any(isinstance(source, SearchService) for source in self.sources)
        return [
            CrawlRequest(
                name,
                phrases,
                image_count=self.settings.per_class,
                expand_queries=self.settings.expand and has_service,
                required_terms=(name,),
            )
            for name, phrases in queries.items()
        ]

    def _build_record(self, file_name: str, class_name: str) -> Record:
        return Record(
            file_name, files.Blob(str(self.directory / file_name)), (class_name,), is_web_image=True
        )

    def _run_on_main_process(self, requests: Sequence[CrawlRequest]) -> tuple[list[list[str]], CrawlSummary]:
        """Returns the file names of each request, on every process."""

        def crawl_files() -> tuple[list[list[str]], CrawlSummary]:
            results, crawl_summary = self._run_requests(requests, is_for_training=True)
            return [list(result.query_by_file) for result in results], crawl_summary

        return process_group.run_on_main_process(crawl_files)

    def _run_requests(
        self, requests: Sequence[CrawlRequest], preview: bool = False, is_for_training: bool = False
    ) -> tuple[list[CrawlResult], CrawlSummary]:
        """A training run waits for the lock, because the points of a sweep share a crawl."""
        with self._open_local_directory(wait=is_for_training) as local_directory:
            coroutine = self._crawl_into(local_directory, requests, preview, is_for_training)
            if not _has_running_event_loop():
                return asyncio.run(coroutine)
            with ThreadPoolExecutor(1) as executor:  # A notebook runs its own event loop in this thread.
                return executor.submit(asyncio.run, coroutine).result()

    @contextlib.contextmanager
    def _open_local_directory(self, wait: bool) -> Iterator[epath.Path]:
        ownership.claim_output_directory(self.directory, ownership.OutputKind.CRAWL)
        with (
            locks.lock_directory(self.directory, wait=wait),
            mirror.open_local_mirror(self.directory) as local_directory,
        ):
            yield local_directory

    async def _crawl_into(
        self, directory: epath.Path, requests: Sequence[CrawlRequest], preview: bool, is_for_training: bool
    ) -> tuple[list[CrawlResult], CrawlSummary]:
        async with contextlib.AsyncExitStack() as stack:
            journal = stack.enter_context(contextlib.closing(Journal(pathlib.Path(directory))))
            store = ImageStore(pathlib.Path(directory), journal)
            completed_sources = self._find_completed_source_order(requests, journal)
            sources = completed_sources or self.sources
            try:
                scheduler = DownloadScheduler(
                    requests,
                    sources,
                    settings=self.settings,
                    journal=journal,
                    store=store,
                    exclusion_index=self.exclusion_index,
                    screener=await self._create_screener(
                        journal, store, is_completed=bool(completed_sources)
                    ),
                    is_online=not (is_for_training and completed_sources),  # Keeps the training set fixed.
                )
                stack.push_async_callback(scheduler.close)
                results = await scheduler.run_requests(self.timeout_seconds)
                _save_selection(results, journal, store, keeps_previous=preview)
            except sqlite3.Error as error:
                raise UserError(
                    f"cannot write {directory / JOURNAL_FILE} ({error}); free some disk space"
                ) from error
            outputs.write_dataset(directory, journal, store)
            summary.check_results(results, sources)
            if not completed_sources:
                files.sync_directory(directory)
                completion_key = self._build_completion_key(requests, sources)
                journal.set_value(f"{_ALLOWS_NEGATIVES_PREFIX} {completion_key}", True)
                journal.set_value(completion_key, True)
            crawl_summary = await summary.build_summary(results, sources, journal)
            if preview:
                outputs.write_preview(directory, results, crawl_summary, journal)
            return results, crawl_summary

    def _build_completion_key(self, requests: Sequence[CrawlRequest], sources: Sequence[Source]) -> str:
        """The key is stored in journals, so its derivation must never change."""
        identifiers = [source.identifier for source in sources]
        serialized_requests = f"[{', '.join(request.serialize() for request in requests)}]"
        return f"ended {files.hash_json(identifiers, serialized_requests, self.settings.licences)}"

    def _find_completed_source_order(
        self, requests: Sequence[CrawlRequest], journal: Journal
    ) -> Sequence[Source] | None:
        """Returns the sources in the order in which they completed `requests`, or None if they have not."""
        for sources in list_equivalent_source_orders(self.sources):
            if journal.get_value(self._build_completion_key(requests, sources)):
                return sources
        return None

    async def _create_screener(
        self, journal: Journal, store: ImageStore, is_completed: bool
    ) -> ExplicitImageScreener | None:
        """Also screens the stored images, if an earlier run stored any without the filter."""
        if self.is_explicit is None:
            journal.set_value(_SCREENED_KEY, False)
            return None
        screener = ExplicitImageScreener(self.is_explicit)
        is_screened = journal.get_value(_SCREENED_KEY)
        # A crawl that was completed before the filter existed has no such key, and stays unchanged.
        if is_screened is False or (is_screened is None and not is_completed):
            await screener.remove_explicit_images(journal, store)
            journal.set_value(_SCREENED_KEY, True)
        return screener


def _save_selection(
    results: Sequence[CrawlResult], journal: Journal, store: ImageStore, keeps_previous: bool
) -> None:
    """Also selects each file that the user has moved, for the class of its new directory."""
    request_names = [result.request.name for result in results]
    class_by_directory = {
        sanitize_directory_name(n): n for n in (*journal.list_request_names(), *request_names)
    }
    results_by_class = {r.request.name: r for r in results if not r.request.allow_shortfall}
    rows = []
    for file_name in store.register_moved_files():
        directory_name = file_name.partition("/")[0]
        class_name = class_by_directory.get(sanitize_directory_name(directory_name), directory_name)
        rows.append((class_name, file_name, class_name))
        if class_name in results_by_class:
            results_by_class[class_name].query_by_file.setdefault(file_name, class_name)
    rows += [(result.request.name, *item) for result in results for item in result.query_by_file.items()]
    journal.replace_selection(rows, replaced_names=() if keeps_previous else request_names)


def _has_running_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
