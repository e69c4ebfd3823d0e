"""The config's `[server]` keys, and how flags, environment variables and the file are combined."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from batchwell._wire.frame import ALIGNMENT, MAX_FRAME
from batchwell.errors import ConfigError, suggest
from batchwell_service.config.cgroups import memory, usable_cpus
from batchwell_service.config.definitions import read_definitions
from batchwell_workers.graphs.spec import GraphSpec
from batchwell_workers.protocol.nesting import is_deeper_than
from batchwell_workers.protocol.params import parse
from batchwell_workers.protocol.spec import StreamSpec
from batchwell_workers.protocol.units import parse_duration, parse_size, show_size

MAX_WORKERS = MAX_QUEUE = 1024
MAX_DEPTH = 64
CODE_KEYS = ("call", "collate", "filter")  # the keys of a config that name user code
_TABLES = ("server", "streams", "graphs")
_MOST_CALLS, _LONGEST_CALL = 100, 500  # so that they fit on a command line
_QUEUE = 8
_AUTO_MEMORY, _AUTO_MEMORY_A_WORKER = 1 << 30, 128 << 20
_MEMORY = (64 << 10, MAX_FRAME * 2)
_VARIABLES = "BATCHWELL_SERVER_"  # not BATCHWELL_PORT, which Kubernetes sets for a Service of that name


class Server(msgspec.Struct, frozen=True, kw_only=True):
    host: str = "127.0.0.1"
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 8470
    workers: int | str = "auto"
    queue: Annotated[int, msgspec.Meta(ge=1, le=MAX_QUEUE)] | Literal["auto"] = _QUEUE
    memory: int | str = "1GiB"
    cache: int | str = "auto"
    sample_timeout: float | str = "60s"
    grace: float | str = "5s"
    runs: str = "batchwell-runs"
    connections: Annotated[int, msgspec.Meta(ge=1, le=1_000_000)] = 1024
    log_format: Literal["text", "json"] = "text"
    log_metrics: float | str = "0"
    no_auth: bool = False
    tls_cert: str = ""
    tls_key: str = ""
    allowed_hosts: list[str] = []
    allowed_origins: list[str] = []

    def __post_init__(self) -> None:
        if self.workers != "auto" and self.workers not in range(1, MAX_WORKERS + 1):
            raise ConfigError(f'workers is {self.workers!r}; it must be "auto", or 1 to {MAX_WORKERS} without quotes.')
        if not _MEMORY[0] <= self.memory_bytes <= _MEMORY[1]:
            low, high = map(show_size, _MEMORY)
            raise ConfigError(f'memory is {self.memory!r}; it must be from {low} to {high}, as in "1GiB", or "auto".')
        if self.cache != "auto":
            parse_size("cache", self.cache)
        if not 0 < self.timeout_seconds <= 7 * 86400:
            raise ConfigError(f"sample_timeout is {self.sample_timeout!r}; it must be above 0 and within a week.")
        if self.grace_seconds > 3600:
            raise ConfigError(f"grace is {self.grace!r}; the limit is an hour.")
        if 0 < self.log_metrics_seconds < 0.1:
            raise ConfigError(f"log_metrics is {self.log_metrics!r}; it must be 100ms or more, or 0 for never.")
        if not self.host.strip():
            raise ConfigError('host is empty. Write "127.0.0.1" for this machine alone, or "0.0.0.0" for all.')

    @property
    def worker_count(self) -> int:
        return self.workers if isinstance(self.workers, int) else usable_cpus()

    @property
    def least_queue(self) -> int:
        """How many batches a trainer is promised while it does not have to wait."""
        return _QUEUE if self.queue == "auto" else self.queue

    @property
    def most_queue(self) -> int:
        """How many builds a lone trainer may have under way, apart from those that are quick and small."""
        return min(max(_QUEUE, 3 * self.worker_count // 2 + 2), MAX_QUEUE) if self.queue == "auto" else self.queue

    @property
    def memory_bytes(self) -> int:
        if self.memory == "auto":  # from the total, which unlike the free memory is the same at every call
            wanted = max(_AUTO_MEMORY, self.worker_count * _AUTO_MEMORY_A_WORKER)
            return min(wanted, memory()[0] // 4, _MEMORY[1]) // ALIGNMENT * ALIGNMENT
        return parse_size("memory", self.memory) // ALIGNMENT * ALIGNMENT

    @property
    def timeout_seconds(self) -> float:
        return parse_duration("sample_timeout", self.sample_timeout)

    @property
    def log_metrics_seconds(self) -> float:
        return parse_duration("log_metrics", self.log_metrics)

    @property
    def grace_seconds(self) -> float:
        return parse_duration("grace", self.grace)


class Document(NamedTuple):
    """A config's tables before they are checked."""

    tables: Mapping[str, Any]
    root: Path  # the folder that relative paths start from
    origin: str  # the config's name in error messages; empty if the user wrote no config
    lock: bytes | None = None  # its snapshot file


