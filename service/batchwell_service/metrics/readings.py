"""Defines every metric, and reads its current value."""

import itertools
import time
from collections.abc import Collection, Iterator
from statistics import fmean

from batchwell_service.graphs.graph import Graph
from batchwell_service.graphs.load import PERCENTILES, percentile
from batchwell_service.metrics.forms import Reading, Scope
from batchwell_service.metrics.monitor import Monitor
from batchwell_service.metrics.verdict import CAUSES
from batchwell_service.runs.run_store import Runs
from batchwell_service.streams.served_stream import ServedStream

MAX_RUN_VALUES = 5000
MAX_TRAINERS = 256  # trainers of one stream that get their own readings


def read(monitor: Monitor, runs: Runs) -> Iterator[Reading]:
    engine, service, now = monitor.engine, Scope(), time.monotonic()
    for name, stream in engine.streams.items():
        yield from _read_stream(service.within("stream", name), stream, monitor, now)
    for name, graph in engine.graphs.items():
        yield from read_graph(service.within("graph", name, "graph_"), graph, now)
    yield from read_service(monitor)
    yield from read_runs(runs)


def read_service(monitor: Monitor) -> Iterator[Reading]:
    engine, service, usage = monitor.engine, Scope(), monitor.usage
    used = engine.scheduler.store.allocator.used + sum(feed.allocator.used for feed in engine.feeds.values())
    pools = [engine.pool, *(node.pool for graph in engine.graphs.values() for node in graph.nodes.values())]
    yield service.gauge("workers/alive", sum(len(pool.ready) for pool in pools), "Workers that can take work.")
    yield service.counter(
        "workers/restarts", sum(pool.restarts for pool in pools), "Workers started in place of others."
    )
    yield service.gauge("workers/busy_ratio", monitor.pool_use(), "Share of the streams' workers' time spent building.")
    yield service.counter("workers/cpu_seconds", usage.worker_cpu_seconds, "CPU time of all workers.")
    yield service.gauge("workers/private_bytes", sum(worker.bytes for worker in usage.workers), "Workers' own memory.")
    yield service.counter("service/cpu_seconds", time.process_time(), "CPU time of the service's own process.")
    yield service.gauge("service/cpu_ratio", usage.service.cpu, "Share of one core that the service's process uses.")
    yield service.gauge("service/private_bytes", usage.service.bytes, "Unshared memory of the service's process.")
    yield service.gauge("memory/bytes", used, "Bytes of the arena in use, shared frames included.")
    yield service.gauge("memory/limit_bytes", engine.config.server.memory_bytes, "Bytes of the whole arena.")
    yield service.gauge("cache/bytes", engine.cache.used, "Bytes of decoded samples.")
    yield service.gauge("cache/limit_bytes", engine.cache.size, "Bytes that the cache may take.")
    yield service.counter("connections/reset", engine.connections_reset, "Stalled connections cut for their space.")


def _read_stream(of: Scope, stream: ServedStream, monitor: Monitor, now: float) -> Iterator[Reading]:
    meter, verdict = stream.meter, monitor.verdict(stream)
    yield of.counter("batches_built", stream.batches_built, "Batches that workers finished.")
    yield of.counter("batches_served", stream.batches_served, "Batches sent to trainers.")
    yield of.counter("samples_served", stream.samples_served, "Rows sent to trainers.")
    yield of.counter("served_bytes", stream.bytes_served, "Bytes of the batches sent.")
    yield of.gauge("samples_per_second", stream.rate.per_second(now), "Rows sent a second, over the last 10 s.")
    yield of.gauge("queue_depth", monitor.queue_depth(stream), "Finished batches in subscriptions' queues.")
    yield of.gauge("subscriptions", len(stream.trainers), "Connected trainers.")
    yield of.counter("bad_samples", stream.bad.failed, "Different samples that failed.")
    yield of.counter("cache_hits", stream.cache_hits, "Samples or frames that the cache had.")
    yield of.counter("cache_misses", stream.cache_misses, "Cacheable samples or frames that the cache lacked.")
    yield of.counter("build_seconds", meter.building, "Time that workers spent on this stream.")
    yield of.counter(
        "blocked_on_workers_seconds", meter.starved.total(now), "Time that subscriptions waited for a batch."
    )
    yield of.counter("blocked_on_trainers_seconds", meter.held_up(now), "Time subscriptions waited for a trainer.")
    yield of.counter("trainer_wait_seconds", meter.trainers_waited, "Time that trainers say they waited for data.")
    yield of.gauge("trainer_wait_ratio", monitor.window(stream).wait_share or 0, "Share of time that trainers wait.")
    yield of.gauge("workers_needed", verdict.workers_needed or 0, "Workers that would keep up; 0 if unknown.")
    for cause in CAUSES:
        by = Scope(f"{of.path}held_back_by/{cause}", "held_back", (*of.labels, ("by", cause)))
        yield by.gauge("", int(cause == verdict.cause), "1 for the verdict's cause.")
    for name, seconds in meter.stages.items():
        yield of.within("stage", name, "stage_").counter("seconds", seconds, "Time in one stage of making a batch.")
    for trainer in stream.trainers:
        if trainer.number < MAX_TRAINERS and trainer.wait_share is not None:
            at = of.within("trainer", str(trainer.number), "trainer_own_")
            yield at.gauge("rank", trainer.rank, "The rank of the trainer that has this number now.")
            yield at.gauge("wait_ratio", trainer.wait_share, "Share of recent time this trainer waited for data.")


def read_graph(of: Scope, graph: Graph, now: float) -> Iterator[Reading]:
    yield of.counter("answered", graph.answered, "Requests answered.")
    yield of.counter("failed", graph.failed, "Requests that ended in an error.")
    yield of.counter("refused", graph.refused, "Requests refused for overload.")
    yield of.gauge("requests_per_second", graph.rate.per_second(now), "Answers a second, over the last 10 s.")
    yield of.gauge("in_flight", len(graph.flow.requests), "Requests inside the graph.")
    yield of.gauge("held_bytes", graph.flow.memory.held, "Bytes of requests and of nodes' outputs.")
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
    """Yield the latest values of runs, starting with the runs that reported most recently."""
    latest = ((run.name, point) for run in runs.recent() for point in run.latest.values())
    for name, point in itertools.islice(latest, MAX_RUN_VALUES):
        of = Scope(f"runs/{name}/{point['metric']}", "run_value", (("run", name), ("metric", point["metric"])))
        place: dict[str, int] = {key: point[key] for key in ("step", "epoch") if key in point}
        yield Reading(of, "", point["value"], "What a trainer reported last.", False, place)


def _latencies(of: Scope, recent: Collection[float]) -> Iterator[Reading]:
    for rank in PERCENTILES:
        yield of.gauge(f"latency_p{rank}_seconds", percentile(recent, rank), "Recent latency, waits included.")
