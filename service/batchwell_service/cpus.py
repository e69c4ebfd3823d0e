"""How many CPUs this process may really use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def usable_cpus(root: Path = Path("/")) -> int:
    """The fewer of what the affinity mask and the cgroup quotas allow."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([visible, *_quotas(root)]))


def _quotas(root: Path) -> Iterator[int]:
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        parts = Path(group).parts[1:]
        for depth in range(len(parts) + 1):  # a quota on any ancestor binds, and a container sees only the top
            folder = root.joinpath("sys/fs/cgroup", controllers, *parts[:depth])
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            numbers = " ".join(_text(folder / name) for name in names).split()
            if len(numbers) == 2 and all(number.isdigit() for number in numbers):
                yield math.ceil(int(numbers[0]) / int(numbers[1]))


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