class Config(NamedTuple):
    server: Server
    streams: dict[str, StreamSpec]
    graphs: dict[str, GraphSpec]
    root: Path
    origin: str
    pickled_objects: int | None = None
    lock: bytes | None = None

    @property
    def calls(self) -> tuple[str, ...]:
        """The user code that the streams name, once for each file or module."""
        named = _calls_in(msgspec.to_builtins(list(self.streams.values())))
        return tuple({call.rpartition(":")[0]: call for call in named}.values())[:_MOST_CALLS]

    @property
    def most_workers(self) -> int:
        """How many workers may run at once: the pool's, the generators' and the graphs'."""
        generators = sum(spec.kind == "generator" for spec in self.streams.values())
        nodes = sum(node.workers for graph in self.graphs.values() for node in graph.nodes.values())
        return self.server.worker_count * (1 + generators) + nodes


def _calls_in(node: Any) -> Iterator[str]:
    for key, value in node.items() if isinstance(node, dict) else enumerate(node):
        if key in CODE_KEYS and isinstance(value, str):
            yield value[:_LONGEST_CALL]
        elif key not in ("args", "exclude") and isinstance(value, dict | list):
            yield from _calls_in(value)


def configure(document: Document, flags: Mapping[str, Any], defaults: Mapping[str, Any] = {}) -> Config:
    """Check a document and return its Config.

    Server keys come from flags first, then environment variables, then the document, then `defaults`. A `queue`
    that is written nowhere is "auto".
    """
    tables, root, origin, lock = document
    try:
        _check_depth(tables)
        for key in tables:
            if key not in _TABLES:
                raise ConfigError(f"the table {key!r} is unknown. {suggest(key, _TABLES)}")
        written = tables.get("server", {})
        if isinstance(written, Mapping) and "token" in written:
            raise ConfigError("server.token would be shared with the config. Set BATCHWELL_TOKEN instead.")
        parse(written, Server, "server")
        streams, graphs = read_definitions(tables.get("streams", {}), tables.get("graphs", {}))
    except ConfigError as error:
        raise within(origin, error) from None
    written = _anchored(written, root)
    overrides = _anchored({**_from_variables(), **flags}, Path.cwd())
    server = parse({"queue": "auto", **defaults, **written, **overrides}, Server, "server")
    return Config(server, streams, graphs, root, origin, lock=lock)


def _check_depth(tables: Mapping[str, Any]) -> None:
    if is_deeper_than(MAX_DEPTH, dict(tables)):
        raise ConfigError(f"it is nested more than {MAX_DEPTH} deep. Does a key hold dots that need quotes round it?")


def within(origin: str, error: ConfigError) -> ConfigError:
    """Return `error` with `origin`, the place of the bad setting, in front of its message."""
    return ConfigError(f"{origin}: {error}") if origin else error


def _anchored(server: Mapping[str, Any], root: Path) -> dict[str, Any]:
    paths = {key: server[key] for key in ("tls_cert", "tls_key", "runs") if isinstance(server.get(key), str)}
    return {**server, **{key: str(root / os.path.expanduser(path)) for key, path in paths.items() if path}}


def _from_text(key: str, text: str) -> Any:
    """Convert the text of a flag or an environment variable to the type that the key has in a config file."""
    default, text = getattr(Server(), key), text.strip()
    if isinstance(default, list):
        return [item.strip() for item in text.split(",") if item.strip()]
    if isinstance(default, bool):
        return {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}.get(text.lower(), text)
    is_number = re.fullmatch(r"-?[0-9]{1,18}", text) and (isinstance(default, int) or key == "workers")
    return int(text) if is_number else text


def _from_variables() -> dict[str, Any]:
    found = {}
    for name, text in os.environ.items():
        if name.startswith(_VARIABLES) and text.strip():
            key = name.removeprefix(_VARIABLES).lower()
            if key not in Server.__struct_fields__:
                raise ConfigError(f"the variable {name} names no server key. {suggest(key, Server.__struct_fields__)}")
            found[key] = _from_text(key, text)
            try:
                parse({key: found[key]}, Server, "server")
            except ConfigError as error:
                raise within(f"the variable {name}", error) from None
    return found


def server_flags(arguments: object) -> dict[str, Any]:
    """The server keys that were given on the command line."""
    given = {key: getattr(arguments, f"server_{key}", None) for key in Server.__struct_fields__}
    return {key: _from_text(key, text) for key, text in given.items() if text is not None}
