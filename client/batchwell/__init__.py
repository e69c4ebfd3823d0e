"""The trainer's side of batchwell, a data service in which every batch has a URL."""

import importlib.util
from typing import TYPE_CHECKING

from batchwell import _moved
from batchwell._wire.batch import Info
from batchwell.errors import (
    ConfigError,
    Error,
    NoAddress,
    NodeError,
    ProtocolError,
    RequestError,
    SampleError,
    ServiceError,
    StreamChanged,
    Unavailable,
)

if TYPE_CHECKING:
    from batchwell._local.child_service import Service, serve
    from batchwell._local.local_loader import local
    from batchwell.graph import AsyncGraph, Graph
    from batchwell.loader import AsyncLoader, Loader
    from batchwell.report import Reporter

__version__ = "0.1.0"

_moved.install()

__all__ = [
    "AsyncGraph",
    "AsyncLoader",
    "ConfigError",
    "Error",
    "Graph",
    "Info",
    "Loader",
    "NoAddress",
    "NodeError",
    "ProtocolError",
    "Reporter",
    "RequestError",
    "SampleError",
    "Service",
    "ServiceError",
    "StreamChanged",
    "Unavailable",
    "local",
    "serve",
]

# Loaded on first use: every worker imports this package for its frames and errors, and needs no asyncio, TLS or HTTP.
_HOMES = {
    "AsyncGraph": "graph",
    "AsyncLoader": "loader",
    "Graph": "graph",
    "Loader": "loader",
    "Reporter": "report",
    "Service": "_local.child_service",
    "local": "_local.local_loader",
    "serve": "_local.child_service",
}

if not TYPE_CHECKING:  # or a type checker would take any name

    def __getattr__(name: str) -> object:
        if name in _HOMES:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
            return globals()[name]
        if name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}"):  # such as the frameworks' adapters
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
