"""How many CPUs and how much memory this process may really use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def usable_cpus(root: Path = Path("/")) -> int:
    """Return the number of CPUs that both the affinity mask and the cgroup quotas allow."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([visible, *_quotas(root)]))


def memory(root: Path = Path("/")) -> tuple[int, int]:
    """Return the total and the free memory in bytes, within the limits of both the machine and the container."""
    machine = psutil.virtual_memory()
    totals, frees = zip((machine.total, machine.available), *memory_limits(root), strict=True)
    return min(totals), min(frees)


def memory_limits(root: Path) -> Iterator[tuple[int, int]]:
    """Yield each cgroup memory limit that applies, with the bytes that are free under it.

    Cached files count as free, because the kernel can reclaim them.
    """
    for folder, is_old in _groups(root, "memory"):
        names = ("memory.limit_in_bytes", "memory.usage_in_bytes") if is_old else ("memory.max", "memory.current")
        if numbers := _two_numbers(folder, names):
            kinds = [f"{'total_' if is_old else ''}{state}_file" for state in ("active", "inactive")]
            lines = map(str.split, _text(folder / "memory.stat").splitlines())
            yield numbers[0], numbers[0] - numbers[1] + sum(int(line[1]) for line in lines if line[0] in kinds)


def _quotas(root: Path) -> Iterator[int]:
    for folder, is_old in _groups(root, "cpu"):
        if numbers := _two_numbers(folder, ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_old else ("cpu.max",)):
            yield math.ceil(numbers[0] / numbers[1])


def _groups(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """Yield each cgroup folder that may hold a limit, and whether it belongs to cgroup v1."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            parts = Path(group).parts[1:]
            for depth in range(len(parts) + 1):  # ancestors' limits apply too; a container sees only the root
                yield root.joinpath("sys/fs/cgroup", controllers, *parts[:depth]), bool(controllers)


def _two_numbers(folder: Path, names: tuple[str, ...]) -> list[int] | None:
    words = " ".join(_text(folder / name) for name in names).split()
    return list(map(int, words)) if len(words) == 2 and all(word.isdigit() for word in words) else None


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
