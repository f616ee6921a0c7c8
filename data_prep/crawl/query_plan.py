"""Crawl requests, and the order in which the search results of a request are tried."""

import asyncio
import collections
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from data_prep.crawl.errors import PageNotCachedError, SourceUnavailableError
from data_prep.crawl.journal import Journal
from data_prep.crawl.sources import DirectorySource
from data_prep.crawl.sources.base import SearchHit
from data_prep.errors import UserError
from data_prep.execution.progress import logger
from data_prep.language import queries

if TYPE_CHECKING:  # Recipes import `CrawlRequest`, and must not pay for importing aiohttp.
    from data_prep.crawl.search_client import SearchClient

QueryHit = tuple[str, SearchHit]  # A hit, and the query that found it.

_WORDNET_EXECUTOR = ThreadPoolExecutor(1)  # WordNet takes seconds to load, and is not thread-safe.


@dataclasses.dataclass(frozen=True)
class CrawlRequest:
    """A request for `image_count` images of the class `name`. A phrase may be a whole sentence."""

    name: str
    phrases: tuple[str, ...]
    image_count: int
    expand_queries: bool = False
    required_terms: tuple[str, ...] = ()  # Words that every shortened form of a sentence retains.
    allow_shortfall: bool = False  # Suppresses the warning about too few images.
    is_first_page_only: bool = False  # Each search reads one page of results.

    def serialize(self) -> str:
        """Returns the text from which the journal's completion key is derived. It must never change."""
        return (
            f"Wish(name={self.name!r}, phrases={self.phrases!r}, count={self.image_count!r}, "
            f"expand={self.expand_queries!r}, keep={self.required_terms!r}, "
            f"optional={self.allow_shortfall!r})"
        )


def list_class_queries(requests: Iterable[CrawlRequest]) -> list[str]:
    """Returns the queries of the phrases that name a class, as opposed to sentences."""
    phrases = (
        phrase for request in requests for phrase in request.phrases if not queries.is_sentence(phrase)
    )
    return list(dict.fromkeys(query for phrase in phrases for query in queries.relax_query(phrase)))


async def get_expansions(
    request: CrawlRequest, journal: Journal, can_compute: bool = True
) -> list[str] | None:
    """Returns `queries.expand_query` for `request`. It is cached, so that a rerun needs no WordNet."""
    if not request.expand_queries:
        return []
    key = f"terms {request.phrases}"
    if journal.get_value(key) is None:
        if not can_compute:
            return []
        try:
            expansions = await asyncio.get_running_loop().run_in_executor(
                _WORDNET_EXECUTOR, queries.expand_query, request.name, request.phrases
            )
        except UserError as error:
            logger.warning(f"{request.name}: searching without synonyms, because {error}")
            expansions = []
        journal.set_value(key, [expansions])
    return journal.get_value(key)[0]


async def iterate_search_hits(
    source: "SearchClient | DirectorySource",
    phrases: Sequence[str],
    request: CrawlRequest,
    can_search: bool,
    requires_every_phrase: bool,
) -> AsyncIterator[QueryHit]:
    """Yields the hits of `phrases` in round-robin order.

    If a page is unavailable, the remaining hits of the other phrases are yielded before the
    `SourceUnavailableError` is raised. With `requires_every_phrase`, it is raised at once for a phrase that
    has no cached page, so that cached hits do not displace those of a new phrase.
    """
    streams = collections.deque(
        (_iterate_phrase_hits(source, phrase, request, can_search), False) for phrase in phrases
    )
    source_error = None
    while streams:
        stream, has_yielded = streams.popleft()
        try:
            query_hit = await anext(stream)
        except StopAsyncIteration:
            continue
        except SourceUnavailableError as error:
            if requires_every_phrase and not has_yielded:
                raise
            source_error = error
            continue
        streams.append((stream, True))
        yield query_hit
    if source_error:
        raise source_error


async def _iterate_phrase_hits(
    source: "SearchClient | DirectorySource", phrase: str, request: CrawlRequest, can_search: bool
) -> AsyncIterator[QueryHit]:
    """Shortens a sentence until it has results, and ranks each page by similarity to the whole sentence."""

    def compute_similarity(hit: SearchHit) -> float:
        return queries.compute_jaccard_similarity(phrase, f"{hit.title} {hit.description}")

    is_sentence = queries.is_sentence(phrase)
    for query in queries.relax_query(phrase, request.required_terms):
        has_hits = False
        async for hits in _iterate_pages(source, query, can_search, request.is_first_page_only):
            for hit in sorted(hits, key=compute_similarity, reverse=True) if is_sentence else hits:
                has_hits = True
                yield query, hit
        if has_hits:
            return


async def _iterate_pages(
    source: "SearchClient | DirectorySource", query: str, can_search: bool, is_first_page_only: bool
) -> AsyncIterator[list[SearchHit]]:
    """Yields the results that are marked as depicting `query`, and then those of a text search."""
    if isinstance(source, DirectorySource):
        yield source.search_images(query)
        return
    if depicts_query := await source.get_depicts_query(query, can_search):
        with contextlib.suppress(PageNotCachedError):
            async for hits in source.iterate_pages(depicts_query, can_search, is_first_page_only):
                yield hits
    async for hits in source.iterate_pages(query, can_search, is_first_page_only):
        yield hits
