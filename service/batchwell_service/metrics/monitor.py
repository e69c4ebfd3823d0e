"""Polls the engine once a second, and keeps the history that verdicts and charts need."""

import asyncio
import time
from collections import defaultdict, deque
from typing import NamedTuple

from batchwell_service.config.cgroups import usable_cpus
from batchwell_service.engine import Engine
from batchwell_service.metrics.stalls import find_trouble
from batchwell_service.metrics.training_jobs import TrainingJobs
from batchwell_service.metrics.usage import Usage
from batchwell_service.metrics.verdict import Setup, Verdict, Window, judge
from batchwell_service.scheduling.jobs import State
from batchwell_service.streams.served_stream import ServedStream

INTERVAL = 1.0
HISTORY = 300  # polls
_WINDOW, _LONGEST_WINDOW = 10, 120  # polls; slow batches need the longer window
_SMOOTHED = 3  # polls over which a chart's rate is averaged
_ENOUGH = 4  # builds that a window should hold


class Point(NamedTuple):
    time: float
    samples_per_second: float
    queue_depth: int


class Monitor:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.usage, self.started = engine, Usage(), time.time()
        self.history: dict[str, deque[Point]] = defaultdict(lambda: deque(maxlen=HISTORY))
        self._totals: dict[str, deque[Window]] = defaultdict(lambda: deque(maxlen=_LONGEST_WINDOW))
        self._cpus, self._cpu = usable_cpus(), time.process_time()
        self._answered, self._polled_at, self._building, self._use = 0, time.monotonic(), 0.0, 0.0
        self._served: dict[str, int] = defaultdict(int)
        self.jobs, self._watched = TrainingJobs(), engine.streams
        self._retired_building = 0.0  # of the streams that reloads have removed or replaced
        self._when_read: dict[str, Verdict] = {}  # each stream's own verdict, from when it was last being read

    async def run(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL)
            self.look()

    def look(self) -> None:
        """Poll the engine once, and add the measurements to the history."""
        engine, now = self.engine, time.monotonic()
        seconds, self._polled_at = now - self._polled_at, now
        self.usage.look({worker.process.pid: role for worker, role in engine.roles()}, seconds)
        self._forget_replaced()
        self._share_out_cpu()
        engine.cache.yield_to_others()
        building = self._pool_building()
        # A build's time is counted only when it ends, so workers on a slow or stalled batch would seem idle.
        on_long_builds = sum(worker.has_worked_since(now - seconds) for worker in engine.pool.workers)
        busy = max(on_long_builds, (building - self._building) / seconds)
        self._use += (min(1, busy / (engine.pool.size or 1)) - self._use) / 3
        self._building = building
        for name, stream in engine.streams.items():
            stream.trainers.forget_silent(now)
            totals, now_totals = self._totals[name], self._total(stream, now, building)
            before = totals[-min(_SMOOTHED, len(totals))] if totals else now_totals
            rate = (now_totals.samples - before.samples) / (now - before.seconds or 1)
            self.history[name].append(Point(round(time.time(), 1), round(rate, 1), self.queue_depth(stream)))
            totals.append(now_totals)
        self._judge_jobs(now, seconds)

    def _forget_replaced(self) -> None:
        """Catch up with a reload. A stream that it has put in another's place counts from zero."""
        streams = self.engine.streams
        if streams is self._watched:
            return
        for name, stream in self._watched.items():
            if streams.get(name) is not stream:
                self._retired_building += stream.meter.building
                for table in (self._totals, self._served, self._when_read):
                    table.pop(name, None)
            if name not in streams:
                self.history.pop(name, None)
        self._watched = streams

    def _judge_jobs(self, now: float, seconds: float) -> None:
        streams, verdicts = self.engine.streams, {}
        for name, stream in streams.items():
            if name not in self._when_read or any(not trainer.is_paused for trainer in stream.trainers):
                self._when_read[name] = self._own_verdict(stream)
            trouble = find_trouble(self.engine, stream)
            verdicts[name] = trouble.verdict() if trouble else self._when_read[name]
        self.jobs.look({name: stream.trainers for name, stream in streams.items()}, verdicts, now, seconds)

    def pool_use(self) -> float:
        return self._use

    def queue_depth(self, stream: ServedStream) -> int:
        if feed := self.engine.feeds.get(stream.name):
            return sum(bool(frame.size) for frame in feed.frames)
        accounts = self.engine.scheduler.accounts.get(stream.plan.fingerprint, {})
        return sum(job.state is State.READY for account in accounts for job in account.jobs.values())

    def queue_limit(self, stream: ServedStream) -> int:
        """Return how many batches may be ready. With `queue = "auto"`, quick batches get longer queues."""
        most = self.engine.config.server.most_queue
        if stream.plan.is_generator:
            return most
        accounts = self.engine.scheduler.accounts.get(stream.plan.fingerprint, {})
        return max(most * max(1, len(stream.trainers)), sum(len(account.jobs) for account in accounts))

    def window(self, stream: ServedStream) -> Window:
        """Return a stream's recent activity. If its batches are slow, the window reaches further back."""
        self._forget_replaced()
        last, totals = self._total(stream, time.monotonic(), self._pool_building()), self._totals[stream.name]
        first = totals[-min(_WINDOW, len(totals))] if totals else last
        if last.starved - first.starved > _WINDOW / 10:
            for earlier in list(totals)[-_WINDOW::-1]:
                if last.built - first.built >= _ENOUGH:
                    break
                first = earlier
        stages = {name: seconds - first.stages.get(name, 0.0) for name, seconds in last.stages.items()}
        sums = [new - old for new, old in zip(last[:-1], first[:-1], strict=True)]
        return Window._make([*sums, {name: seconds for name, seconds in stages.items() if seconds > 0}])

    def verdict(self, stream: ServedStream) -> Verdict:
        """Return what holds a stream back. If its job also reads other streams, that is judged for the whole job."""
        if trouble := find_trouble(self.engine, stream):
            return trouble.verdict()
        job, own = self.jobs.by_stream.get(stream.name), self._own_verdict(stream)
        is_current = job and not (job.blamed == stream.name and job.verdict.cause in ("stalled", "stopped"))
        return job.verdict_for(stream.name, own) if job and is_current else own

    def _own_verdict(self, stream: ServedStream) -> Verdict:
        engine, server, feed = self.engine, self.engine.config.server, self.engine.feeds.get(stream.name)
        workers = feed.size if feed else engine.pool.size
        setup = Setup(
            max(len(stream.trainers), sum(each.subscriptions for each in stream.trainers)),
            workers,
            self._cpus,
            server.most_queue,
            server.memory_bytes,
            not stream.trainers or any(each.identity.has_queue for each in stream.trainers),
        )
        return judge(self.window(stream), setup)

    def _pool_building(self) -> float:
        """Return the seconds that the pool's workers have spent building since the service started."""
        in_pool = (stream for stream in self.engine.streams.values() if not stream.plan.is_generator)
        return self._retired_building + sum(stream.meter.building for stream in in_pool)

    def _total(self, stream: ServedStream, now: float, pool_building: float) -> Window:
        meter, feed = stream.meter, self.engine.feeds.get(stream.name)
        return Window(
            now,
            meter.attended.covered(now),
            meter.starved.covered(now),
            stream.batches_built,
            stream.samples_served,
            stream.bytes_served,
            meter.building,
            meter.blocked,
            meter.trainers_waited,
            meter.trainers_elapsed,
            self.engine.scheduler.space_shortages[stream.plan.fingerprint],
            meter.building if feed else pool_building,
            time.process_time(),
            meter.trainers_paused,
            dict(meter.stages),
        )

    def _share_out_cpu(self) -> None:
        """Divide the service's CPU time among the streams' `send` stages, by the number of batches that each sent.

        It cannot be measured directly, because the event loop's writes have no single caller.
        """
        streams, cpu = self.engine.streams, time.process_time()
        answered = sum(graph.answered for graph in self.engine.graphs.values())
        sent = {name: stream.batches_served - self._served[name] for name, stream in streams.items()}
        for name, count in sent.items():
            if count:
                streams[name].meter.stages["send"] += (
                    (cpu - self._cpu) * count / (sum(sent.values()) + answered - self._answered)
                )
                self._served[name] += count
        self._cpu, self._answered = cpu, answered
