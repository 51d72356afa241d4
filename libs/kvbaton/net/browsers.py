"""Keeps web pages from using a server through the browser of someone who can reach it.

A page can send requests anywhere, and they carry its `Origin`. It can also point its own name at the server's address
(DNS rebinding). Its requests then look like the server's own, except for their `Host`.
"""

import ipaddress
import socket
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from aiohttp import web


class BrowserPolicy:
    def __init__(self, hosts: Sequence[str], origins: Sequence[str] = ()) -> None:
        """`hosts` are patterns for the server's other names. `origins` may call it from a page, and `*` means any."""
        self._hosts = [host.lower() for host in ("localhost", "*.localhost", socket.gethostname(), *hosts)]
        self._origins = origins

    def refusal(self, request: web.BaseRequest) -> str | None:
        headers = request.headers
        host, origin = headers.get("host", ""), headers.get("origin")
        if host and not self._is_own(_name(host), request):
            return f"this server does not answer to the name {host!r:.200}: add it to allowed_hosts, or set an API key"
        if origin is None:
            # An <img> or a <script> sends no Origin. Following a link is allowed, since the user chose to.
            foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
            if foreign and headers.get("sec-fetch-mode") != "navigate":
                return "a page of another origin may not load this"
        elif not self._is_listed(origin) and origin.lower() not in (
            f"http://{host.lower()}",
            f"https://{host.lower()}",
        ):
            return f"pages from {origin!r:.200} may not call this server: add that origin to cors_origins"
        return None

    def is_preflight(self, request: web.BaseRequest) -> bool:
        """Whether this is a CORS preflight from a listed origin. Browsers send no API key with those."""
        asks = request.method == "OPTIONS" and "access-control-request-method" in request.headers
        return asks and self._is_listed(request.headers.get("origin", ""))

    def cors_headers(self, request: web.BaseRequest) -> dict[str, str]:
        """The headers that let a listed origin's page read the response."""
        headers = {"vary": "Origin"} if self._origins else {}
        if self._is_listed(origin := request.headers.get("origin", "")):
            headers["access-control-allow-origin"] = origin
            headers["access-control-expose-headers"] = "x-request-id, request-id, retry-after, www-authenticate"
        if self.is_preflight(request):
            wanted = request.headers.get("access-control-request-headers", "")
            headers["access-control-allow-headers"] = wanted if wanted.isascii() else ""
            headers["access-control-allow-methods"] = "GET, POST"
            headers["access-control-allow-private-network"] = "true"  # for a public page and a server on loopback
            headers["access-control-max-age"] = "600"
        return headers

    def _is_listed(self, origin: str) -> bool:
        return origin in self._origins or ("*" in self._origins and origin != "" and origin.isascii())

    def _is_own(self, name: str, request: web.BaseRequest) -> bool:
        if any(fnmatchcase(name, pattern) for pattern in self._hosts):
            return True
        with suppress(ValueError, TypeError):  # it is no address, or the connection has none
            named, reached = _address(name), _address(request.get_extra_info("sockname")[0])
            return named.is_loopback or named.is_unspecified or named == reached
        return False


def _name(host: str) -> str:
    """The name in a `Host` header, in lower case and without the port. Empty if it is malformed."""
    with suppress(ValueError):
        return (urlsplit(f"//{host}").hostname or "").removesuffix(".")
    return ""


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """Parses an address, and unwraps the IPv4-mapped form that a dual-stack socket reports."""
    address = ipaddress.ip_address(text)
    return getattr(address, "ipv4_mapped", None) or address
