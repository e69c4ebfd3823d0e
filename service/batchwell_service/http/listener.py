"""The listening socket, bound before anything slow is done so that a taken port fails at once."""

import contextlib
import errno
import ipaddress
import resource
import socket
import ssl

from batchwell.errors import ConfigError, ServiceError
from batchwell_service.config.settings import Server

_DESCRIPTORS_PER_WORKER, _DESCRIPTORS_SPARE = 4, 48
_EXTRA_SOCKETS = 256


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.rstrip(".") == "localhost"


class Listener:
    def __init__(self, server: Server, token: str | None, workers: int = 0) -> None:
        """Bind the socket. `workers` is the most workers that may run, for which file descriptors are reserved."""
        self.token = token
        host = server.host.strip().strip("[]")
        try:
            found = socket.getaddrinfo(host, server.port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"host is {host!r}, which is no address ({error}). Set the port separately.") from None
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        self.on_loopback = is_loopback(str(address[0]))
        if not (self.on_loopback or token or server.no_auth):
            raise ConfigError(
                f"host {host} can be reached from other machines, so a token is required. Set BATCHWELL_TOKEN "
                "here and for the trainers, or pass --no-auth to let anyone who can connect read the data."
            )
        self.tls = _tls_context(server) if server.tls_cert or server.tls_key else None
        reserved = _DESCRIPTORS_SPARE + _DESCRIPTORS_PER_WORKER * workers
        wanted = 2 * server.connections + _EXTRA_SOCKETS
        allowed = _allow_descriptors(wanted + reserved + 2048) - reserved
        # The sockets beyond `connections` serve idle connections, health checks, and refusals at the limit.
        self.max_sockets = max(8, min(wanted, allowed))
        self.connections = min(server.connections, self.max_sockets - min(self.max_sockets // 8, 32))
        try:
            self.socket = socket.create_server(address, family=family, backlog=1024)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise ServiceError(
                    f"port {server.port} is taken. Choose another, or --port 0 for a free one."
                ) from None
            raise ConfigError(f"cannot listen on {host} port {server.port}: {error.strerror}.") from None
        name = f"[{host}]" if ":" in host else host
        self.url = f"{'https' if self.tls else 'http'}://{name}:{self.socket.getsockname()[1]}"


def _tls_context(server: Server) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(server.tls_cert, server.tls_key or None, password=lambda: b"")
    except OSError as error:
        raise ConfigError(
            f"cannot load tls_cert {server.tls_cert!r} with tls_key {server.tls_key!r}: {error}. "
            "They must be a PEM certificate and its key, without a passphrase."
        ) from None
    return context


def _allow_descriptors(wanted: int) -> int:
    """Raise the soft `ulimit -n` towards `wanted`, and return the resulting limit."""
    soft, hard = (wanted if limit < 0 else limit for limit in resource.getrlimit(resource.RLIMIT_NOFILE))
    if soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (min(wanted, hard), resource.getrlimit(resource.RLIMIT_NOFILE)[1])
            )
            return min(wanted, hard)
    return soft
