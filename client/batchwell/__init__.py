"""The trainer's side of batchwell, a data service in which every batch has a URL."""

import importlib
from types import ModuleType

from batchwell.batch import Info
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
from batchwell.graph import AsyncGraph, Graph
from batchwell.launch import Service, serve
from batchwell.loader import AsyncLoader, Loader
from batchwell.local_loader import local
from batchwell.report import Reporter

__version__ = "0.1.0"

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


def __getattr__(name: str) -> ModuleType:
    """The adapters import their frameworks, so they load on first use."""
    if name in ("keras", "lightning", "transformers"):
        return importlib.import_module(f"batchwell.{name}")
    raise AttributeError(f"module 'batchwell' has no attribute {name!r}")
