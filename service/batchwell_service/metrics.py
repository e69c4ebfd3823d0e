"""The live counters, as FloydHub-style lines and in Prometheus's text format."""

import json
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from batchwell_service.engine import Engine
from batchwell_service.jobs import State


class Reading(NamedTuple):
    name: str
    value: float
    help: str
    is_counter: bool = False
    stream: str | None = None

    def to_dict(self) -> dict[str, str | float]:
        name = self.name if self.stream is None else f"streams/{self.stream}/{self.name}"
        return {"metric": name, "value": self.value}


def read(engine: Engine) -> Iterator[Reading]:
    for name, stream in engine.streams.items():
        accounts = engine.scheduler.accounts.get(name, {})
        depth = sum(job.state is State.READY for account in accounts for job in account.jobs.values())
        subscriptions = len(accounts)
        if feed := engine.feeds.get(name):
            depth, subscriptions = sum(bool(frame.size) for frame in feed.frames), len(feed.subscriptions)
        rate = round(stream.rate.per_second(time.monotonic()), 1)
        yield Reading("batches_built", stream.batches_built, "Batches that workers finished.", True, name)
        yield Reading("batches_served", stream.batches_served, "Batches sent to trainers.", True, name)
        yield Reading("samples_served", stream.samples_served, "Rows sent to trainers.", True, name)
        yield Reading("served_bytes", stream.bytes_served, "Bytes of the batches sent.", True, name)
        yield Reading("samples_per_second", rate, "Rows sent a second, over the last ten.", False, name)
        yield Reading("queue_depth", depth, "Finished batches in subscriptions' queues.", False, name)
        yield Reading("subscriptions", subscriptions, "Open subscriptions.", False, name)
        yield Reading("bad_samples", len(stream.bad_ids), "Different samples that failed.", True, name)
    used = engine.scheduler.store.allocator.used + sum(feed.allocator.used for feed in engine.feeds.values())
    yield Reading("workers/alive", len(engine.pool.ready), "Workers that can build.")
    yield Reading("workers/restarts", engine.pool.restarts, "Workers started in place of others.", True)
    yield Reading("memory/bytes", used, "Bytes of the arena in use, shared frames included.")
    yield Reading("memory/limit_bytes", engine.config.server.memory_bytes, "Bytes of the whole arena.")
    yield Reading("connections/reset", engine.connections_reset, "Stalled connections cut for their space.", True)


def as_lines(readings: Iterable[Reading]) -> str:
    return "".join(json.dumps(reading.to_dict(), allow_nan=False) + "\n" for reading in readings)


def as_json(readings: Iterable[Reading]) -> str:
    return json.dumps([reading.to_dict() for reading in readings], allow_nan=False)


def as_prometheus(readings: Iterable[Reading]) -> str:
    families: dict[str, list[str]] = {}
    for reading in readings:
        name = f"batchwell_{reading.name.replace('/', '_')}{'_total' * reading.is_counter}"
        kind = "counter" if reading.is_counter else "gauge"
        lines = families.setdefault(name, [f"# HELP {name} {reading.help}", f"# TYPE {name} {kind}"])
        label = "" if reading.stream is None else f"{{stream={json.dumps(reading.stream, ensure_ascii=False)}}}"
        lines.append(f"{name}{label} {reading.value}")
    return "".join(f"{line}\n" for lines in families.values() for line in lines)
