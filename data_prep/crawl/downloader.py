"""Downloads one URL from an untrusted server: robots.txt, redirects, size limits and address checks."""

import asyncio
import functools
import urllib.parse
from collections.abc import Collection, Iterable

import aiohttp
from protego import Protego
from yarl import URL

from data_prep.crawl import http_session, url_validation, wikimedia
from data_prep.crawl.errors import DownloadTimeoutError, PermanentDownloadError, RetryableError
from data_prep.crawl.http_session import USER_AGENT_TOKEN
from data_prep.crawl.image_store import PLACEHOLDER_REASON
from data_prep.crawl.journal import Journal
from data_prep.crawl.rate_limit import HostRateLimiter, RequestBudget
from data_prep.crawl.settings import CrawlSettings

_MAX_REDIRECTS = 5
_MAX_ROBOTS_BYTES = 500 * 1024
_HOST_CACHE_SIZE = 4096
_REDIRECT_STATUSES = (301, 302, 303, 307, 308)
_OPT_OUT_DIRECTIVES = {"noai", "noimageai", "noindex", "noimageindex", "none"}
_DIRECTIVES_WITH_VALUES = ("max-", "unavailable_after")
_INVALID_URL_REASON = "invalid URL"
_TOO_MANY_BYTES_REASON = "too many bytes"


def has_opt_out_directive(headers: Iterable[str]) -> bool:
    """Returns whether any X-Robots-Tag header forbids use by all user agents or by this one."""
    for header in headers:
        user_agent = USER_AGENT_TOKEN
        for part in header.lower().split(","):
            directive, colon, value = map(str.strip, part.partition(":"))
            if colon and not directive.startswith(_DIRECTIVES_WITH_VALUES) and " " not in directive:
                user_agent = directive
                directive = value
            if user_agent in (USER_AGENT_TOKEN, "*") and directive in _OPT_OUT_DIRECTIVES:
                return True
    return False


class Downloader:
    """`trusted_addresses` are the (host, port) pairs that the user configured. No other may be private."""

    def __init__(
        self, settings: CrawlSettings, journal: Journal, trusted_addresses: Collection[tuple[str, int]]
    ) -> None:
        self._settings = settings
        self._journal = journal
        self._trusted_addresses = trusted_addresses
        self._proxy_selector = http_session.ProxySelector()
        self._public_session = http_session.create_session(socket_factory=url_validation.create_public_socket)
        self._unrestricted_session = http_session.create_session()
        self._min_interval_seconds = 1 / settings.rate if settings.rate else 0
        # The settings can tighten Wikimedia's limits, but cannot relax them.
        self._wikimedia_budget = RequestBudget(
            max_connections=1 if settings.connections == 1 else wikimedia.MAX_CONNECTIONS,
            min_interval_seconds=max(
                self._min_interval_seconds, wikimedia.get_min_download_interval_seconds()
            ),
            max_megabits=min(settings.megabits or float("inf"), wikimedia.MAX_MEGABITS_PER_SECOND),
        )
        cache_per_host = functools.lru_cache(_HOST_CACHE_SIZE)
        self._get_host_limiter = cache_per_host(self._create_host_limiter)
        self._get_robots_task = cache_per_host(lambda origin: asyncio.create_task(self._fetch_robots(origin)))
        self._get_host_check_task = cache_per_host(
            lambda host: asyncio.create_task(url_validation.is_public_host(host))
        )

    async def close(self) -> None:
        await self._public_session.close()
        await self._unrestricted_session.close()

    async def fetch_image(self, url: str, can_defer: bool) -> bytes:
        """Returns the body at `url`.

        Raises:
            PermanentDownloadError: The URL is unusable.
            RetryableError, DownloadTimeoutError: A later run may succeed.
            SlowHostError: `can_defer` is set and the host is slow.
        """
        max_bytes = int(self._settings.max_megabytes * 1e6)
        retry = http_session.create_retry_policy(self._settings.patience)
        data: bytes = await retry(self._follow_redirects, url, max_bytes, is_image=True, can_defer=can_defer)
        if len(data) > max_bytes:
            raise PermanentDownloadError(_TOO_MANY_BYTES_REASON)
        return data

    def _create_host_limiter(self, host: str, is_wikimedia: bool) -> HostRateLimiter:
        settings = self._settings
        budget = self._wikimedia_budget
        if not is_wikimedia:
            budget = RequestBudget(settings.connections, self._min_interval_seconds, settings.megabits)
        return HostRateLimiter(host, budget, self._journal, max_retry_after_seconds=settings.patience)

    def _select_limiter(self, url: URL) -> HostRateLimiter:
        return self._get_host_limiter(url.raw_host, wikimedia.is_media_url(str(url)))

    async def _fetch_robots(self, origin: URL) -> Protego | str:
        """Returns the rules, or the reason why they are unavailable.

        RFC 9309: a missing robots.txt allows every URL, and a server error disallows every URL.
        """
        retry = http_session.create_retry_policy(self._settings.patience)
        try:
            body: bytes = await retry(
                self._follow_redirects, f"{origin}/robots.txt", _MAX_ROBOTS_BYTES, is_image=False
            )
        except PermanentDownloadError:
            body = b""
        except (RetryableError, DownloadTimeoutError) as error:
            return str(error)
        return Protego.parse(body.decode("utf-8-sig", "replace"))

    async def _check_robots(self, url: URL, limiter: HostRateLimiter) -> None:
        rules = await self._get_robots_task(url.origin())
        if isinstance(rules, str):
            raise DownloadTimeoutError(rules)
        if not rules.can_fetch(str(url), USER_AGENT_TOKEN):
            raise PermanentDownloadError("disallowed by robots.txt")
        limiter.budget.increase_min_interval(rules.crawl_delay(USER_AGENT_TOKEN) or 0)

    async def _follow_redirects(
        self, location: str, max_bytes: int, is_image: bool, can_defer: bool = False
    ) -> bytes:
        """Applies every check to each redirect too. The timeout excludes waiting for the rate limiter."""
        get_time = asyncio.get_running_loop().time
        timeout_seconds = self._settings.deadline
        base_url = ""
        for _ in range(_MAX_REDIRECTS + 1):
            url = _resolve_location(location, base_url)
            session, proxy = await self._select_route(url)
            limiter = self._select_limiter(url)
            if is_image:
                await self._check_robots(url, limiter)
            async with limiter.acquire_request_slot(can_defer):
                start_time = get_time()
                try:
                    async with (
                        asyncio.timeout(timeout_seconds),
                        session.get(url, allow_redirects=False, proxy=proxy) as response,
                    ):
                        if response.status not in _REDIRECT_STATUSES or "location" not in response.headers:
                            _check_response(response, max_bytes, is_image)
                            return await limiter.budget.read_body(response, max_bytes)
                        location = response.headers["location"]
                except (aiohttp.ClientError, OSError, ValueError) as error:
                    raise _translate_client_error(error) from error
            base_url = str(url)
            timeout_seconds -= get_time() - start_time
        raise PermanentDownloadError("too many redirects")

    async def _select_route(self, url: URL) -> tuple[aiohttp.ClientSession, URL | None]:
        """Returns (session, proxy), such that the request cannot reach an untrusted private address."""
        proxy = self._proxy_selector.select_proxy(url)
        if (url.host, url.port) in self._trusted_addresses:
            return self._unrestricted_session, proxy
        if proxy is None:
            return self._public_session, None
        if not await self._get_host_check_task(url.raw_host):
            raise PermanentDownloadError(url_validation.PRIVATE_ADDRESS_REASON)
        return self._unrestricted_session, proxy  # The proxy's own address is usually private.


