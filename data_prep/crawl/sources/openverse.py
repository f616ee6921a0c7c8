"""Openverse, a catalogue of openly licensed images. A free key raises its quota."""

import os
from typing import Any

from data_prep.crawl import wikimedia
from data_prep.crawl.errors import PermanentServiceError
from data_prep.crawl.sources.base import (
    HttpResponse,
    Parameters,
    SearchHit,
    SearchPage,
    SearchService,
    to_plain_text,
)

_ANONYMOUS_PAGE_SIZE = 20
# The limit is 50, but page * page_size may not exceed 240, so pages of 50 would reach only 200 results.
_AUTHENTICATED_PAGE_SIZE = 48
_SECONDS_BY_PERIOD_INITIAL = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_KEY_HINT = "register a free key, and set OPENVERSE_CLIENT_ID and OPENVERSE_CLIENT_SECRET"
_VERIFICATION_HINT = "check OPENVERSE_CLIENT_ID, and follow the verification link that Openverse emailed"


def read_oauth_credentials() -> dict[str, str]:
    """Returns `client_id` and `client_secret` from the environment, or {} unless both are set."""
    credentials = {
        key: os.environ.get(f"OPENVERSE_{key.upper()}", "") for key in ("client_id", "client_secret")
    }
    return credentials if all(credentials.values()) else {}


class Openverse(SearchService):
    name = "openverse"
    default_base_url = "https://api.openverse.org"
    search_path = "/v1/images/"
    token_path = "/v1/auth_tokens/token/"
    max_result_count = 240
    min_interval_seconds = 0.0  # The response headers state the remaining quota.
    attribution_notice = "webseg uses the Openverse API, and is not endorsed or certified by Openverse."

    def __init__(self, url: str = "") -> None:
        super().__init__(url)
        self.oauth_credentials = read_oauth_credentials()
        self.page_size = _AUTHENTICATED_PAGE_SIZE if self.oauth_credentials else _ANONYMOUS_PAGE_SIZE
        self.quota_hint = _VERIFICATION_HINT if self.oauth_credentials else _KEY_HINT

    def build_query_parameters(self, query: str, licences: tuple[str, ...]) -> Parameters:
        # Sensitive results are excluded by default. `mature=false` would include them.
        parameters = {"q": query, "page": 1, "page_size": self.page_size}
        return parameters | {"license": ",".join(licences)} if licences else parameters

    def list_equivalent_parameters(self, parameters: Parameters) -> list[Parameters]:
        page_sizes = (_ANONYMOUS_PAGE_SIZE, _AUTHENTICATED_PAGE_SIZE)
        return [parameters | {"page_size": size} for size in page_sizes if size != self.page_size]

    def parse_response(self, response: HttpResponse, parameters: Parameters) -> SearchPage:
        if response.status == 403:  # An HTML page, for anonymous requests from some data centres.
            raise PermanentServiceError(f"HTTP 403; {self.quota_hint}")
        content = response.parse_json()
        if response.status != 200:
            detail = to_plain_text(content.get("detail"))
            raise PermanentServiceError(f"HTTP {response.status}, {detail}; {self.quota_hint}")
        results = content["results"]
        hits = [
            self._parse_hit(r) for r in results if not (r.get("mature") or r.get("unstable__sensitivity"))
        ]
        page_count = min(content["page_count"], self.max_result_count // parameters["page_size"])
        has_next_page = results and parameters["page"] < page_count
        return SearchPage(
            hits,
            next_page_parameters={"page": parameters["page"] + 1} if has_next_page else None,
            backoff_seconds=_compute_backoff_seconds(response),
        )

    def _parse_hit(self, result: dict[str, Any]) -> SearchHit:
        return SearchHit(
            source=self.name,
            id=str(result["id"]),
            url=wikimedia.convert_to_thumbnail_url(result.get("url") or "", result.get("width")),
            page_url=result.get("foreign_landing_url") or "",
            title=to_plain_text(result.get("title")),
            description=to_plain_text(" ".join(str(tag.get("name")) for tag in result.get("tags") or ())),
            creator=to_plain_text(result.get("creator")),
            licence=to_plain_text(result.get("license")),
            licence_url=result.get("license_url") or "",
        )


def _compute_backoff_seconds(response: HttpResponse) -> float:
    """Returns the longest period among the exhausted rate limits, because no header has a reset time."""
    backoff_seconds = 0
    for name, available_count in response.headers.items():
        # One call of a burst limit is reserved for a crawl that was killed before its last response.
        exhausted_counts = ("0", "1") if "burst" in name else ("0",)
        if name.startswith("x-ratelimit-available-") and available_count in exhausted_counts:
            limit = response.headers.get(name.replace("available", "limit"), "")  # Such as "10/day".
            period_seconds = _SECONDS_BY_PERIOD_INITIAL.get(limit.partition("/")[2][:1], 60)
            backoff_seconds = max(backoff_seconds, period_seconds)
    return backoff_seconds
