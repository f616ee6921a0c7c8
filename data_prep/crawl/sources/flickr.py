"""Flickr, with the user's API key."""

import os
from typing import Any

from data_prep.crawl.errors import PermanentServiceError, RetryableError
from data_prep.crawl.sources.base import (
    HttpResponse,
    Parameters,
    SearchHit,
    SearchPage,
    SearchService,
    to_plain_text,
)
from data_prep.errors import require

_URL_FIELDS = ("url_c", "url_l", "url_z", "url_m")  # In order of preference: 800, 1024, 640 and 500 px.
_CREATIVE_COMMONS_URL = "https://creativecommons.org"
# Maps Flickr's licence id to (code, URL). Id 0, all rights reserved, is never requested.
_LICENCES_BY_ID = {
    **{
        licence_id: (code, f"{_CREATIVE_COMMONS_URL}/licenses/{code}/{version}/")
        for first_id, version, codes in (
            (1, "2.0", "by-nc-sa by-nc by-nc-nd by by-sa by-nd"),
            (11, "4.0", "by by-sa by-nd by-nc by-nc-sa by-nc-nd"),
        )
        for licence_id, code in enumerate(codes.split(), start=first_id)
    },
    7: ("no known restrictions", ""),
    8: ("US government work", ""),
    9: ("cc0", f"{_CREATIVE_COMMONS_URL}/publicdomain/zero/1.0/"),
    10: ("pdm", f"{_CREATIVE_COMMONS_URL}/publicdomain/mark/1.0/"),
}
_INVALID_KEY_CODE = 100


class Flickr(SearchService):
    name = "flickr"
    default_base_url = "https://api.flickr.com"
    search_path = "/services/rest/"
    max_result_count = 4000
    page_size = 100
    min_interval_seconds = 1.05  # Flickr disables a key that exceeds 3,600 calls per hour.
    quota_hint = "wait, and use FLICKR_API_KEY for one crawl at a time"

    def __init__(self, url: str = "") -> None:
        super().__init__(url)
        api_key = os.environ.get("FLICKR_API_KEY", "").strip()
        require(bool(api_key), "flickr needs a key in FLICKR_API_KEY; a new key requires a paid Pro account")
        self.secret_parameters = {"api_key": api_key}

    def build_query_parameters(self, query: str, licences: tuple[str, ...]) -> Parameters:
        licence_ids = sorted(
            i for i, (code, _) in _LICENCES_BY_ID.items() if not licences or code in licences
        )
        return {
            "method": "flickr.photos.search",
            "format": "json",
            "nojsoncallback": 1,
            "text": query,
            "sort": "relevance",
            "media": "photos",
            "content_types": 0,
            "safe_search": 1,
            "license": ",".join(map(str, licence_ids)),
            "extras": ",".join(["license", "owner_name", "tags", "description", *_URL_FIELDS]),
            "per_page": self.page_size,
            "page": 1,
        }

    def parse_response(self, response: HttpResponse, parameters: Parameters) -> SearchPage:
        if response.status == 403:
            raise PermanentServiceError("HTTP 403; check FLICKR_API_KEY, or use another --source")
        content = response.parse_json()
        if content["stat"] != "ok":
            code = int(content["code"])
            message = to_plain_text(content.get("message"))
            if code in (10, 105) or (code in (0, 201) and "available" in message):
                raise RetryableError(message)
            hint = "check FLICKR_API_KEY" if code == _INVALID_KEY_CODE else "check the query"
            raise PermanentServiceError(f"{message}; {hint}")
        page_count = min(int(content["photos"]["pages"]), self.max_result_count // self.page_size)
        return SearchPage(
            list(map(self._parse_hit, content["photos"]["photo"])),
            next_page_parameters={"page": parameters["page"] + 1}
            if parameters["page"] < page_count
            else None,
        )

    def _parse_hit(self, result: dict[str, Any]) -> SearchHit:
        licence, licence_url = _LICENCES_BY_ID.get(
            int(result.get("license") or 0), ("all rights reserved", "")
        )
        description = (result.get("description") or {}).get("_content") or ""
        return SearchHit(
            source=self.name,
            id=str(result["id"]),
            url=next((result[field] for field in _URL_FIELDS if result.get(field)), ""),
            page_url=f"https://www.flickr.com/photos/{result['owner']}/{result['id']}",
            title=to_plain_text(result.get("title")),
            description=to_plain_text(f"{result.get('tags') or ''} {description}"),
            creator=to_plain_text(result.get("ownername")),
            licence=licence,
            licence_url=licence_url,
        )