def _resolve_location(location: str, base_url: str) -> URL:
    """Returns the URL to request for a search result or, with `base_url`, for a Location header."""
    try:
        url = url_validation.parse_url(urllib.parse.urljoin(base_url, location) if base_url else location)
    except ValueError as error:
        raise PermanentDownloadError(_INVALID_URL_REASON) from error
    if "photo_unavailable" in url.raw_path:
        raise PermanentDownloadError(PLACEHOLDER_REASON)
    if wikimedia.is_original_url(str(url)):
        url = URL(wikimedia.convert_to_thumbnail_url(str(url)), encoded=True)
        if wikimedia.is_original_url(str(url)):
            raise PermanentDownloadError("no Wikimedia thumbnail")
    return url


def _check_response(response: aiohttp.ClientResponse, max_bytes: int, is_image: bool) -> None:
    http_session.raise_for_retryable_status(response.status, response.headers)
    if response.status == 407:
        raise RetryableError("HTTP 407 from the proxy")
    if response.status != 200:
        raise PermanentDownloadError(f"HTTP {response.status}")
    if is_image and has_opt_out_directive(response.headers.getall("x-robots-tag", ())):
        raise PermanentDownloadError("opted out by X-Robots-Tag")
    if is_image and (response.content_length or 0) > max_bytes:
        raise PermanentDownloadError(_TOO_MANY_BYTES_REASON)


def _translate_client_error(error: Exception) -> Exception:
    if isinstance(error, TimeoutError):
        return DownloadTimeoutError("timeout")
    if isinstance(error, ValueError):  # IDNA or aiohttp rejected the host name.
        return PermanentDownloadError(_INVALID_URL_REASON)
    if isinstance(error, aiohttp.ClientHttpProxyError):
        return RetryableError(f"HTTP {error.status} from the proxy")
    if isinstance(error, aiohttp.ClientConnectorError):
        if url_validation.PRIVATE_ADDRESS_REASON in str(error):
            return PermanentDownloadError(url_validation.PRIVATE_ADDRESS_REASON)
        return RetryableError("connection failed")
    return RetryableError("incomplete transfer")
