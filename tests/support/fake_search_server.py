"""A loopback server that imitates the four search services and an image host, and enforces their limits."""

import asyncio
import bisect
import collections
import re
import threading
import time

from aiohttp import web

FLICKR_KEY = "0123456789abcdef-flickr-key"
OPENVERSE_CREDENTIALS = {"client_id": "the-client-id-1234", "client_secret": "the-client-secret-5678"}
OPENVERSE_TOKEN = "the-access-token-9012"
_STOP_WORDS = {"a", "an", "the", "of", "on", "in", "with", "and"}
_THUMBNAIL_WIDTHS = (20, 40, 60, 120, 250, 330, 500, 960, 1280, 1920, 3840)
_FLICKR_LICENCE_IDS = {"by": "4", "by-nc": "2", "cc0": "9", "reserved": "0"}


def _extract_stems(text):
    return {word.removesuffix("s") for word in re.findall(r"\w+", text.lower())} - _STOP_WORDS


def _has_contact(request):
    return "@" in request.headers["User-Agent"]


class _TokenBucket:
    """`jitter_tokens` tolerates requests that were sent on schedule but are processed together."""

    def __init__(self, get_time, jitter_tokens):
        self._get_time = get_time
        self._jitter_tokens = jitter_tokens
        self._level = 0.0
        self._update_time = get_time()

    def try_acquire(self, limit, period_seconds):
        now = self._get_time()
        self._level = max(self._level - (now - self._update_time) * limit / period_seconds, 0) + 1
        self._update_time = now
        return self._level <= 1 + self._jitter_tokens


