"""Wikimedia Commons. It needs no key and has no safe search."""

import re
from collections.abc import Sequence
from typing import Any

from data_prep.crawl import licences, wikimedia
from data_prep.crawl.errors import PermanentServiceError, RetryableError
from data_prep.crawl.sources.base import (
    HttpResponse,
    Parameters,
    SearchHit,
    SearchPage,
    SearchService,
    get_contact_address,
    to_plain_text,
)

_RETRYABLE_ERROR_CODES = (
    "cirrussearch-too-busy-error",
    "cirrussearch-backend-error",
    "maxlag",
    "ratelimited",
)
_METADATA_FIELDS = "License|LicenseShortName|LicenseUrl|Artist|ObjectName|ImageDescription|Categories"
_WIKIPEDIA_API_URL = "https://en.wikipedia.org/w/api.php"
_CONTACT_HINT = "set WEBSEG_CONTACT to your email address"


class Commons(SearchService):
    name = "commons"
    default_base_url = "https://commons.wikimedia.org"
    search_path = "/w/api.php"
    max_result_count = 10_000
    slow_response_backoff_seconds = 5.0
    page_size = 50  # The API resolves at most 50 thumbnails per call.
    entity_batch_size = 50  # The API's limit for `titles`.

    def __init__(self, url: str = "") -> None:
        super().__init__(url)
        has_contact = bool(get_contact_address())
        # 5% below the limit, which is 200 calls per minute with a contact address and 10 without.
        self.min_interval_seconds = 60 / (190 if has_contact else 9.5)
        self.quota_hint = "wait, or add another --source" if has_contact else _CONTACT_HINT
        # A configured server receives every call.
        self.entity_lookup_url = self.search_url if self.trusted_address else _WIKIPEDIA_API_URL

    def build_query_parameters(self, query: str, licences: tuple[str, ...]) -> Parameters:
        return {
            "action": "query",
            "format": "json",
            "formatversion": 2,
            "generator": "search",
            "gsrnamespace": 6,
            "gsrlimit": self.page_size,
            "gsrsearch": f"filetype:bitmap {query}",
            "prop": "imageinfo",
            "iiprop": "url|size|mime|extmetadata",
            "iiurlwidth": max(wikimedia.THUMBNAIL_WIDTHS),
            "iiextmetadatafilter": _METADATA_FIELDS,
        }

    def parse_response(self, response: HttpResponse, parameters: Parameters) -> SearchPage:
        content = _parse_api_response(response)
        pages = sorted(content.get("query", {}).get("pages", ()), key=lambda page: page["index"])
        continuation = content.get("continue")
        has_next_page = continuation and int(continuation.get("gsroffset", 0)) < self.max_result_count
        hits = [self._parse_hit(page) for page in pages if page.get("imageinfo")]
        return SearchPage(hits, continuation if has_next_page else None)

    def format_depicts_query(self, query: str, entity_id: str) -> str:
        """Restricts `query` to the files with a "depicts" statement (P180) for the Wikidata item `entity_id`.

        The keyword is only a filter (`HasWbStatementFeature` in WikibaseCirrusSearch), so `query` still
        determines the ranking.
        """
        return f"haswbstatement:P180={entity_id} {query}"

    def build_entity_parameters(self, titles: Sequence[str]) -> Parameters:
        """Requests the Wikidata item of each Wikipedia article, as Commons' own media search does."""
        return {
            "action": "query",
            "format": "json",
            "formatversion": 2,
            "titles": "|".join(titles),
            "redirects": 1,
            "prop": "pageprops",
            "ppprop": "wikibase_item|disambiguation",
        }

    def parse_entity_response(self, response: HttpResponse, titles: Sequence[str]) -> dict[str, str]:
        """Maps each title to its Wikidata item id, or to "" if it has no article or is ambiguous."""
        result = _parse_api_response(response)["query"]
        normalized = {entry["from"]: entry["to"] for entry in result.get("normalized", ())}
        # A redirect to a section leads to an article about something else.
        redirects = {e["from"]: e["to"] for e in result.get("redirects", ()) if not e.get("tofragment")}
        properties_by_title = {page["title"]: page.get("pageprops", {}) for page in result.get("pages", ())}
        entity_ids = {}
        for title in titles:
            normalized_title = normalized.get(title, title)
            properties = properties_by_title.get(redirects.get(normalized_title, normalized_title), {})
            entity_id = properties.get("wikibase_item", "")
            is_valid = "disambiguation" not in properties and re.fullmatch(r"Q\d+", entity_id)
            entity_ids[title] = entity_id if is_valid else ""
        return entity_ids

    def _parse_hit(self, page: dict[str, Any]) -> SearchHit:
        info = page["imageinfo"][0]
        metadata = {
            key: to_plain_text(entry.get("value")) for key, entry in (info.get("extmetadata") or {}).items()
        }
        # `thumburl` is the original if the file is narrower than the requested thumbnail.
        url = info.get("thumburl") or info.get("url") or ""
        return SearchHit(
            source=self.name,
            id=str(page["pageid"]),
            url=wikimedia.convert_to_thumbnail_url(url, info.get("width")),
            page_url=info.get("descriptionurl") or "",
            title=metadata.get("ObjectName") or to_plain_text(page["title"].removeprefix("File:")),
            description=f"{metadata.get('ImageDescription', '')} {metadata.get('Categories', '')}".strip(),
            creator=metadata.get("Artist", ""),
            licence=licences.normalize_licence_code(
                metadata.get("License") or metadata.get("LicenseShortName", "")
            ),
            licence_url=metadata.get("LicenseUrl", ""),
        )


def _parse_api_response(response: HttpResponse) -> dict[str, Any]:
    """MediaWiki reports most errors with HTTP 200."""
    if response.status != 200:
        raise PermanentServiceError(f"HTTP {response.status}; {_CONTACT_HINT}")
    content = response.parse_json()
    if error := content.get("error"):
        code = to_plain_text(error["code"])
        if code in _RETRYABLE_ERROR_CODES:
            raise RetryableError(code, retry_after_seconds=5, status=429 if code == "ratelimited" else None)
        raise PermanentServiceError(f"{code}, {to_plain_text(error.get('info'))}; change the query")
    return content
