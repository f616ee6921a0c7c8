"""`review`: serves the page on which the user corrects a run's training set."""

import asyncio
import concurrent.futures
import secrets
import socket
import threading
from typing import Self

from aiohttp import web
from etils import epath

from data_prep.errors import UserError, require
from data_prep.storage import files
from webseg_jax.review_app.routes import ReviewRoutes

_HOST = "127.0.0.1"
_MAX_PORT = 65535
_SHUTDOWN_TIMEOUT_SECONDS = 2.0


class ReviewServer:
    """A server on a background thread. It stops on `close`, or at the end of a `with` block."""

    def __init__(self, application: web.Application, listener: socket.socket, token: str) -> None:
        # A browser does not send the fragment, so the token is in no request line and no referrer.
        self.url = f"http://{_HOST}:{listener.getsockname()[1]}/#{token}"
        self._stop_request: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._thread = threading.Thread(
            target=asyncio.run, args=(self._serve(application, listener),), daemon=True
        )
        self._thread.start()

    async def _serve(self, application: web.Application, listener: socket.socket) -> None:
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=_SHUTDOWN_TIMEOUT_SECONDS)
        await runner.setup()
        await web.SockSite(runner, listener).start()
        await asyncio.wrap_future(self._stop_request)
        await runner.cleanup()

    def wait(self) -> None:
        """Blocks until another thread calls `close`, or until a KeyboardInterrupt."""
        self._stop_request.result()

    def close(self) -> None:
        if not self._stop_request.done():
            self._stop_request.set_result(None)
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def review(workdir: epath.PathLike, *, port: int = 0, allow_code: bool = False) -> ReviewServer:
    """Starts serving the review page of the run in `workdir` on loopback, and returns at once.

    Open the result's `url`, which holds the access token. `port` 0 selects a free port. A model with a
    user's own backbone or head names code to import, which requires `allow_code`.
    """
    require(0 <= port <= _MAX_PORT, f"--port must be from 0 to {_MAX_PORT}, got {port}")
    token = secrets.token_urlsafe()
    application = ReviewRoutes(files.resolve_path(workdir), token, allow_code).build_application()
    try:
        listener = socket.create_server((_HOST, port))
    except OSError as error:
        raise UserError(f"cannot listen on port {port} ({error.strerror}); set another --port") from error
    return ReviewServer(application, listener, token)
