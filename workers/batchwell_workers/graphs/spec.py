"""The config keys of a graph and its nodes, and the checks on a graph's structure."""

import graphlib
import re
from typing import Annotated, Any

import msgspec

from batchwell._wire.frame import ALIGNMENT
from batchwell.errors import ConfigError, suggest
from batchwell_workers.protocol.units import parse_duration, parse_size, show_size

MAX_NODES = 256
_MEMORY = (64 << 10, 4 << 30)
_DEVICE = re.compile(r"cpu|cuda(:\d{1,3})?")
_NEEDS = {
    "args": ("call",),
    "device": ("model",),
    "threads": ("model",),
    "feed": ("model", "url"),
    "fetch": ("model", "url"),
    "token_env": ("url",),
    "ca": ("url",),
}


class NodeSpec(msgspec.Struct, frozen=True, kw_only=True):
    after: list[str] = []
    call: str | None = None
    args: dict[str, Any] = {}
    ops: list[Any] | None = None
    stream: str | None = None
    model: str | None = None
    url: str | None = None
    device: str | None = None
    threads: Annotated[int, msgspec.Meta(ge=1, le=1024)] | None = None
    feed: dict[str, str] = {}
    fetch: list[str] | dict[str, str] = []
    token_env: str | None = None
    ca: str | None = None
    workers: Annotated[int, msgspec.Meta(ge=1, le=1024)] = 1
    max_batch: Annotated[int, msgspec.Meta(ge=1, le=65_536)] = 1
    max_wait: float | str = "0ms"
    timeout: float | str = "60s"
    retries: Annotated[int, msgspec.Meta(ge=0, le=100)] = 0
    queue: Annotated[int, msgspec.Meta(ge=1, le=65_536)] = 256

    def __post_init__(self) -> None:
        if self.kinds not in (["call"], ["ops"], ["stream"], ["model"], ["url"], ["call", "model"], ["call", "url"]):
            raise ConfigError(
                f"it has {' and '.join(self.kinds) or 'nothing to run'}. Give a node one of call, ops, stream, model "
                "and url, or a class's call with a model or a url as its midprocess."
            )
        for key, kinds in _NEEDS.items():
            if getattr(self, key) and not set(kinds) & set(self.kinds):
                raise ConfigError(f"{key} goes with {' or '.join(kinds)}, which this node lacks.")
        if self.device is not None and not _DEVICE.fullmatch(self.device):
            raise ConfigError(f'device is {self.device!r}; it must be "cpu", "cuda" or "cuda:N".')
        if len(set(self.after)) < len(self.after):
            raise ConfigError(f"after is {self.after}; name each node once.")
        if not 0 < self.timeout_seconds <= 7 * 86400:
            raise ConfigError(f"timeout is {self.timeout!r}; it must be above 0 and within a week.")
        if self.wait_seconds > 3600:
            raise ConfigError(f"max_wait is {self.max_wait!r}; the limit is an hour.")

    @property
    def kinds(self) -> list[str]:
        return [key for key in ("call", "ops", "stream", "model", "url") if getattr(self, key) is not None]

    @property
    def fetched(self) -> dict[str, str]:
        """Maps each field of the node's output to the model's name for it. Empty means all of the model's outputs."""
        return self.fetch if isinstance(self.fetch, dict) else {name: name for name in self.fetch}

    @property
    def timeout_seconds(self) -> float:
        return parse_duration("timeout", self.timeout)

    @property
    def wait_seconds(self) -> float:
        return parse_duration("max_wait", self.max_wait)


class GraphSpec(msgspec.Struct, frozen=True, kw_only=True):
    nodes: dict[str, NodeSpec]
    memory: int | str = "512MiB"
    max_request: int | str | None = None

    def __post_init__(self) -> None:
        if not 0 < len(self.nodes) <= MAX_NODES:
            raise ConfigError(f"it has {len(self.nodes)} nodes; a graph has from 1 to {MAX_NODES}.")
        if not _MEMORY[0] <= self.memory_bytes <= _MEMORY[1]:
            raise ConfigError(f"memory is {self.memory!r}; it must be from {' to '.join(map(show_size, _MEMORY))}.")
        if not 0 < self.request_limit <= self.message_limit:
            raise ConfigError(f"max_request is {self.max_request!r}; it must be above 0 and at most half of memory.")
        for name, node in self.nodes.items():
            for other in node.after:
                if other not in self.nodes:
                    raise ConfigError(f"{name!r} is after {other!r}, which is no node. {suggest(other, self.nodes)}")
        self.order()
        followed = {other for node in self.nodes.values() for other in node.after}
        if len(last := [name for name in self.nodes if name not in followed]) > 1:
            raise ConfigError(
                f"nothing follows {' or '.join(map(repr, last))}, and only one node can give the answer. "
                "Add a node that is after them all."
            )

    def order(self) -> list[str]:
        """Return the nodes' names in topological order: each node comes after the nodes in its `after`."""
        try:
            return list(graphlib.TopologicalSorter({name: n.after for name, n in self.nodes.items()}).static_order())
        except graphlib.CycleError as error:
            raise ConfigError(f"the nodes {' -> '.join(error.args[1])} form a cycle. Remove one `after`.") from None

    @property
    def memory_bytes(self) -> int:
        return parse_size("memory", self.memory) // ALIGNMENT * ALIGNMENT

    @property
    def message_limit(self) -> int:
        return self.memory_bytes // 2

    @property
    def request_limit(self) -> int:
        usual = min(64 << 20, self.message_limit)
        return usual if self.max_request is None else parse_size("max_request", self.max_request)
