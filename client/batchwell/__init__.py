"""The client of batchwell, a data service for ML training in which every batch has a URL.

- `Loader` and `AsyncLoader` read batches from a running service.
- `local()` replaces a PyTorch DataLoader. It serves a Dataset object from a private service.
- `serve()` starts a service from a config or a data path, as a child process.
- `Graph` and `AsyncGraph` send inference requests to a service.
- `Reporter` logs a run's metrics and pictures.
- `flatten_packed()` prepares a batch of packed tokens for variable-length attention.
- `sample_info()` tells code in a worker which sample it is building.
- The modules `keras`, `lightning`, `transformers` and `trl` adapt these to their frameworks.

All of the package's exceptions derive from `Error`.
"""

import importlib.util
from typing import TYPE_CHECKING

from batchwell import _moved
from batchwell._sample_info import sample_info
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
    from batchwell.packed import flatten_packed
    from batchwell.report import Reporter

__version__ = "0.2.0"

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
    "flatten_packed",
    "local",
    "sample_info",
    "serve",
]

# Imported on first use. Workers import this package only for frames and errors, and need no asyncio, TLS or HTTP.
_LAZY_MODULES = {
    "AsyncGraph": "graph",
    "AsyncLoader": "loader",
    "Graph": "graph",
    "Loader": "loader",
    "Reporter": "report",
    "Service": "_local.child_service",
    "flatten_packed": "packed",
    "local": "_local.local_loader",
    "serve": "_local.child_service",
}

if not TYPE_CHECKING:  # a type checker that saw __getattr__ would accept any name

    def __getattr__(name: str) -> object:
        if name in _LAZY_MODULES:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
            return globals()[name]
        if name.isidentifier() and importlib.util.find_spec(f"{__name__}.{name}"):  # such as the frameworks' adapters
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
