"""The interface of a search service: it builds query parameters and parses responses, and does no I/O."""

import abc
import dataclasses
import html
import json
import os
import re
import urllib.parse
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from data_prep.crawl.errors import RetryableError
from data_prep.errors import UserError

Parameters = dict[str, Any]

_MAX_TEXT_LENGTH = 1000
_DEFAULT_PORTS = {"http": 80, "https": 443}
# The key that stores each field of `SearchHit` in the journal and in the manifest.
_HIT_KEYS = {
    "source": "source",
    "id": "id",
    "url": "url",
    "page_url": "page",
    "title": "title",
    "description": "text",
    "creator": "creator",
    "licence": "licence",
    "licence_url": "licence_url",
}


@dataclasses.dataclass(frozen=True, slots=True)
class SearchHit:
    """One search result."""

    source: str
    id: str
    url: str  # The image file.
    page_url: str = ""  # The landing page.
    title: str = ""
    description: str = ""  # Includes tags.
    creator: str = ""
    licence: str = ""  # One of `licences.CODES`, another licence's name, or "" if unknown.
    licence_url: str = ""

    def to_json(self) -> dict[str, str]:
        return {key: getattr(self, field) for field, key in _HIT_KEYS.items()}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        return cls(**{field: values.get(key) or "" for field, key in _HIT_KEYS.items()})


@dataclasses.dataclass(frozen=True)
class SearchPage:
    hits: list[SearchHit]
    next_page_parameters: Parameters | None = None  # Overrides for the next page; None on the last page.
    # The remaining fields describe the service at the time of the response, and are not cached.
    backoff_seconds: float = 0.0
    failed_engines: frozenset[str] = frozenset()  # The upstream engines of a metasearch service.

    def to_json(self) -> dict[str, Any]:
        return {"hits": [hit.to_json() for hit in self.hits], "more": self.next_page_parameters}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> Self:
        return cls(list(map(SearchHit.from_json, values["hits"])), values["more"])


@dataclasses.dataclass(frozen=True)
class HttpResponse:
    status: int
    headers: Mapping[str, str]  # The names are in lower case.
    body: str

    def parse_json(self) -> Any:
        try:
            return json.loads(self.body)
        except ValueError as error:
            raise RetryableError(f"the response is not JSON (HTTP {self.status})") from error


class SearchService(abc.ABC):
    name: ClassVar[str]
    default_base_url: ClassVar[str]
    search_path: ClassVar[str]
    token_path: ClassVar[str] = ""  # The OAuth2 token endpoint.
    max_result_count: ClassVar[int]  # Per query.
    slow_response_backoff_seconds: ClassVar[float] = 0.0
    attribution_notice: ClassVar[str] = ""  # A statement that the service's terms require.
    page_size: int
    min_interval_seconds: float  # Between calls.
    quota_hint: str  # The remedy for an exceeded quota.

    def __init__(self, url: str = "") -> None:
        """`url`, or else `WEBSEG_<NAME>_URL`, overrides `default_base_url`."""
        configured_url = url or os.environ.get(f"WEBSEG_{self.name.upper()}_URL", "")
        try:
            parts = urllib.parse.urlsplit(configured_url or self.default_base_url)
            default_port = _DEFAULT_PORTS[parts.scheme]
            port = parts.port or default_port
            if not parts.hostname:
                raise ValueError
        except (ValueError, KeyError) as error:
            raise UserError(f"{self.name} needs a URL, as in {self.name}:http://localhost:8080") from error
        user_info, _, host = parts.netloc.rpartition("@")
        base_path = parts.path.rstrip("/").removesuffix(self.search_path.rstrip("/"))
        self.base_url = f"{parts.scheme}://{host}{base_path}"
        self.search_url = self.base_url + self.search_path
        self.identifier = f"{self.name} {self.base_url}"  # Stored in journals.
        # Search results may point to this (host, port) even if it is private.
        self.trusted_address = (parts.hostname, port) if configured_url else None
        # No log, cache or message may contain the following secrets.
        self.basic_credentials = urllib.parse.unquote(user_info)  # `user:password`
        self.secret_parameters: dict[str, str] = {}
        self.oauth_credentials: dict[str, str] = {}

    @abc.abstractmethod
    def build_query_parameters(self, query: str, licences: tuple[str, ...]) -> Parameters:
        """Returns the parameters of the first page for `query`. They are also the cache key."""

    def list_equivalent_parameters(self, parameters: Parameters) -> list[Parameters]:
        """Returns other first-page parameters that have the same results, whose cached pages can be used."""
        return []

    @abc.abstractmethod
    def parse_response(self, response: HttpResponse, parameters: Parameters) -> SearchPage:
        """Raises `PermanentServiceError` or `RetryableError` on failure. The caller handles 429 and 5xx."""


def get_contact_address() -> str:
    """Returns `WEBSEG_CONTACT` without the characters that are invalid in a User-Agent comment."""
    return re.sub(r"[^ -'*-~]", "", os.environ.get("WEBSEG_CONTACT", "")).strip()


def to_plain_text(value: Any) -> str:
    """Converts a response field, which may be null, a number or HTML, to one line of text."""
    text = re.sub(r"<[^<>]*>", " ", "" if value is None else str(value))
    return " ".join(html.unescape(text).split())[:_MAX_TEXT_LENGTH].encode(errors="replace").decode()
