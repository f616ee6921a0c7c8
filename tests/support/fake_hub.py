"""A Hugging Face hub on loopback, with the three routes that a download uses."""

import contextlib
import hashlib
import http.server
import json
import re
import threading
import urllib.parse

from huggingface_hub import constants

_REPOSITORY = r"(?P<repository>[^/]+/[^/]+)"
_ROUTES = {
    "info": rf"/api/models/{_REPOSITORY}(/revision/(?P<revision>[^/]+))?",
    "tree": rf"/api/models/{_REPOSITORY}/tree/(?P<revision>[^/]+)/?",
    "file": rf"/{_REPOSITORY}/resolve/(?P<revision>[^/]+)/(?P<name>.+)",
}


class FakeHub(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.commits = {}  # Maps (repository, revision) to (commit hash, file content by name).
        self.downloaded_names = []
        self.is_available = True

    def add_commit(self, repository, contents_by_name, revision="main"):
        commit = hashlib.sha1(repr(contents_by_name).encode()).hexdigest()
        self.commits[repository, revision] = self.commits[repository, commit] = commit, contents_by_name


class _RequestHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self._build_response(urllib.parse.urlsplit(self.path).path)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def _build_response(self, path):
        if not self.server.is_available:
            return 503, {}, b""
        matches = (
            (route, match) for route, pattern in _ROUTES.items() if (match := re.fullmatch(pattern, path))
        )
        route, match = next(matches, (None, None))
        if match is None:
            return 404, {}, b""
        repository = match["repository"]
        if (repository, "main") not in self.server.commits:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if (key := (repository, match["revision"] or "main")) not in self.server.commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit, contents = self.server.commits[key]
        digests = {name: hashlib.sha1(data).hexdigest() for name, data in contents.items()}
        if route == "info":
            info = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in contents]}
            return 200, {}, json.dumps(info).encode()
        if route == "tree":
            rows = [
                {"type": "file", "path": name, "size": len(data), "oid": digests[name]}
                for name, data in contents.items()
            ]
            return 200, {}, json.dumps(rows).encode()
        if self.command == "GET":
            self.server.downloaded_names.append(match["name"])
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{digests[match["name"]]}"'}, contents[match["name"]]

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serve_fake_hub(monkeypatch, cache_directory):
    """Makes a `FakeHub` the endpoint of huggingface_hub, with an empty cache and no token."""
    with FakeHub() as hub:
        endpoint = f"http://127.0.0.1:{hub.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(cache_directory),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
