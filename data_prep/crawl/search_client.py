"""Calls to one search service: caching in the journal, rate limits, authentication and secret redaction."""

import asyncio
import base64
import dataclasses
import datetime
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, TypeVar

import aiohttp
from yarl import URL

from data_prep.crawl import http_session, licences
from data_prep.crawl.errors import (
    PageNotCachedError,
    PermanentServiceError,
    QuotaExceededError,
    RetryableError,
    SourceUnavailableError,
)
from data_prep.crawl.journal import Journal
from data_prep.crawl.rate_limit import HostRateLimiter, RequestBudget
from data_prep.crawl.settings import CrawlSettings
from data_prep.crawl.sources.base import HttpResponse, Parameters, SearchHit, SearchPage, SearchService
from data_prep.crawl.sources.commons import Commons
from data_prep.errors import format_list
from data_prep.storage import files

T = TypeVar("T")

_MAX_QUERY_LENGTH = 200
_MAX_RESPONSE_BYTES = 2**25
_TIMEOUT = aiohttp.ClientTimeout(total=30, connect=8)
_SLOW_RESPONSE_SECONDS = 1.0
_MIN_SECRET_LENGTH = 8  # Redacting a shorter string would corrupt ordinary text.
_PROBE_QUERY = "tree"  # Every image search engine has results for it.


