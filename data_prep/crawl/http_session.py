"""HTTP sessions, proxies and the retry policy, shared by search calls and downloads."""

import email.utils
import time
import urllib.request
from collections.abc import Mapping
from typing import Any

import aiohttp
import tenacity
from yarl import URL

from data_prep import __version__
from data_prep.crawl.errors import RetryableError
from data_prep.crawl.sources.base import get_contact_address
from data_prep.errors import UserError

USER_AGENT_TOKEN = "webseg"
_DEFAULT_RETRY_AFTER_SECONDS = 5.0  # For HTTP 429 without a Retry-After header.
_MAX_RETRY_AFTER_SECONDS = 1e7
_ATTEMPT_COUNT = 3


def create_session(**connector_options: Any) -> aiohttp.ClientSession:
    """Creates a session that stores no cookies and reads no .netrc file. Callers pass `proxy` per request."""
    contact = get_contact_address() or "no contact given"
    user_agent = (
        f"{USER_AGENT_TOKEN}/{__version__} (image dataset crawler; {contact}) aiohttp/{aiohttp.__version__}"
    )
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3, **connector_options),
        headers={"User-Agent": user_agent},
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(connect=5),
    )


class ProxySelector:
    """Applies `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY`, in upper or lower case."""

    def __init__(self) -> None:
        self._variables = urllib.request.getproxies_environment()

    def select_proxy(self, url: URL) -> URL | None:
        """Returns the proxy for `url`, or None for a direct connection."""
        address = self._variables.get(url.scheme)
        if not address or urllib.request.proxy_bypass_environment(  # type: ignore[attr-defined]
            f"{url.raw_host}:{url.port}", self._variables
        ):
            return None
        try:
            proxy = URL(address if "://" in address else f"http://{address}")
            if proxy.scheme in ("http", "https") and proxy.host:
                return proxy
        except ValueError:
            pass
        # The message omits the value, which may contain a password.
        raise UserError(f"{url.scheme.upper()}_PROXY is not an HTTP proxy; use the form http://HOST:PORT")


def raise_for_retryable_status(status: int, headers: Mapping[str, str]) -> None:
    """Raises `RetryableError` for HTTP 408, 429 and 5xx, with the delay from the Retry-After header."""
    if status not in (408, 429) and status < 500:
        return
    retry_after = headers.get("retry-after", "").strip()
    if retry_after.isdecimal():
        seconds = float(retry_after)
    elif date := email.utils.parsedate_tz(retry_after):
        seconds = email.utils.mktime_tz(date) - time.time()
    else:
        seconds = _DEFAULT_RETRY_AFTER_SECONDS if status == 429 else 0.0
    raise RetryableError(f"HTTP {status}", min(max(seconds, 0), _MAX_RETRY_AFTER_SECONDS), status)


def create_retry_policy(max_retry_after_seconds: float) -> tenacity.AsyncRetrying:
    """Retries a `RetryableError`. The host's rate limiter, not this policy, waits for the Retry-After."""

    def is_retryable(error: BaseException) -> bool:
        return isinstance(error, RetryableError) and error.retry_after_seconds <= max_retry_after_seconds

    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(is_retryable),
        stop=tenacity.stop_after_attempt(_ATTEMPT_COUNT),
        wait=tenacity.wait_exponential(0.25),
        reraise=True,
    )
