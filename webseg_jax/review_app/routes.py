"""The HTTP interface of the review page, and its access control."""

import asyncio
import importlib.resources
import json
import secrets

from aiohttp import web
from aiohttp.typedefs import Handler
from etils import epath

from data_prep.errors import UserError, wrap_parse_errors
from webseg_jax.pipeline.review_index import get_index_path
from webseg_jax.review_app.session import ConflictError, ReviewSession, render_picture

# Any port is accepted, so that the page works through an SSH tunnel.
_LOOPBACK_HOSTS = ("127.0.0.1", "localhost")
_STATIC_FILES = {
    "/": ("index.html", "text/html"),
    "/review.css": ("review.css", "text/css"),
    "/review.js": ("review.js", "text/javascript"),
    "/api.js": ("api.js", "text/javascript"),
}
_PICTURE_SIZES = {"small": 400, "large": 2048}
_RESPONSE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src blob: data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class ReviewRoutes:
    def __init__(self, workdir: epath.Path, token: str, allow_code: bool) -> None:
        self._workdir = workdir
        self._authorization = f"Bearer {token}".encode()
        self._allow_code = allow_code
        self._session = ReviewSession(workdir, allow_code)
        self._index_version = self._read_index_version()

    def build_application(self) -> web.Application:
        application = web.Application(middlewares=[self._check_request])
        application.add_routes(
            [
                *(web.get(path, self._get_static_file) for path in _STATIC_FILES),
                web.get("/api/progress", self._get_progress),
                web.get("/api/images", self._list_images),
                web.get("/api/images/{id}/{layer:photo|overlay}/{size:small|large}", self._get_picture),
                web.post("/api/images/{id}/decision", self._change_decision),
            ]
        )
        application.on_cleanup.append(lambda _: self._session.close())
        return application

    @web.middleware
    async def _check_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Refuses DNS rebinding (`Host`), other sites (`Origin`) and API requests without the token."""
        host = request.headers.get("Host", "")
        origin = request.headers.get("Origin")
        authorization = request.headers.get("Authorization", "").encode(errors="replace")
        response: web.StreamResponse
        if host.partition(":")[0] not in _LOOPBACK_HOSTS or origin not in (None, f"http://{host}"):
            response = _build_error_response("only the review page on this computer has access", 403)
        elif request.path not in _STATIC_FILES and not secrets.compare_digest(
            authorization, self._authorization
        ):
            response = _build_error_response("open the whole address that `webseg review` printed last", 401)
        else:
            try:
                response = await handler(request)
            except UserError as error:
                response = _build_error_response(str(error), 409 if type(error) is ConflictError else 400)
            except OSError as error:
                response = _build_error_response(str(error), 500)
        response.headers.update(_RESPONSE_HEADERS)
        return response

    def _read_index_version(self) -> tuple[int, int]:
        status = get_index_path(self._workdir).stat()
        return status.mtime, status.length

    async def _get_current_session(self) -> ReviewSession:
        """Opens a new session if a run has finished in the work directory since the last call."""
        if (version := self._read_index_version()) != self._index_version:
            old_session = self._session
            self._session = ReviewSession(self._workdir, self._allow_code)
            self._index_version = version
            await old_session.close()
        return self._session

    async def _get_static_file(self, request: web.Request) -> web.Response:
        name, content_type = _STATIC_FILES[request.path]
        body = (importlib.resources.files(__package__) / "static" / name).read_bytes()
        return web.Response(body=body, content_type=content_type, charset="utf-8")

    async def _get_progress(self, _: web.Request) -> web.Response:
        """The page calls this after its first screen, which loading the model would delay."""
        session = await self._get_current_session()
        session.start_ranking()
        return web.json_response(session.get_progress())

    async def _list_images(self, request: web.Request) -> web.Response:
        with wrap_parse_errors("`class` and `page` must be integers"):
            class_index = int(request.query["class"]) if "class" in request.query else None
            page_index = int(request.query.get("page", 0))
        session = await self._get_current_session()
        view = request.query.get("view", "training")
        return web.json_response(session.list_images(view, class_index, page_index))

    async def _get_picture(self, request: web.Request) -> web.Response:
        session = self._session
        image_id = _get_image_id(request, session)
        mask = await session.get_mask(image_id) if request.match_info["layer"] == "overlay" else None
        max_size = _PICTURE_SIZES[request.match_info["size"]]
        jpeg = await asyncio.to_thread(render_picture, session.index.images[image_id].record, max_size, mask)
        headers = {} if mask is None else {"X-Mask-Classes": json.dumps(session.list_mask_classes(mask))}
        return web.Response(body=jpeg, content_type="image/jpeg", headers=headers)

    async def _change_decision(self, request: web.Request) -> web.Response:
        session = await self._get_current_session()
        with wrap_parse_errors("the request body is not JSON"):
            body = await request.json()
        return web.json_response(await session.change_decision(_get_image_id(request, session), body))


def _get_image_id(request: web.Request, session: ReviewSession) -> str:
    if request.match_info["id"] not in session.index.images:
        raise web.HTTPNotFound()
    return request.match_info["id"]


def _build_error_response(message: str, status: int) -> web.Response:
    return web.json_response({"error": message}, status=status)
