"""Parses a config's streams and graphs, and checks their names and their references to each other."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from batchwell.errors import ConfigError, suggest
from batchwell_workers.graphs.spec import GraphSpec, NodeSpec
from batchwell_workers.protocol.changes import read_changes
from batchwell_workers.protocol.params import parse
from batchwell_workers.protocol.spec import StreamSpec

MAX_DEFINED = 1024
_NAME = re.compile(r"\w[\w.-]{0,127}")


def read_definitions(streams: Any, graphs: Any) -> tuple[dict[str, StreamSpec], dict[str, GraphSpec]]:
    if not (streams or graphs):
        raise ConfigError('no stream is defined. Add [streams.train], with source = { type = "images", path = "..." }.')
    _check_tables("stream", streams, "source", "[streams.train]")
    _check_tables("graph", graphs, "nodes", "[graphs.classify.nodes.prepare]")
    specs = {name: parse(table, StreamSpec, f"streams.{name}") for name, table in streams.items()}
    plans = {name: _graph(table, f"graphs.{name}", specs) for name, table in graphs.items()}
    for name, spec in specs.items():
        read_changes(name, spec)
        _check_children(name, spec, specs)
        if spec.graph is not None:
            _check_teacher(name, spec.graph, plans)
    return specs, plans


def _check_tables(kind: str, tables: Any, inner: str, example: str) -> None:
    if not isinstance(tables, Mapping):
        raise ConfigError(f"{kind}s is {tables!r:.80}; it must hold named tables, as in {example}.")
    if len(tables) > MAX_DEFINED:
        raise ConfigError(f"there are {len(tables)} {kind}s; the limit is {MAX_DEFINED}.")
    if isinstance(tables.get(inner), Mapping) and inner not in tables[inner]:
        raise ConfigError(f"[{kind}s] lacks a {kind}'s name. Write {example}.")
    for name in tables:
        if not _NAME.fullmatch(name):
            raise ConfigError(f"the {kind} name {name!r} must be up to 128 letters, digits, '_', '-' and '.'.")
    try:
        msgspec.msgpack.encode(tables)
    except OverflowError:
        raise ConfigError(f"a {kind} holds a whole number that does not fit in 64 bits. Use a smaller one.") from None
    except UnicodeError:
        raise ConfigError(f"a {kind} holds text that is not valid UTF-8. Rename that file, or link to it.") from None


def _graph(table: Any, where: str, streams: Mapping[str, StreamSpec]) -> GraphSpec:
    if isinstance(table, Mapping) and "nodes" in table:
        _check_tables("node", table["nodes"], "", f"[{where}.nodes.prepare]")
        nodes = {name: parse(node, NodeSpec, f"{where}.nodes.{name}") for name, node in table["nodes"].items()}
        for name, node in nodes.items():
            if node.stream is not None and node.stream not in streams:
                hint = suggest(node.stream, streams)
                raise ConfigError(f"{where}.nodes.{name}: stream is {node.stream!r}, which is no stream. {hint}")
            if node.stream is not None and streams[node.stream].kind == "mix":
                raise ConfigError(f"{where}.nodes.{name}: stream {node.stream!r} is a mix. Name one of its children.")
        table = {**table, "nodes": nodes}
    return parse(table, GraphSpec, where)


def _check_children(name: str, spec: StreamSpec, specs: Mapping[str, StreamSpec]) -> None:
    for child in spec.children:
        if child not in specs:
            raise ConfigError(f"streams.{name} mixes {child!r}, which is no stream. {suggest(child, specs)}")
        if specs[child].kind in ("mix", "generator"):
            raise ConfigError(f"streams.{name} mixes {child!r}, a {specs[child].kind}. Name streams that have ids.")
        if specs[child].changes:
            raise ConfigError(
                f"streams.{name}: its child {child!r} has changes, but a mix reads through a child's epochs at its own "
                "pace. Make the changed stream a new child, in a new phase. To exclude, use the mix's own changes."
            )
        if specs[child].graph not in (None, spec.graph):
            raise ConfigError(
                f"streams.{name}: its child {child!r} has a graph, which takes whole batches. Set it here."
            )


def _check_teacher(stream: str, name: str, graphs: Mapping[str, GraphSpec]) -> None:
    if name not in graphs:
        raise ConfigError(f"streams.{stream}: graph is {name!r}, which is no graph. {suggest(name, graphs)}")
    if remote := [key for key, node in graphs[name].nodes.items() if node.url is not None]:
        raise ConfigError(
            f"streams.{stream}: its graph {name!r} has a url in node {remote[0]!r}. What answers there can change "
            "unseen, and an address must always mean the same bytes. Use a model file."
        )
