"""Everything that the dashboard and `batchwell status` show, as one JSON value."""

import itertools
import time
from typing import Any

import msgspec

import batchwell
from batchwell_service.graphs.graph import Graph
from batchwell_service.metrics.forms import Scope
from batchwell_service.metrics.monitor import Monitor
from batchwell_service.metrics.readings import MAX_TRAINERS, read_graph, read_service
from batchwell_service.metrics.stalls import find_trouble
from batchwell_service.streams.served_stream import ServedStream

_BAD_SHOWN, _SUMMARY_LINES = 20, 40


def status(monitor: Monitor, history: int) -> dict[str, Any]:
    engine = monitor.engine
    return {
        "version": batchwell.__version__,
        "started": monitor.started,
        "time": time.time(),
        "service": {reading.name: reading.value for reading in read_service(monitor)},
        "workers": [worker._asdict() for worker in monitor.usage.workers],
        "streams": [_stream(monitor, stream, history) for stream in engine.streams.values()],
        "graphs": [_graph(graph) for graph in engine.graphs.values()],
        "jobs": [job.to_json() for job in monitor.jobs.all[:MAX_TRAINERS]],
        "trainers": len({trainer.process for stream in engine.streams.values() for trainer in stream.trainers}),
        "reloads": list(engine.reloads),
        "reloading": engine.reloading and engine.reloading.to_json(),
    }


def _stream(monitor: Monitor, stream: ServedStream, history: int) -> dict[str, Any]:
    window, spec, points = monitor.window(stream), stream.plan.spec, monitor.history[stream.name]
    trainers = [
        {
            **{key: getattr(trainer, key) for key in ("rank", "world_size", "step")},
            "id": trainer.identity.id,
            "peer": trainer.identity.peer,
            "sent": trainer.sent and dict(zip(("step", "epoch", "offset"), trainer.sent, strict=True)),
            "wait_ratio": trainer.wait_share,
            "paused": trainer.is_paused,
        }
        for trainer in itertools.islice(stream.trainers, MAX_TRAINERS)
    ]
    trouble = find_trouble(monitor.engine, stream)
    return {
        "name": stream.name,
        "samples": None if stream.plan.is_generator else stream.samples,
        "fingerprint": stream.plan.fingerprint,
        "batch_size": stream.batch_size,
        "seed": str(spec.seed),  # a JSON number cannot hold every seed
        "changes": msgspec.to_builtins(stream.plan.changes),
        "verdict": monitor.verdict(stream)._asdict(),
        "samples_per_second": stream.rate.per_second(time.monotonic()),
        "batches_served": stream.batches_served,
        "queue_depth": monitor.queue_depth(stream),
        "queue_limit": monitor.queue_limit(stream),
        "cache_hits": stream.cache_hits,
        "cache_misses": stream.cache_misses,
        "wait_ratio": window.wait_share,
        "stages": window.stages or dict(stream.meter.stages),
        "batches_timed": window.built if window.stages else stream.batches_built,
        "subscriptions": len(stream.trainers),
        "trainers": trainers,
        "bad_samples": stream.bad.failed,
        "bad": [bad.to_json() | {"message": bad.message.partition("\n")[0]} for bad in stream.bad.listed[-_BAD_SHOWN:]],
        "left_out": stream.bad.left_out,
        "excluded": stream.bad.excluded,
        "excludable": stream.bad.excludable,
        "on_error": spec.on_error,
        "max_bad": stream.max_bad,
        "trouble": trouble and trouble.to_json(),
        "reached": stream.readers.furthest(time.monotonic())._asdict(),
        "marks": list(stream.contents.marks),
        "mix": stream.contents.mix(),
        "padding": stream.contents.padding(),
        "summary": stream.plan.scan_result.summary[:_SUMMARY_LINES],
        "history": list(itertools.islice(points, max(0, len(points) - history), None)),
    }


def _graph(graph: Graph) -> dict[str, Any]:
    loads: dict[str, dict[str, float]] = {}
    for reading in read_graph(Scope(), graph, time.monotonic()):
        loads.setdefault(dict(reading.scope.labels).get("node", ""), {})[reading.name] = reading.value
    about = graph.describe()
    return about | {"load": loads[""], "nodes": [node | {"load": loads[node["name"]]} for node in about["nodes"]]}
