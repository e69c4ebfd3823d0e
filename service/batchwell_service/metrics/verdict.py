"""Works out what holds a stream back, and what to try next. It does no I/O."""

import math
from typing import NamedTuple

from batchwell.errors import counted
from batchwell_workers.protocol.units import show_size

CAUSES = ("idle", "unknown", "trainer", "op", "storage", "network", "memory", "queue", "service", "stalled", "stopped")

ACCEPTABLE_WAIT = 0.05  # a trainer that waits less than this share of its time is not short of data
_HEADROOM = 1.1


class Window(NamedTuple):
    """What happened to a stream in the last few seconds."""

    seconds: float = 0.0
    attended: float = 0.0  # seconds in which any trainer was connected
    starved: float = 0.0  # seconds in which any subscription waited for the workers
    built: int = 0
    samples: int = 0
    bytes: int = 0
    building: float = 0.0
    blocked: float = 0.0
    trainers_waited: float = 0.0
    trainers_elapsed: float = 0.0
    space_shortages: int = 0  # builds that were postponed for lack of space
    pool_building: float = 0.0  # workers' seconds on all streams
    service_cpu: float = 0.0
    trainers_paused: float = 0.0  # seconds in which they read another stream. `trainers_elapsed` leaves those out
    stages: dict[str, float] = {}  # noqa: RUF012

    @property
    def wait_share(self) -> float | None:
        return self.trainers_waited / self.trainers_elapsed if self.trainers_elapsed else None

    @property
    def active(self) -> float:
        """The seconds in which trainers were reading this stream."""
        reported = self.trainers_elapsed + self.trainers_paused
        return self.attended * self.trainers_elapsed / reported if reported else self.attended


class Setup(NamedTuple):
    subscriptions: int
    workers: int
    cpus: int
    queue: int
    memory: int
    has_queues: bool = True  # False if all trainers ask for single batches, so that `queue` does not apply


class Verdict(NamedTuple):
    cause: str
    text: str
    workers_needed: int | None = None
    stage: str | None = None


def judge(window: Window, setup: Setup) -> Verdict:
    if not setup.subscriptions and not window.samples:
        return Verdict("idle", "No trainer is connected.")
    if window.trainers_paused and not window.trainers_elapsed:
        return Verdict("idle", "Its trainer is reading another stream.")
    if not (active := window.active) or not (window.samples or window.starved < active / 2):
        return Verdict("unknown", "No batch has been sent yet.")
    wait, starved, busy = window.wait_share, window.starved / active, window.building / active
    if wait is not None and wait < ACCEPTABLE_WAIT:
        enough = max(1, min(math.ceil(busy * _HEADROOM), setup.workers))
        spare = f"{counted(enough, 'worker')} would keep up" if enough < setup.workers else "The workers keep up"
        text = f"Held back by the trainer, which waits for data {wait:.0%} of its time. {spare}; speed up its step."
        return Verdict("trainer", text, enough)
    if starved < (ACCEPTABLE_WAIT if wait is None else wait) / 2:
        return _on_the_way(window, active, wait)
    return _in_the_workers(window, setup, active, starved if wait is None else wait, wait is not None)


def _on_the_way(window: Window, active: float, wait: float | None) -> Verdict:
    """Return the verdict for a stream whose batches are ready in time, so that the delay lies in their delivery."""
    rate = f"{window.bytes / active / 1e6:,.1f} MB/s"
    if window.service_cpu > 0.85 * window.seconds:
        text = f"Held back by the service's own process, which fills a core at {rate}. Use larger batches, or replicas."
        return Verdict("service", text)
    if wait is None:
        text = f"Held back by the trainer or its link: batches are ready, and it takes {rate}. The workers keep up."
        return Verdict("trainer", text)
    return Verdict(
        "network",
        f"Held back by the network: batches are ready, but the link carries {rate} and the trainer waits {wait:.0%} of "
        "its time. Send uint8 and normalize in the trainer, try compress=True, or move the service nearer.",
    )


def _in_the_workers(window: Window, setup: Setup, active: float, wait: float, is_reported: bool) -> Verdict:
    """Return the verdict for a stream whose trainers wait for batches to be built."""
    use, busy = window.pool_building / window.attended / setup.workers, window.building / active
    use = max(use, busy / setup.workers)  # while its trainers were paused, the workers had other work or none
    if use < 0.75 and window.space_shortages > window.built / 4:
        size = show_size(window.bytes / max(window.built, 1))
        return Verdict(
            "memory",
            f"Held back by memory: workers stand idle because {show_size(setup.memory)} has no room for more batches "
            f"of {size}. Raise `memory`, or use smaller batches.",
        )
    if use < 0.75 and setup.has_queues and setup.workers > setup.queue * max(setup.subscriptions, 1):
        text = f"Held back by `queue`: a trainer is promised {setup.queue} batches at a time, so only that many of "
        return Verdict("queue", f"{text}{setup.workers} workers build. Raise `queue` to {2 * setup.workers}.")
    stages = {name: seconds for name, seconds in window.stages.items() if name != "send"}
    if not stages:
        return Verdict("unknown", "The trainer waits, and no batch has been built recently.")
    stage = max(stages, key=lambda name: stages[name])
    share = f"{stages[stage] / sum(window.stages.values()):.0%} of a batch's time"
    is_waiting = window.blocked > stages[stage] / 2
    needed = None
    if is_reported and wait < 0.97:
        # What the workers built while the trainers were paused did not compete with this stream.
        others = 0 if window.trainers_paused else window.pool_building / active - busy
        needed = max(math.ceil((busy / (1 - wait) + others) * _HEADROOM), setup.workers + 1)
        more = f"{counted(needed, 'worker')} would keep up"
    else:
        more = f"Each worker gives about {window.samples / (window.building or 1):,.0f} samples/s"
    if not is_waiting and (needed or setup.workers + 1) > setup.cpus:
        here = f"raise `workers` to {setup.cpus}, and " if setup.workers < setup.cpus else ""
        more += f", but there are {setup.cpus} CPUs here, so {here}more would need a larger machine or replicas"
    if stage == "read" and is_waiting:
        text = f"Held back by storage: {share} goes on waiting for reads. Try a faster or nearer disk, or more workers."
        return Verdict("storage", f"{text} {more}.", needed, stage)
    place, _, op = stage.partition("] ")
    what, fix = _STAGES.get(
        stage, (f"the op {op} ({place}])", "Make it cheaper, or run it on smaller data or in the trainer")
    )
    return Verdict("op", f"Held back by {what}, which takes {share}. {fix}. {more}.", needed, stage)


_STAGES = {
    "read": ("the source", "Read fewer fields, or profile code of your own with `batchwell check --inline`"),
    "decode": ("decoding", "Let `cache` hold them all, or store the files smaller"),
    "resample": ("resampling", "Let `cache` hold the clips, or store them at the stream's rate"),
    "collate": ("collating", "Send fewer or smaller fields, such as uint8 images"),
    "compress": ("compressing", "The link may be fast enough without compress=True"),
    "cache": ("filling the cache", "That ends with the first epoch"),
    "order": ("working out the order", "Use larger batches"),
    "graph": ("its graph", "Give its slowest node more workers or a GPU"),
}