class SearchClient:
    """`class_queries` are the queries whose Wikidata items one call looks up together."""

    def __init__(
        self, service: SearchService, settings: CrawlSettings, journal: Journal, class_queries: Iterable[str]
    ) -> None:
        self._service = service
        self._settings = settings
        self._journal = journal
        self._class_queries = list(class_queries)
        self._licences = licences.resolve_allowed_licences(settings.licences)
        self._session = http_session.create_session()
        self._proxy_selector = http_session.ProxySelector()
        is_unlimited = service.trusted_address and not settings.rate
        budget = RequestBudget(1, min_interval_seconds=0 if is_unlimited else service.min_interval_seconds)
        self._limiter = HostRateLimiter(service.search_url, budget, journal, settings.patience)
        self._access_token = ""
        self._token_expiry_time = 0.0
        self._entity_lock = asyncio.Lock()
        self._has_entity_lookup_failed = False
        self._suspended_engines: set[str] = set()  # The failed engines of the latest page with results.
        self._error: SourceUnavailableError | None = None  # Once set, only cached pages are returned.

    async def close(self) -> None:
        await self._session.close()

    async def iterate_pages(
        self, query: str, can_search: bool, is_first_page_only: bool = False
    ) -> AsyncIterator[list[SearchHit]]:
        """Yields the hits of each result page. Raises `SourceUnavailableError` at an unavailable page."""
        parameters = self._build_parameters(query)
        for equivalent_parameters in self._service.list_equivalent_parameters(parameters):
            try:
                async for hits in self._iterate_new_hits(equivalent_parameters, can_search=False):
                    yield hits
                    if is_first_page_only:
                        break
                return
            except PageNotCachedError:
                continue
        async for hits in self._iterate_new_hits(parameters, can_search):
            yield hits
            if is_first_page_only:
                break

    async def get_depicts_query(self, query: str, can_search: bool) -> str | None:
        """Returns a query for the files that Commons marks as depicting `query`, if there is one."""
        service = self._service
        if not isinstance(service, Commons) or query not in self._class_queries:
            return None
        if can_search and self._needs_entity_lookup(query):
            async with self._entity_lock:
                if self._needs_entity_lookup(query):
                    await self._look_up_entities(service, query)
        entity_id = self._journal.get_value(f"entity {query}")
        return service.format_depicts_query(query, entity_id) if entity_id else None

    def _needs_entity_lookup(self, query: str) -> bool:
        """A search that has started as a text search continues as one."""
        return (
            not self._has_entity_lookup_failed
            and self._journal.get_value(f"entity {query}") is None
            and self._get_cached_page(self._build_parameters(query)) is None
        )

    async def _look_up_entities(self, service: Commons, query: str) -> None:
        pending_queries = dict.fromkeys([query, *filter(self._needs_entity_lookup, self._class_queries)])
        titles = list(pending_queries)[: service.entity_batch_size]

        async def request_entities() -> dict[str, str]:
            parameters = service.build_entity_parameters(titles)
            response = await self._send_request("GET", service.entity_lookup_url, params=parameters)
            return service.parse_entity_response(response, titles)

        try:
            entity_ids = await self._call_service(request_entities)
        except (PermanentServiceError, RetryableError, SourceUnavailableError):
            self._has_entity_lookup_failed = True  # The text search still works, or reports the cause.
            return
        for title, entity_id in entity_ids.items():
            self._journal.set_value(f"entity {title}", entity_id)

    def _build_parameters(self, query: str) -> Parameters:
        return self._service.build_query_parameters(query[:_MAX_QUERY_LENGTH], self._licences)

    async def _iterate_new_hits(
        self, parameters: Parameters, can_search: bool
    ) -> AsyncIterator[list[SearchHit]]:
        visited_id_hashes: set[int] = set()
        page_parameters: Parameters | None = {}
        while page_parameters is not None:
            page = self._get_cached_page(parameters | page_parameters)
            if page is None:
                if not can_search:
                    raise PageNotCachedError
                page = await self._fetch_page(parameters | page_parameters)
            new_hits = [hit for hit in page.hits if hash(hit.id) not in visited_id_hashes]
            if page.hits and not new_hits:  # Some services repeat their last page indefinitely.
                return
            visited_id_hashes.update(hash(hit.id) for hit in new_hits)
            yield new_hits
            page_parameters = page.next_page_parameters

    def _build_cache_key(self, parameters: Parameters) -> str:
        return f"reply {files.hash_json(self._service.name, self._service.base_url, parameters)}"

    def _get_cached_page(self, parameters: Parameters) -> SearchPage | None:
        cached = self._journal.get_value(self._build_cache_key(parameters))
        return SearchPage.from_json(cached) if cached else None

    async def _fetch_page(self, parameters: Parameters) -> SearchPage:
        """Fetches and caches a page. A failure is not cached, and disables the service for this run."""
        try:
            page = await self._call_service(lambda: self._request_page(parameters))
            if page.failed_engines and not page.hits and not page.failed_engines <= self._suspended_engines:
                page = await self._verify_empty_page(parameters)
        except (PermanentServiceError, RetryableError) as error:
            self._error = self._error or self._translate_error(error)
            raise self._error from None
        self._journal.set_value(self._build_cache_key(parameters), page.to_json())
        return page

    async def _verify_empty_page(self, parameters: Parameters) -> SearchPage:
        """Distinguishes the end of a metasearch service's results from an outage of its engines.

        An empty page is valid if the service returns results for another query with the same engines failing.
        """
        await self._call_service(lambda: self._request_page(self._build_parameters(_PROBE_QUERY)))

        async def request_valid_page() -> SearchPage:
            page = await self._request_page(parameters)
            if not page.hits and not page.failed_engines <= self._suspended_engines:
                raise RetryableError(f"its engines failed: {format_list(sorted(page.failed_engines))}")
            return page

        return await self._call_service(request_valid_page)

    def _translate_error(self, error: PermanentServiceError | RetryableError) -> SourceUnavailableError:
        service = self._service
        if isinstance(error, RetryableError) and (
            error.status == 429 or error.retry_after_seconds > self._settings.patience
        ):
            delay = datetime.timedelta(seconds=error.retry_after_seconds + 59)  # Rounds up to a minute.
            reset_time = datetime.datetime.now().astimezone() + delay
            return QuotaExceededError(
                f"{service.name} is out of quota until {reset_time:%Y-%m-%d %H:%M %Z} at the latest "
                f"({service.quota_hint})"
            )
        return SourceUnavailableError(f"{service.name} failed ({error})")

    async def _call_service(self, send_request: Callable[[], Awaitable[T]]) -> T:
        """Awaits `send_request()` within the service's rate limit, with retries."""

        async def attempt_request() -> T:
            if self._error:
                raise self._error
            async with self._limiter.acquire_request_slot():
                if self._error:
                    raise self._error
                try:
                    return await send_request()
                except (KeyError, TypeError, AttributeError, ValueError) as error:
                    raise PermanentServiceError("unexpected response format; check its URL") from error

        return await http_session.create_retry_policy(self._settings.patience)(attempt_request)

    async def _request_page(self, parameters: Parameters) -> SearchPage:
        service = self._service
        headers = await self._build_auth_headers()
        start_time = time.monotonic()
        response = await self._send_request(
            "GET", service.search_url, params=parameters | service.secret_parameters, headers=headers
        )
        if time.monotonic() - start_time > _SLOW_RESPONSE_SECONDS:
            self._limiter.start_backoff(service.slow_response_backoff_seconds)
        page = service.parse_response(self._redact_secrets(response), parameters)
        self._limiter.start_backoff(page.backoff_seconds)
        if page.hits:
            self._suspended_engines = set(page.failed_engines)
        return page

    async def _build_auth_headers(self) -> dict[str, str]:
        service = self._service
        if service.oauth_credentials and time.monotonic() > self._token_expiry_time:
            form = service.oauth_credentials | {"grant_type": "client_credentials"}
            response = await self._send_request("POST", service.base_url + service.token_path, data=form)
            if response.status != 200:
                raise PermanentServiceError(
                    f"HTTP {response.status} for an access token; check {service.name.upper()}_CLIENT_SECRET"
                )
            token = response.parse_json()
            self._access_token = token["access_token"]
            self._token_expiry_time = time.monotonic() + 0.9 * token["expires_in"]
        if self._access_token:
            return {"Authorization": f"Bearer {self._access_token}"}
        if service.basic_credentials:
            return {"Authorization": f"Basic {base64.b64encode(service.basic_credentials.encode()).decode()}"}
        return {}

    async def _send_request(self, method: str, url: str, **options: Any) -> HttpResponse:
        """Follows no redirect and quotes no aiohttp message, because either could disclose a key."""
        origin = URL(url).origin()
        proxy = self._proxy_selector.select_proxy(origin)
        proxy_hint = f"check {origin.scheme.upper()}_PROXY and NO_PROXY"
        try:
            async with self._session.request(
                method, url, allow_redirects=False, timeout=_TIMEOUT, proxy=proxy, **options
            ) as response:
                http_session.raise_for_retryable_status(response.status, response.headers)
                if response.status == 407:
                    raise PermanentServiceError(f"HTTP 407 from the proxy; {proxy_hint}")
                if 300 <= response.status < 400:
                    raise PermanentServiceError(f"{origin} redirects; give the URL that it redirects to")
                body = await self._limiter.budget.read_body(response, _MAX_RESPONSE_BYTES)
        except aiohttp.ClientHttpProxyError as error:
            raise PermanentServiceError(f"HTTP {error.status} from the proxy; {proxy_hint}") from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            hint = proxy_hint if proxy else f"check the network, or set {origin.scheme.upper()}_PROXY"
            raise PermanentServiceError(f"no connection to {origin}; {hint}") from None
        except (aiohttp.ClientError, OSError):
            raise RetryableError("incomplete response or timeout") from None
        headers = {name.lower(): value for name, value in response.headers.items()}
        return HttpResponse(response.status, headers, body.decode(errors="replace"))

    def _redact_secrets(self, response: HttpResponse) -> HttpResponse:
        service = self._service
        body = response.body
        for secret in (
            *service.secret_parameters.values(),
            *service.oauth_credentials.values(),
            self._access_token,
        ):
            if len(secret) >= _MIN_SECRET_LENGTH:
                body = body.replace(secret, "...")
        return dataclasses.replace(response, body=body)
