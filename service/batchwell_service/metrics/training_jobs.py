"""Groups the connected loaders into processes and jobs, and gives each job one verdict. It does no I/O.

A job often reads several streams in turn. What matters is then the share of its whole time that it waits for each.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from batchwell_service.metrics.trainers import Trainer
from batchwell_service.metrics.verdict import ACCEPTABLE_WAIT, Verdict

_MEMORY = 60.0  # seconds after which a wait counts 1/e as much; long enough to span a switch to validation
_NOT_SLOW = ("idle", "unknown", "trainer")
_TROUBLES = ("stalled", "stopped")


@dataclass
class _Process:
    since: float  # when the oldest of its loaders connected
    job: str = ""  # for a rank that names no job: what it has in common with the other ranks
    seconds: float = 0.0
    waited: dict[str, float] = field(default_factory=lambda: defaultdict(float))  # by stream. Both of these fade


@dataclass
class TrainingJob:
    id: str
    name: str
    processes: list[_Process] = field(default_factory=list)
    loaders: dict[str, list[Trainer]] = field(default_factory=lambda: defaultdict(list))  # by stream
    waits: dict[str, float] = field(default_factory=dict)  # the share of its time, by stream
    verdict: Verdict = field(default=Verdict("unknown", "No batch has been sent yet."))
    blamed: str | None = None  # the stream that holds it back

    def judge(self, verdicts: Mapping[str, Verdict]) -> None:
        """`verdicts` has each stream's own, from when it was last read."""
        names = sorted({*self.loaders, *(name for each in self.processes for name in each.waited)} & verdicts.keys())
        seconds = sum(each.seconds for each in self.processes) or math.inf
        self.waits = {name: min(sum(p.waited.get(name, 0) for p in self.processes) / seconds, 1) for name in names}
        slow = {name: wait for name, wait in self.waits.items() if verdicts[name].cause not in _NOT_SLOW}
        troubled = [name for name in slow if verdicts[name].cause in _TROUBLES and name in self.loaders]
        if len(names) == 1:
            self.verdict = verdicts[names[0]]
        elif troubled:
            self.blamed, own = troubled[0], verdicts[troubled[0]]
            self.verdict = own._replace(text=f"Stream {self.blamed}: {own.text}")
        elif sum(slow.values()) >= ACCEPTABLE_WAIT:
            self.blamed = blamed = max(slow, key=lambda name: slow[name])
            waits = f"The job waits for stream {blamed} {slow[blamed]:.0%} of its time."
            self.verdict = verdicts[blamed]._replace(text=f"{waits} {verdicts[blamed].text}")
        elif any(verdicts[name].cause not in ("idle", "unknown") for name in names):
            self.verdict = _kept_up(slow)

    def verdict_for(self, name: str, own: Verdict) -> Verdict:
        """Return what to say of a stream that only this job reads, so that it does not contradict the job's verdict."""
        if len(self.waits) < 2 or self.verdict.cause == "unknown":
            return own
        if self.blamed in (None, name):
            return self.verdict
        if own.cause not in _NOT_SLOW and self.waits[name] >= ACCEPTABLE_WAIT:
            return own._replace(workers_needed=None, text=f"Stream {self.blamed} holds its job back more. {own.text}")
        return Verdict("trainer", f"This stream does not hold its job back. Stream {self.blamed} does.")

    def to_json(self) -> dict[str, Any]:
        streams = [
            {"name": name, "wait_ratio": wait, "paused": all(each.is_paused for each in self.loaders.get(name, ()))}
            for name, wait in self.waits.items()
        ]
        about = {"id": self.id, "name": self.name, "trainers": len(self.processes), "streams": streams}
        return about | {"verdict": self.verdict._asdict(), "blamed": self.blamed}


def _kept_up(slow: Mapping[str, float]) -> Verdict:
    text = "Held back by the trainer. The workers keep up; speed up its step."
    if slow:
        name = max(slow, key=lambda name: slow[name])
        text += f" It waits for stream {name}, but only {slow[name]:.1%} of its whole time."
    return Verdict("trainer", text)


class TrainingJobs:
    def __init__(self) -> None:
        self.all: list[TrainingJob] = []
        self.by_stream: dict[str, TrainingJob] = {}  # of the streams that a single job reads
        self._processes: dict[str, _Process] = {}

    def hear(self, trainer: Trainer, stream: str, waited: float) -> None:
        self._processes.setdefault(trainer.process, _Process(trainer.connected_at)).waited[stream] += waited

    def look(
        self, trainers: Mapping[str, Iterable[Trainer]], verdicts: Mapping[str, Verdict], now: float, seconds: float
    ) -> None:
        """Group and judge again. `trainers` are by stream, and `seconds` have passed since the last call."""
        by_process = defaultdict[str, list[tuple[str, Trainer]]](list)
        for stream, connected in trainers.items():
            for trainer in connected:
                by_process[trainer.process].append((stream, trainer))
        self._processes = {id: self._process(id, loaders, now, seconds) for id, loaders in by_process.items()}
        jobs: dict[str, TrainingJob] = {}
        for id, loaders in by_process.items():
            process, identity = self._processes[id], loaders[-1][1].identity
            key = identity.job or process.job or id
            job = jobs.setdefault(key, TrainingJob(key, identity.job or f"the job at {identity.peer}"))
            job.processes.append(process)
            for stream, trainer in loaders:
                job.loaders[stream].append(trainer)
        self.all, readers = list(jobs.values()), defaultdict[str, list[TrainingJob]](list)
        for job in self.all:
            job.judge(verdicts)
            for stream in job.waits:
                readers[stream].append(job)
        self.by_stream = {stream: own[0] for stream, own in readers.items() if len(own) == 1}

    def _process(self, id: str, loaders: list[tuple[str, Trainer]], now: float, seconds: float) -> _Process:
        since, process = min(trainer.connected_at for _, trainer in loaders), self._processes.get(id)
        if not process or since > process.since + seconds:  # it has closed its first loaders, as between two runs
            process = _Process(since)
        fading = math.exp(-seconds / _MEMORY)
        process.seconds = _MEMORY * (1 - math.exp((process.since - now) / _MEMORY))
        for stream in process.waited:
            process.waited[stream] *= fading
        for stream, trainer in sorted(loaders, key=lambda loader: loader[1].connected_at):
            if trainer.world_size > 1:
                process.job = process.job or f"{trainer.world_size} ranks of {stream}"
        return process
