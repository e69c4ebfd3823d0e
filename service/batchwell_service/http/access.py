"""Access control: the token, and the checks that stop web pages from reaching a service on loopback."""

import hashlib
import hmac
from collections.abc import Mapping
from urllib.parse import urlsplit

from batchwell.errors import RequestError
from batchwell_service.config.settings import Server
from batchwell_service.http.dashboard import STATIC
from batchwell_service.http.listener import is_loopback


def is_open(path: str) -> bool:
    """Whether `path` is served without a token."""
    return path in ("/healthz", "/readyz", "/") or path.startswith(STATIC)


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode("utf-8", "surrogateescape")).digest()  # hashing hides the token's length


class Access:
    def __init__(self, server: Server, token: str | None, on_loopback: bool) -> None:
        self._token = _digest(token) if token else None
        self._on_loopback = on_loopback
        self._hosts = {_host_name(host) for host in [*server.allowed_hosts, server.host]}
        self._origins = {origin.lower().rstrip("/") for origin in server.allowed_origins}

    def check(self, path: str, headers: Mapping[str, str]) -> None:
        host, origin = headers.get("Host", "").lower(), headers.get("Origin")
        name = _host_name(host)
        # DNS rebinding: a page can point its own name at 127.0.0.1, but it cannot change the Host header.
        if self._on_loopback and host and not (is_loopback(name) or name in self._hosts):
            raise RequestError(
                f"the Host {host!r:.100} is not this machine. Behind a proxy, list it in server.allowed_hosts.",
                "forbidden",
            )
        # Static files are exempt: browsers send Origin for the dashboard's scripts, and a proxy may change Host.
        is_ours = (origin or "").lower() in (f"http://{host}", f"https://{host}", *self._origins)
        if origin is not None and not (is_ours or path.startswith(STATIC)):
            raise RequestError(
                f"the Origin {origin!r:.100} is another site. To allow it, list it in server.allowed_origins.",
                "forbidden",
            )
        if self._token and not is_open(path):
            scheme, _, offered = headers.get("Authorization", "").partition(" ")
            if not (hmac.compare_digest(_digest(offered.strip()), self._token) and scheme.lower() == "bearer"):
                raise RequestError(
                    f"the token is {'wrong' if offered else 'missing'}. Set BATCHWELL_TOKEN to the service's, or "
                    "send `Authorization: Bearer TOKEN`.",
                    "unauthorized",
                )


def _host_name(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or host
    except ValueError:
        return host
