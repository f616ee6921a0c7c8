"""Images, search results and faulty download handlers for `FakeSearchServer`."""

import asyncio
import dataclasses
import io

import cv2
import numpy as np
from aiohttp import web
from PIL import Image


def make_test_image(seed, shape=(60, 80)):
    """Returns a smooth image that is not a near-duplicate of that of any other seed."""
    coarse_image = np.random.default_rng(seed).integers(256, size=(12, 12, 3), dtype=np.uint8)
    return cv2.resize(coarse_image, shape[::-1], interpolation=cv2.INTER_CUBIC)


def encode_image(image, image_format="JPEG", **options):
    buffer = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer, image_format, **options)
    return buffer.getvalue()


@dataclasses.dataclass
class FakeSearchResult:
    text: str  # A query matches if this has all its words.
    body: object = b""  # The file's bytes, an aiohttp handler, or None for HTTP 404.
    path: str = ""  # On the server. The default is derived from the result's index.
    url: str = ""  # Overrides the URL in search responses. `{}` is replaced by the server's URL.
    licence: str = "by"
    creator: str | None = "Ana"
    is_mature: bool = False
    wikimedia_width: int | None = None  # If set, the file is a Wikimedia original of this width.
    depicts: str = ""  # The Wikidata item of its "depicts" statement.


def make_search_results(text, count, first_seed=0, **fields):
    return [
        FakeSearchResult(text, encode_image(make_test_image(first_seed + index)), **fields)
        for index in range(count)
    ]


def make_response_handler(status=200, body=b"", **headers):
    """Returns a handler with a constant response. The keyword `X_Y` sets the header X-Y."""

    async def handle_request(_):
        return web.Response(
            status=status, body=body, headers={name.replace("_", "-"): v for name, v in headers.items()}
        )

    return handle_request


def make_fail_once_handler(failing_handler, body):
    """Returns a handler that delegates its first request to `failing_handler`, and then serves `body`."""
    handlers = iter([failing_handler])
    return lambda request: next(handlers, make_response_handler(body=body))(request)


def make_endless_handler(chunk, interval_seconds):
    async def handle_request(request):
        response = web.StreamResponse()
        await response.prepare(request)
        try:
            while True:
                await response.write(chunk)
                await asyncio.sleep(interval_seconds)
        except ConnectionError:
            return response

    return handle_request


def make_truncated_handler(body):
    """Returns a handler that declares the whole length, and closes the connection after half of `body`."""

    async def handle_request(request):
        response = web.StreamResponse(headers={"Content-Length": str(len(body))})
        await response.prepare(request)
        await response.write(body[: len(body) // 2])
        request.transport.close()
        return response

    return handle_request


def make_failing_results(text, seed):
    """Returns (expected rejection reason, result) pairs, for every way in which a download can fail."""
    valid_jpeg = encode_image(make_test_image(seed, (120, 160)))
    oversized_jpeg = bytearray(encode_image(make_test_image(seed)))
    shape_offset = oversized_jpeg.index(b"\xff\xc0") + 5
    oversized_jpeg[shape_offset : shape_offset + 4] = (12_000).to_bytes(2) * 2
    bodies_by_reason = {
        "undecodable image": [
            b"<!doctype html><title>Not found</title>",
            valid_jpeg[: len(valid_jpeg) * 2 // 3],
        ],
        "too many pixels": [bytes(oversized_jpeg)],
        "too many bytes": [make_endless_handler(bytes(2**16), 0)],
        "timeout": [make_endless_handler(b"x", 0.05)],
        "too small": [encode_image(make_test_image(seed, (1, 1)))],
        "incomplete transfer": [make_truncated_handler(valid_jpeg)],
        "HTTP 404": [None],
        "HTTP 500": [make_response_handler(500)],
        "placeholder image": [
            make_response_handler(302, Location="/photo_unavailable.png"),
            encode_image(make_test_image(10**6)),
        ],
        "too many redirects": [make_response_handler(302, Location="")],
        "opted out by X-Robots-Tag": [make_response_handler(body=valid_jpeg, X_Robots_Tag="NoAI, noimageai")],
    }
    return [
        *(
            (reason, FakeSearchResult(text, body))
            for reason, bodies in bodies_by_reason.items()
            for body in bodies
        ),
        ("disallowed by robots.txt", FakeSearchResult(text, valid_jpeg, f"/private/{seed}.jpg")),
        ("invalid URL", FakeSearchResult(text, url=f"file:///photos/{seed}.jpg")),
        ("invalid URL", FakeSearchResult(text, url=f"http://[{seed}/x.jpg")),
    ]
