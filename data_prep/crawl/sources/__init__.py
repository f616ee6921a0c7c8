"""Image sources: search services and local directories. docs/web.md has each service's terms and limits."""

from collections.abc import Iterable, Sequence

from data_prep.crawl.sources.base import SearchService
from data_prep.crawl.sources.commons import Commons
from data_prep.crawl.sources.directory import DirectorySource
from data_prep.crawl.sources.flickr import Flickr
from data_prep.crawl.sources.openverse import Openverse, read_oauth_credentials
from data_prep.crawl.sources.searxng import SearXNG
from data_prep.errors import UserError, format_suggestion
from data_prep.storage import files

Source = SearchService | DirectorySource

_SERVICES = {service.name: service for service in (Openverse, Commons, Flickr, SearXNG)}


def get_default_sources() -> tuple[str, str]:
    """Openverse comes first only with a key, because it allows ten anonymous searches per day."""
    return (Openverse.name, Commons.name) if read_oauth_credentials() else (Commons.name, Openverse.name)


def list_equivalent_source_orders(sources: Sequence[Source]) -> list[Sequence[Source]]:
    """The default sources identify the same crawl in either order, so adding a key changes no dataset."""
    is_default = sorted(source.name for source in sources) == sorted(get_default_sources())
    return [sources, sources[::-1]] if is_default else [sources]


def open_source(spec: str, licences: Iterable[str] = ()) -> Source:
    """Parses `NAME`, `NAME:URL` or `folder:DIR`, without any network request.

    `licences` restricts a directory. For a service, the crawler applies `CrawlSettings.licences`.
    """
    name, _, location = spec.partition(":")
    if name == DirectorySource.name and location:
        return DirectorySource(files.resolve_path(location), licences)
    if name.lower() not in _SERVICES:
        raise UserError(f"unknown source {name!r}; {format_suggestion(name, [*_SERVICES, 'folder:DIR'])}")
    return _SERVICES[name.lower()](location)
