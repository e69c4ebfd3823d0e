"""Measures how long each stage of a batch build takes.

Only some builds are timed: as many as keep the overhead under half a percent.
"""

import contextlib
import os
import time
from collections import defaultdict

import msgspec

_OFF = ""
_COST_OF_A_BUILD, _COST_OF_A_SWITCH, _BUDGET = 60e-6, 0.4e-6, 0.005


class Timing(msgspec.Struct, array_like=True):
    stages: dict[str, float]
    blocked: float  # seconds of the total that were spent neither on a CPU nor waiting for one


class Clock:
    def __init__(self) -> None:
        self._stage, self._since, self._switches, self._runnable = _OFF, 0.0, 0, 0.0
        self._stages: dict[str, float] = {}
        self._due: dict[str, float] = defaultdict(float)

    def start(self, stream: str, now: float) -> None:
        self._stage = _OFF
        if now >= self._due[stream]:
            self._stages, self._switches, self._runnable = defaultdict(float), 0, _runnable()
            self._stage, self._since = "order", time.perf_counter()

    def switch(self, stage: str) -> str:
        """Start timing `stage`. Return the previous stage, so that the caller can switch back to it."""
        if last := self._stage:
            now = time.perf_counter()
            self._stages[last] += now - self._since
            self._stage, self._since, self._switches = stage, now, self._switches + 1
        return last

    def stop(self, stream: str, started: float) -> Timing | None:
        if not self.switch(_OFF):
            return None
        self._due[stream] = started + (_COST_OF_A_BUILD + self._switches * _COST_OF_A_SWITCH) / _BUDGET
        return Timing(self._stages, max(0.0, sum(self._stages.values()) - (_runnable() - self._runnable)))


def _runnable() -> float:
    """Return this thread's CPU seconds, plus its seconds of waiting for a CPU if Linux reports them."""
    waited = 0.0
    with contextlib.suppress(OSError, IndexError, ValueError):
        descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        try:
            waited = int(os.read(descriptor, 128).split()[1]) / 1e9
        finally:
            os.close(descriptor)
    return time.thread_time() + waited


clock = Clock()
