"""The trainer's side of batchwell, a data service in which every batch has a URL."""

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
from batchwell.launch import Service, local, serve
from batchwell.loader import AsyncLoader, Loader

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
    "RequestError",
    "SampleError",
    "Service",
    "ServiceError",
    "StreamChanged",
    "Unavailable",
    "local",
    "serve",
]