class FakeSearchServer:
    """Serves `results`, a list of `FakeSearchResult`. `host` is "127.0.0.1" or "localhost".

    Wikimedia's request rates are enforced only with a `clock`, because they would make a test take minutes.

    Attributes:
        violations: A description of each request that broke a rule of the service.
        search_calls: The query parameters of each search.
        entity_lookups: The titles of each Wikidata item lookup.
        file_requests: The path of each other request.
        file_request_times: The time of each of those, in seconds.
        download_counts: The number of complete responses for each result's path.
        scripted_responses: Responses that replace those of the next searches.
        suspended_engines: The engines that SearXNG reports as unresponsive on every page.
        entity_ids: The Wikidata item of each Wikipedia title.
    """

    def __init__(
        self,
        results=(),
        *,
        host="127.0.0.1",
        clock=None,
        latency_seconds=0.0,
        daily_search_limit=10,
        searches_per_minute=1000,
        max_connections=0,
        max_requests_per_second=0,
    ):
        self.daily_search_limit = daily_search_limit
        self.robots = "User-agent: *\nDisallow: /private/\n"
        self.results = []
        self.violations = []
        self.search_calls = []
        self.entity_lookups = []
        self.file_requests = []
        self.file_request_times = []
        self.download_counts = collections.Counter()
        self.scripted_responses = []
        self.suspended_engines = []
        self.entity_ids = {}
        self._host = host
        self._has_clock = clock is not None
        self._get_time = clock.get_time if clock else time.monotonic
        self._latency_seconds = latency_seconds
        self._searches_per_minute = searches_per_minute
        self._max_connections = max_connections
        self._max_requests_per_second = max_requests_per_second
        self._openverse_call_times = []
        self._commons_bucket = _TokenBucket(self._get_time, jitter_tokens=1)
        self._thumbnail_bucket = _TokenBucket(self._get_time, jitter_tokens=2)
        self._open_transports = set()
        self._results_by_path = {}
        self._result_stems = []
        self._matches_by_query = {}
        self.add_results(results)

    def add_results(self, results):
        for result in results:
            directory = "/wikipedia/commons/a/ab" if result.wikimedia_width else "/photos"
            result.path = result.path or f"{directory}/{len(self.results)}.jpg"
            self.results.append(result)
            self._result_stems.append(_extract_stems(result.text))
            self._results_by_path[result.path] = result
        self._matches_by_query.clear()

    def __enter__(self):
        app = web.Application()
        for path, search in {
            "/v1/images/": self._search_openverse,
            "/w/api.php": self._search_commons,
            "/services/rest/": self._search_flickr,
            "/search": self._search_searxng,
        }.items():
            app.router.add_get(path, self._create_search_handler(search))
        app.router.add_post("/v1/auth_tokens/token/", self._issue_token)
        app.router.add_get("/{path:.*}", self._serve_file)
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        self._loop = asyncio.SelectorEventLoop()
        self._loop.run_until_complete(self._runner.setup())
        self._loop.run_until_complete(web.TCPSite(self._runner, "127.0.0.1", 0, backlog=2048).start())
        self.port = self._runner.addresses[0][1]
        self.url = f"http://{self._host}:{self.port}"
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _reject(self, violation, status=429, retry_after_seconds=1):
        self.violations.append(violation)
        headers = {"Retry-After": str(retry_after_seconds)}
        return web.json_response({"detail": violation}, status=status, headers=headers)

    def _create_search_handler(self, search):
        async def handle_request(request):
            if not request.headers.get("User-Agent", "").startswith("webseg/"):
                return self._reject("generic User-Agent", status=403)
            if request.path == "/w/api.php" and self._has_clock:
                calls_per_minute = 200 if _has_contact(request) else 10
                if not self._commons_bucket.try_acquire(calls_per_minute, 60):
                    return self._reject("Commons API rate exceeded")
            if "titles" in request.query:
                return self._look_up_entities(request.query["titles"].split("|"))
            self.search_calls.append(dict(request.query))
            return self.scripted_responses.pop(0) if self.scripted_responses else search(request)

        return handle_request

    def _find_matches(self, query, licences=None):
        """Returns the (index, result) pairs whose text has every word of `query`."""
        if query not in self._matches_by_query:
            query_stems = _extract_stems(query)
            self._matches_by_query[query] = [
                (index, self.results[index])
                for index, stems in enumerate(self._result_stems)
                if query_stems <= stems
            ]
        matches = self._matches_by_query[query]
        return (
            [(index, result) for index, result in matches if result.licence in licences]
            if licences
            else matches
        )

    def _get_url(self, result):
        return (result.url or "{}" + result.path).replace("{}", self.url)

    async def _issue_token(self, request):
        if dict(await request.post()) != OPENVERSE_CREDENTIALS | {"grant_type": "client_credentials"}:
            return web.json_response({"error": "invalid_client"}, status=401)
        return web.json_response(
            {"access_token": OPENVERSE_TOKEN, "token_type": "Bearer", "expires_in": 36000}
        )

    def _search_openverse(self, request):
        query = request.query
        is_authenticated = "Authorization" in request.headers
        if is_authenticated and request.headers["Authorization"] != f"Bearer {OPENVERSE_TOKEN}":
            return self._reject("invalid token", status=401)
        now = self._get_time()
        burst_available = self._searches_per_minute - sum(now - t < 60 for t in self._openverse_call_times)
        daily_limit = 10_000 if is_authenticated else self.daily_search_limit
        daily_available = daily_limit - len(self._openverse_call_times)
        if min(burst_available, daily_available) <= 0:
            return self._reject("throttled", retry_after_seconds=7200 if daily_available <= 0 else 60)
        self._openverse_call_times.append(now)
        page = int(query.get("page", 1))
        page_size = int(query.get("page_size", 20))
        if page_size > (50 if is_authenticated else 20) or page * page_size > 240:
            return self._reject("page_size or pagination depth exceeded", status=401)
        if "mature" in query:
            self.violations.append("the mature filter is disabled")
        matches = self._find_matches(query["q"], query["license"].split(",") if "license" in query else None)[
            :240
        ]
        results = [
            {
                "id": f"id-{index}",
                "title": result.text,
                "url": self._get_url(result),
                "foreign_landing_url": f"{self.url}/page/{index}",
                "creator": result.creator,
                "license": result.licence,
                "license_url": f"https://licences.example/{result.licence}",
                "tags": [{"name": word, "accuracy": None} for word in result.text.split()],
                "mature": False,
                "width": result.wikimedia_width,
                "height": None,
                "unstable__sensitivity": ["sensitive_text"] if result.is_mature else [],
            }
            for index, result in matches[(page - 1) * page_size : page * page_size]
        ]
        content = {
            "result_count": len(matches),
            "page_count": -(-len(matches) // page_size),
            "page_size": page_size,
            "page": page,
            "results": results,
        }
        headers = {
            "X-RateLimit-Limit-anon_burst": f"{self._searches_per_minute}/min",
            "X-RateLimit-Available-anon_burst": str(burst_available - 1),
            "x-ratelimit-limit-anon_search": f"{daily_limit}/day",
            "x-ratelimit-available-anon_search": str(daily_available - 1),
        }
        return web.json_response(content, headers=headers)

    def _look_up_entities(self, titles):
        self.entity_lookups.append(titles)
        if len(titles) > 50:
            self.violations.append("too many titles")
        normalized = [{"from": title, "to": title.capitalize()} for title in titles]
        pages = [
            {"title": title, "pageprops": {"wikibase_item": self.entity_ids[title]}}
            if title in self.entity_ids
            else {"title": title, "missing": True}
            for title in map(str.capitalize, titles)
        ]
        return web.json_response({"batchcomplete": True, "query": {"normalized": normalized, "pages": pages}})

    def _search_commons(self, request):
        query = request.query
        offset = int(query.get("gsroffset", 0))
        page_size = int(query["gsrlimit"])
        pattern = r"filetype:bitmap (?:haswbstatement:P180=(Q\d+) )?(.*)"
        entity_id, words = re.fullmatch(pattern, query["gsrsearch"]).groups()
        if page_size > 50 or query.get("formatversion") != "2" or re.search(r'[":*?~!]|(^| )-', words):
            self.violations.append(f"invalid request for {words}")
        if offset >= 10_000:
            return web.json_response(
                {"error": {"code": "cirrussearch-offset-too-large", "info": "Too large."}}
            )
        matches = [
            (i, result) for i, result in self._find_matches(words) if entity_id in (None, result.depicts)
        ]
        pages = [
            {
                "pageid": index,
                "title": f"File:{result.text}.jpg",
                "index": rank,
                "imageinfo": [self._build_image_info(index, result, int(query["iiurlwidth"]))],
            }
            for rank, (index, result) in enumerate(matches[offset : offset + page_size], start=offset + 1)
        ]
        content = {"batchcomplete": True} | ({"query": {"pages": pages[::-1]}} if pages else {})
        if offset + page_size < len(matches):
            content["continue"] = {"gsroffset": offset + page_size, "continue": "gsroffset||"}
        return web.json_response(content)

    def _build_image_info(self, index, result, thumbnail_width):
        url = thumbnail_url = self._get_url(result)
        if (result.wikimedia_width or 0) > thumbnail_width:
            thumbnail_url = f"{url.replace('/commons/', '/commons/thumb/')}/{thumbnail_width}px-{index}.jpg"
        return {
            "url": f"{url}?utm_content=original",
            "thumburl": f"{thumbnail_url}?utm_content=thumbnail",
            "width": result.wikimedia_width,
            "descriptionurl": f"{self.url}/wiki/{index}",
            "extmetadata": {
                "Artist": {"value": f'<a href="//commons.example/wiki/User:A">{result.creator}</a>'},
                "License": {"value": f"cc-{result.licence}-4.0"},
            },
        }

    def _search_flickr(self, request):
        query = request.query
        if query.get("api_key") != FLICKR_KEY:
            return web.json_response(
                {"stat": "fail", "code": 100, "message": f"Invalid key {query.get('api_key')}"}
            )
        if (query.get("sort"), query.get("nojsoncallback")) != ("relevance", "1"):
            self.violations.append("invalid request")
        licences = [
            code for code, value in _FLICKR_LICENCE_IDS.items() if value in query["license"].split(",")
        ]
        matches = self._find_matches(query["text"], licences)
        page = int(query["page"])
        page_size = int(query["per_page"])
        offset = min(page - 1, max(len(matches) - 1, 0) // page_size) * page_size  # The last page repeats.
        results = [
            {
                "id": str(index),
                "owner": "1@N00",
                "title": result.text,
                "license": (str if index % 2 else int)(_FLICKR_LICENCE_IDS[result.licence]),
                "ownername": result.creator,
                "description": {"_content": ""},
                "url_z" if index % 2 else "url_m": self._get_url(result),
            }
            for index, result in matches[offset : offset + page_size]
        ]
        content = {"page": page, "pages": "99" if matches else 0, "photo": results}
        return web.json_response({"photos": content, "stat": "ok"})

    def _search_searxng(self, request):
        query = request.query
        if query.get("safesearch", "0") == "0" or re.search(r"(^| )[!:<]", query["q"]):
            self.violations.append(f"invalid request for {query['q']}")
        offset = (int(query["pageno"]) - 1) * 100
        results = [
            {
                "img_src": self._get_url(result),
                "url": f"{self.url}/page/{index}",
                "title": result.text,
                "content": None,
            }
            for index, result in self._find_matches(query["q"])[offset : offset + 100]
        ]
        engines = [[engine, "Suspended: too many requests"] for engine in self.suspended_engines]
        return web.json_response({"query": query["q"], "results": results, "unresponsive_engines": engines})

    async def _serve_file(self, request):
        self.file_requests.append(request.raw_path)
        transport = request.transport
        try:
            self._check_host_limits(request)
            await asyncio.sleep(self._latency_seconds)
            if request.path.startswith("/wikipedia/"):
                return await self._serve_thumbnail(request)
            if request.path == "/robots.txt":
                return await self._send_body(request, self.robots, request.path)
            result = self._results_by_path.get(request.path)
            return await self._send_body(request, result and result.body, request.path)
        finally:
            self._open_transports.discard(transport)

    def _check_host_limits(self, request):
        now = self._get_time()
        self.file_request_times.append(now)
        request_count = len(self.file_request_times) - bisect.bisect(self.file_request_times, now - 1)
        if 0 < self._max_requests_per_second < request_count:
            self.violations.append(f"{request_count} requests in one second")
        max_connections = 2 if request.path.startswith("/wikipedia/") else self._max_connections
        if max_connections:
            # The handler of a connection that the client has closed may still be running.
            self._open_transports = {t for t in self._open_transports if not t.is_closing()} | {
                request.transport
            }
            if len(self._open_transports) > max_connections:
                self.violations.append(f"{len(self._open_transports)} connections")
        if request.path.startswith("/private/"):
            self.violations.append("robots.txt was ignored")

    async def _serve_thumbnail(self, request):
        match = re.fullmatch(r"/wikipedia/commons/thumb(/a/ab/(.+))/(\d+)px-\2", request.path)
        if not match:
            return self._reject("an original was requested", retry_after_seconds=600)
        result = self._results_by_path[f"/wikipedia/commons{match[1]}"]
        if int(match[3]) not in _THUMBNAIL_WIDTHS or int(match[3]) >= result.wikimedia_width:
            return self._reject(f"invalid thumbnail width {match[3]}", status=400)
        if self._has_clock and not self._thumbnail_bucket.try_acquire(10 if _has_contact(request) else 2, 1):
            return self._reject("thumbnail rate exceeded")
        return await self._send_body(request, result.body, result.path)

    async def _send_body(self, request, body, path):
        if callable(body):
            return await body(request)
        if body is None:
            return web.Response(status=404)
        self.download_counts[path] += 1
        return web.Response(body=body, content_type="image/jpeg")
