"""Wikimedia's media URLs and download limits (wikitech.wikimedia.org/wiki/Robot_policy).

Any search service can return a Wikimedia file. Requests for originals are throttled for up to ten
minutes, so only thumbnails are downloaded.
"""

import re
import urllib.parse

from data_prep.crawl.sources.base import get_contact_address

MAX_CONNECTIONS = 2  # For all media hosts together, like the two limits below.
MAX_MEGABITS_PER_SECOND = 24.0
THUMBNAIL_WIDTHS = (60, 120, 250, 330, 500, 960)  # Other widths in this range get HTTP 400.

_UNKNOWN_WIDTH = 501  # Selects the 500 px thumbnail, which exists for nearly every photograph.
_MAX_THUMBNAIL_NAME_BYTES = 160  # MediaWiki replaces a longer file name with `thumbnail.SUFFIX`.
_MEDIA_PATH = re.compile(
    r"(?P<wiki>/wikipedia/[\w-]+)(?P<thumb>/thumb)?(?P<shard>/[0-9a-f]/[0-9a-f]{2})/(?P<name>[^/]+)(/.*)?"
)
_THUMBNAIL_NAME_FORMATS = {
    **dict.fromkeys(("jpg", "jpeg", "png", "gif"), "{width}px-{name}"),
    **dict.fromkeys(("svg", "webp"), "{width}px-{name}.png"),
    **dict.fromkeys(("tif", "tiff"), "lossy-page1-{width}px-{name}.jpg"),
}


def get_min_download_interval_seconds() -> float:
    """Returns an interval 10% above the limit: 10 thumbnails per second with a contact address, 2 without."""
    return 1.1 / (10 if get_contact_address() else 2)


def is_media_url(url: str) -> bool:
    """Recognizes a media file by its path, so that every media host and mirror is covered."""
    return _match_media_path(url) is not None


def is_original_url(url: str) -> bool:
    match = _match_media_path(url)
    return match is not None and not match["thumb"]


def convert_to_thumbnail_url(url: str, original_width: int | None = None) -> str:
    """Returns the URL of the widest thumbnail that is narrower than a Wikimedia original.

    Returns `url` unchanged if it is not an original, or if the file has no such thumbnail.
    """
    match = _match_media_path(url)
    if match is None or match["thumb"]:
        return url
    name = match["name"]
    suffix = name.rpartition(".")[2].lower()
    widths = [width for width in THUMBNAIL_WIDTHS if width < (original_width or _UNKNOWN_WIDTH)]
    if not widths or suffix not in _THUMBNAIL_NAME_FORMATS:
        return url
    is_long_name = len(urllib.parse.unquote_to_bytes(name)) > _MAX_THUMBNAIL_NAME_BYTES
    thumbnail_name = _THUMBNAIL_NAME_FORMATS[suffix].format(
        width=widths[-1], name=f"thumbnail.{suffix}" if is_long_name else name
    )
    parts = urllib.parse.urlsplit(url.strip())
    host = "thumb.wikimedia.org" if parts.netloc == "upload.wikimedia.org" else parts.netloc
    path = f"{match['wiki']}/thumb{match['shard']}/{name}/{thumbnail_name}"
    return urllib.parse.urlunsplit((parts.scheme, host, path, "", ""))


def _match_media_path(url: str) -> re.Match[str] | None:
    try:
        return _MEDIA_PATH.fullmatch(urllib.parse.urlsplit(url.strip()).path)
    except ValueError:
        return None
