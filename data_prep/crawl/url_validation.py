"""URL parsing, and the checks that keep search results from reaching a private network."""

import asyncio
import ipaddress
import re
import socket
import urllib.parse
from typing import Any

from yarl import URL

PRIVATE_ADDRESS_REASON = "private address"
_NAT64_NETWORK = ipaddress.ip_network("64:ff9b::/96")
_GLOBAL_UNICAST_NETWORK = ipaddress.ip_network("2000::/3")
_PRIVATE_TOP_LEVEL_DOMAINS = frozenset(
    "arpa corp home internal intranet lan local localdomain localhost private svc".split()
)


def parse_url(text: str) -> URL:
    """Trims `text`, percent-encodes it once and IDNA-encodes its host. Raises ValueError unless HTTP(S)."""
    parts = urllib.parse.urlsplit(text.strip(), "https")
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
        raise ValueError(text)
    target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
    target = re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", target)
    # yarl's own encoding would decode %2C to a comma, which invalidates a signed URL.
    target = urllib.parse.quote(target, safe="%/?:@!$&'()*+,;=[]~")
    return URL(f"{URL(f'{parts.scheme}://{parts.netloc}')}{target}", encoded=True)


def is_public_address(address: str) -> bool:
    """Returns whether `address` is a global unicast IP address. An embedded IPv4 address is unwrapped."""
    try:
        ip = ipaddress.ip_address(address)
    except ValueError:
        return False
    if isinstance(ip, ipaddress.IPv4Address):
        return ip.is_global and not ip.is_multicast
    embedded = (
        ipaddress.IPv4Address(ip.packed[-4:]) if ip in _NAT64_NETWORK else ip.ipv4_mapped or ip.sixtofour
    )
    return is_public_address(str(embedded)) if embedded else ip in _GLOBAL_UNICAST_NETWORK and ip.is_global


def create_public_socket(address_info: tuple[Any, ...]) -> socket.socket:
    """An aiohttp socket factory that refuses private addresses, after DNS resolution and redirects."""
    family, socket_type, protocol, _, (host, *_) = address_info
    if not is_public_address(host):
        raise PermissionError(0, PRIVATE_ADDRESS_REASON)
    return socket.socket(family, socket_type, protocol)


async def is_public_host(host: str) -> bool:
    """Checks a host before a request through a proxy, where `create_public_socket` sees only the proxy.

    Many networks with a proxy have no DNS for public names, so a name that does not resolve is accepted
    if it has the form of a public domain name.
    """
    try:
        address_infos = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        subdomains, _, top_level_domain = host.rstrip(".").rpartition(".")
        is_domain_name = bool(subdomains) and top_level_domain[:1].isalpha()
        return is_domain_name and top_level_domain not in _PRIVATE_TOP_LEVEL_DOMAINS
    return all(is_public_address(str(address[0])) for *_, address in address_infos)
