"""Where a build's time goes. Builds are timed by stage as often as that costs under half a percent."""

import contextlib
import os
import time
from collections import defaultdict

import msgspec

_OFF = ""
_COST_OF_A_BUILD, _COST_OF_A_LAP, _BUDGET = 60e-6, 0.4e-6, 0.005


class Timing(msgspec.Struct, array_like=True):
    stages: dict[str, float]
    blocked: float  # of all that, the seconds spent neither on a CPU nor waiting for one


class Clock:
    def __init__(self) -> None:
        self._stage, self._since, self._laps, self._runnable = _OFF, 0.0, 0, 0.0
        self._stages: dict[str, float] = {}
        self._due: dict[str, float] = defaultdict(float)

    def start(self, stream: str, now: float) -> None:
        self._stage = _OFF
        if now >= self._due[stream]:
            self._stages, self._laps, self._runnable = defaultdict(float), 0, _runnable()
            self._stage, self._since = "order", time.perf_counter()

    def switch(self, stage: str) -> str:
        """Returns the stage that ends, to switch back to."""
        if last := self._stage:
            now = time.perf_counter()
            self._stages[last] += now - self._since
            self._stage, self._since, self._laps = stage, now, self._laps + 1
        return last

    def stop(self, stream: str, started: float) -> Timing | None:
        if not self.switch(_OFF):
            return None
        self._due[stream] = started + (_COST_OF_A_BUILD + self._laps * _COST_OF_A_LAP) / _BUDGET
        return Timing(self._stages, max(0.0, sum(self._stages.values()) - (_runnable() - self._runnable)))


def _runnable() -> float:
    """This thread's seconds on a CPU, and where Linux tells, those in which it waited for one."""
    waited = 0.0
    with contextlib.suppress(OSError, IndexError, ValueError):
        descriptor = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        try:
            waited = int(os.read(descriptor, 128).split()[1]) / 1e9
        finally:
            os.close(descriptor)
    return time.thread_time() + waited


clock = Clock()
