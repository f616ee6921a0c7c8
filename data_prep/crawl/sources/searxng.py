"""The user's SearXNG instance, a metasearch service. Its results have no licence."""

from data_prep.crawl.errors import PermanentServiceError
from data_prep.crawl.sources.base import (
    HttpResponse,
    Parameters,
    SearchHit,
    SearchPage,
    SearchService,
    to_plain_text,
)


class SearXNG(SearchService):
    name = "searxng"
    default_base_url = ""
    search_path = "/search"
    # Both depend on the instance's engines, and are used only to estimate a crawl's duration.
    max_result_count = 10_000
    page_size = 100
    min_interval_seconds = 1.0  # The upstream engines suspend an instance that sends requests faster.
    quota_hint = "set server.limiter to false in its settings.yml"

    def build_query_parameters(self, query: str, licences: tuple[str, ...]) -> Parameters:
        return {"q": query, "format": "json", "categories": "images", "safesearch": 2, "pageno": 1}

    def parse_response(self, response: HttpResponse, parameters: Parameters) -> SearchPage:
        if response.status == 403:
            raise PermanentServiceError("HTTP 403; add `json` to search.formats in its settings.yml")
        if response.status != 200:
            raise PermanentServiceError(f"HTTP {response.status}; check its URL")
        content = response.parse_json()
        hits = [
            SearchHit(
                source=self.name,
                id=result["img_src"],
                url=result["img_src"],
                page_url=result.get("url") or "",
                title=to_plain_text(result.get("title")),
                description=to_plain_text(result.get("content")),
                creator=to_plain_text(result.get("author")),
            )
            for result in content["results"]
            if result.get("img_src") and not result["img_src"].startswith("data:")
        ]
        # Each entry is [engine, reason]. The reason changes from page to page, and is translated.
        failed_engines = frozenset(
            to_plain_text(entry[0]) for entry in content.get("unresponsive_engines") or ()
        )
        return SearchPage(
            hits,
            next_page_parameters={"pageno": parameters["pageno"] + 1} if content["results"] else None,
            failed_engines=failed_engines,
        )
