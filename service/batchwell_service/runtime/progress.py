"""The progress of the long tasks of a start or a reload, such as measuring passes, which run one after another."""

import time
from collections import deque
from typing import Any

from batchwell_workers.protocol.units import show_duration

_MAX_FINISHED = 20


class TaskProgress:
    def __init__(self) -> None:
        self._what, self._done = "", 0
        self._share: float | None = None
        self._began = self._task_began = time.monotonic()
        self._first = 0.0, 0.0  # when the task first had something done, and which share
        self._finished: deque[dict[str, Any]] = deque(maxlen=_MAX_FINISHED)

    def update(self, what: str, done: int, total: int | None) -> None:
        now, share = time.monotonic(), done / total if total else None
        if what != self._what:
            if self._what:
                self._finished.append({"what": self._what, "seconds": now - self._task_began})
            self._task_began, self._first = now, (now, 0.0)
        if share is not None and not 0 < self._first[1] <= share:  # timed from its first result
            self._first = now, share
        self._what, self._done, self._share = what, done, share

    @property
    def seconds_left(self) -> float | None:
        since, first = self._first
        if self._share is None or self._share == first:
            return None
        return (time.monotonic() - since) * (1 - self._share) / (self._share - first)

    @property
    def amount(self) -> str:
        return f"{self._done:,}" if self._share is None else f"{self._share:.0%}"

    def __str__(self) -> str:
        """The current task and its progress in words, or nothing before the first task."""
        left = "" if (seconds := self.seconds_left) is None else f", about {show_duration(seconds)} left"
        return self._what and f"{self._what}: {self.amount}{left}"

    def to_json(self) -> dict[str, Any]:
        return {
            "what": self._what or None,
            "share": self._share,
            "count": self._done if self._what and self._share is None else None,
            "seconds_left": self.seconds_left,
            "seconds": time.monotonic() - self._began,
            "finished": list(self._finished),
        }
