"""The live counters, as FloydHub-style lines and in Prometheus's text format."""

import itertools
import json
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from statistics import fmean
from typing import NamedTuple

from batchwell_service.engine import Engine
from batchwell_service.graphs.graph import Graph
from batchwell_service.graphs.load import PERCENTILES, percentile
from batchwell_service.jobs import State
from batchwell_service.runs import Runs

MAX_RUN_VALUES = 5000
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})


class Scope(NamedTuple):
    """What a reading is about: the start of its name, and in Prometheus's format its prefix and labels."""

    path: str = ""
    prefix: str = ""
    labels: tuple[tuple[str, str], ...] = ()

    def within(self, kind: str, name: str, prefix: str = "") -> "Scope":
        return Scope(f"{self.path}{kind}s/{name}/", prefix, (*self.labels, (kind, name)))

    def gauge(self, name: str, value: float, help: str) -> "Reading":
        return Reading(self, name, round(value, 6), help, False)

    def counter(self, name: str, value: float, help: str) -> "Reading":
        return Reading(self, name, round(value, 6), help, True)


class Reading(NamedTuple):
    scope: Scope
    name: str
    value: float
    help: str
    is_counter: bool
    place: Mapping[str, int] = {}  # its step or epoch

    def to_dict(self) -> dict[str, str | float]:
        return {"metric": self.scope.path + self.name, "value": self.value, **self.place}


def read(engine: Engine) -> Iterator[Reading]:
    service, now = Scope(), time.monotonic()
    for name, stream in engine.streams.items():
        of = service.within("stream", name)
        accounts = engine.scheduler.accounts.get(name, {})
        depth = sum(job.state is State.READY for account in accounts for job in account.jobs.values())
        subscriptions = len(accounts)
        if feed := engine.feeds.get(name):
            depth, subscriptions = sum(bool(frame.size) for frame in feed.frames), len(feed.subscriptions)
        yield of.counter("batches_built", stream.batches_built, "Batches that workers finished.")
        yield of.counter("batches_served", stream.batches_served, "Batches sent to trainers.")
        yield of.counter("samples_served", stream.samples_served, "Rows sent to trainers.")
        yield of.counter("served_bytes", stream.bytes_served, "Bytes of the batches sent.")
        yield of.gauge("samples_per_second", stream.rate.per_second(now), "Rows sent a second, over the last ten.")
        yield of.gauge("queue_depth", depth, "Finished batches in subscriptions' queues.")
        yield of.gauge("subscriptions", subscriptions, "Open subscriptions.")
        yield of.counter("bad_samples", len(stream.bad_ids), "Different samples that failed.")
    for name, graph in engine.graphs.items():
        yield from _read_graph(service.within("graph", name, "graph_"), graph, now)
    used = engine.scheduler.store.allocator.used + sum(feed.allocator.used for feed in engine.feeds.values())
    pools = [engine.pool, *(node.pool for graph in engine.graphs.values() for node in graph.nodes.values())]
    yield service.gauge("workers/alive", sum(len(pool.ready) for pool in pools), "Workers that can take work.")
    yield service.counter(
        "workers/restarts", sum(pool.restarts for pool in pools), "Workers started in place of others."
    )
    yield service.gauge("memory/bytes", used, "Bytes of the arena in use, shared frames included.")
    yield service.gauge("memory/limit_bytes", engine.config.server.memory_bytes, "Bytes of the whole arena.")
    yield service.counter("connections/reset", engine.connections_reset, "Stalled connections cut for their space.")


def _read_graph(of: Scope, graph: Graph, now: float) -> Iterator[Reading]:
    yield of.counter("answered", graph.answered, "Requests answered.")
    yield of.counter("failed", graph.failed, "Requests that ended in an error.")
    yield of.counter("refused", graph.refused, "Requests refused for overload.")
    yield of.gauge("requests_per_second", graph.rate.per_second(now), "Answers a second, over the last ten.")
    yield of.gauge("in_flight", len(graph.flow.requests), "Requests inside the graph.")
    yield of.gauge("held_bytes", graph.flow.holdings.held, "Bytes of requests and of nodes' outputs.")
    yield from _latencies(of, graph.latencies)
    for name, node in graph.nodes.items():
        at, load = of.within("node", name, "node_"), node.load
        yield at.gauge("queue_depth", node.depth, "Requests that have all their inputs and wait for a worker.")
        yield at.gauge("joining", node.channel.joining, "Requests that have some of their inputs.")
        yield at.gauge("batch_size", fmean(load.batch_sizes or [0]), "Mean requests in a recent call.")
        yield at.gauge("busy_ratio", min(load.busy.per_second(now) / node.pool.size, 1), "Share of its workers' time.")
        yield at.gauge("wait_p50_seconds", percentile(load.waits, 50), "Median of recent waits for a worker.")
        yield at.gauge("workers", len(node.pool.ready), "Workers that can take a call.")
        yield at.counter("requests", load.requests, "Requests run, second tries included.")
        yield at.counter("failures", load.failures, "Tries that failed.")
        yield at.counter("restarts", node.pool.restarts, "Workers started in place of others.")
        yield from _latencies(at, load.latencies)


def read_runs(runs: Runs) -> Iterator[Reading]:
    """The latest values, starting with the runs that reported last."""
    latest = ((run.name, point) for run in runs.recent() for point in run.latest.values())
    for name, point in itertools.islice(latest, MAX_RUN_VALUES):
        of = Scope(f"runs/{name}/{point['metric']}", "run_value", (("run", name), ("metric", point["metric"])))
        place: dict[str, int] = {key: point[key] for key in ("step", "epoch") if key in point}
        yield Reading(of, "", point["value"], "What a trainer reported last.", False, place)


def _latencies(of: Scope, recent: Collection[float]) -> Iterator[Reading]:
    for rank in PERCENTILES:
        yield of.gauge(f"latency_p{rank}_seconds", percentile(recent, rank), "Of recent requests, waits included.")


def as_lines(readings: Iterable[Reading]) -> str:
    return "".join(json.dumps(reading.to_dict(), allow_nan=False) + "\n" for reading in readings)


def as_json(readings: Iterable[Reading]) -> str:
    return json.dumps([reading.to_dict() for reading in readings], allow_nan=False)


def as_prometheus(readings: Iterable[Reading]) -> str:
    families: dict[str, list[str]] = {}
    for reading in readings:
        name = f"batchwell_{reading.scope.prefix}{reading.name.replace('/', '_')}{'_total' * reading.is_counter}"
        kind = "counter" if reading.is_counter else "gauge"
        lines = families.setdefault(name, [f"# HELP {name} {reading.help}", f"# TYPE {name} {kind}"])
        labels = ",".join(f'{key}="{text.translate(_ESCAPES)}"' for key, text in reading.scope.labels)
        lines.append(f"{name}{{{labels}}} {reading.value}" if labels else f"{name} {reading.value}")
    return "".join(f"{line}\n" for lines in families.values() for line in lines)
