"""The CPU and memory use of the service and its workers."""

import contextlib
import os
from collections.abc import Mapping
from typing import NamedTuple

import psutil


class Use(NamedTuple):
    pid: int
    role: str
    cpu: float  # as a share of one core, since the last poll
    bytes: int  # resident memory, without shared pages


class Usage:
    def __init__(self) -> None:
        self.service = Use(os.getpid(), "service", 0.0, 0)
        self.workers: list[Use] = []
        self.worker_cpu_seconds = 0.0
        self._known: dict[int, tuple[psutil.Process, float]] = {}

    def look(self, roles: Mapping[int, str], seconds: float) -> None:
        known, self._known, uses = self._known, {}, []
        for pid, role in {self.service.pid: self.service.role, **roles}.items():
            with contextlib.suppress(psutil.Error):
                process, before = known.get(pid) or (psutil.Process(pid), 0.0)
                cpu, memory = sum(process.cpu_times()[:2]), process.memory_info()
                self._known[pid] = (process, cpu)
                self.worker_cpu_seconds += cpu - before if pid in roles else 0
                share = (cpu - before) / seconds if pid in known else 0.0
                uses.append(Use(pid, role, round(share, 3), memory.rss - getattr(memory, "shared", 0)))
        self.service, *self.workers = uses or [self.service]
