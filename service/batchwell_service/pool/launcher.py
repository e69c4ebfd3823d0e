"""Starts worker processes. Several are forked from one launcher, so that they share the libraries that it imports.

The launcher exits once it has forked them, and the service becomes their parent. From then on they are like a worker
that was started by itself, as every replacement is.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from batchwell_workers.protocol.launch import Descriptors, Launch
from batchwell_workers.runtime import parent_watch

# One thread each, whatever the trainer has set: the pool gives the parallelism, and float sums vary with threads.
_THREADS = ("OMP", "OPENBLAS", "MKL", "NUMEXPR", "RAYON")
_FIXED = {f"{library}_NUM_THREADS": "1" for library in _THREADS} | {
    "OPENCV_FOR_THREADS_NUM": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONUNBUFFERED": "1",
}
_DEFAULTS = {
    # Without these, glibc returns each decoded photo's memory to the kernel, and faults it in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(64 << 20),
    "NO_ALBUMENTATIONS_UPDATE": "1",  # stops every worker from checking online for a newer release
}
_MOST_FORKED = 64  # by one launcher, for each of which the service holds two more descriptors until it starts
_PR_SET_CHILD_SUBREAPER = 36


class WorkerSetup(NamedTuple):
    """What every worker of a pool starts with."""

    root: Path
    arena: int
    indexes: int | None  # None for a graph's node, whose workers run a different program
    pickled_objects: int | None
    cache: int | None
    calls: tuple[str, ...] = ()  # the user code in the config


class Forked:
    """A child process that a launcher has forked, with the members of a Popen that the service uses."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: int | None = None

    def wait(self) -> int:
        self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return self.returncode

    def send_signal(self, number: int) -> None:
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)


Child = Forked | subprocess.Popen[bytes]


class _Adoption:
    """Makes the service the parent of orphaned descendants, for as long as any launcher runs."""

    def __init__(self) -> None:
        self._lock, self._launchers = threading.Lock(), 0

    def is_possible(self) -> bool:
        with self._lock:
            return sys.platform == "linux" and os.path.isdir("/proc/self/task") and self._apply()

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        self._count(1)
        try:
            yield
        finally:
            self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self._launchers += change
            self._apply()

    def _apply(self) -> bool:
        return bool(
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(bool(self._launchers)), 0, 0, 0) == 0
        )


_adoption = _Adoption()


def most_at_once(setup: WorkerSetup) -> int:
    """Return how many workers one Launcher may be given. A graph's nodes often use a GPU, and are never forked."""
    return _MOST_FORKED if setup.indexes is not None and _adoption.is_possible() else 1


class Launcher:
    """Starts the workers that have been added to it. A lone one is started directly."""

    def __init__(self, setup: WorkerSetup, pool_size: int) -> None:
        self.setup, self._launch = setup, Launch({}, pool_size, list(setup.calls))
        self._started: list[Callable[[Child], None]] = []
        self._theirs = contextlib.ExitStack()
        self.process: subprocess.Popen[bytes] | None = None

    def add(
        self, number: int, descriptors: Descriptors, theirs: contextlib.ExitStack, started: Callable[[Child], None]
    ) -> None:
        """`theirs` closes the service's copies of the worker's ends. `started` may be called from another thread.

        It gets the worker's process, or the launcher's if that has ended before it could fork the worker.
        """
        self._launch.workers[number] = descriptors
        self._theirs.enter_context(theirs)
        self._started.append(started)

    def close(self) -> None:
        self._theirs.close()

    def start(self) -> None:
        if len(self._started) == 1:
            self.process, (own,) = self._spawn(), self._launch.workers.values()
            parent_watch.arm(own.parent_watch, self.process.pid)  # the worker may be stopped before it arms this itself
            self._started[0](self.process)
            return
        with contextlib.ExitStack() as ours:
            reports, self._launch.report = os.pipe()
            self._theirs.callback(os.close, self._launch.report)
            pipe = ours.enter_context(open(reports, "rb"))
            ours.enter_context(_adoption())
            process = self.process = self._spawn()
            held = ours.pop_all()

        def adopt() -> None:
            with held:
                process.wait()
                pids = pipe.read().split()
            for at, started in enumerate(self._started):
                started(Forked(int(pids[at])) if at < len(pids) else process)

        threading.Thread(target=adopt, name="batchwell-launcher", daemon=True).start()

    def _spawn(self) -> subprocess.Popen[bytes]:
        environment = _DEFAULTS | dict(os.environ) | _FIXED
        environment.pop("BATCHWELL_TOKEN", None)
        if search_path := environment.get("PYTHONPATH"):  # the worker starts in another folder
            environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, search_path.split(os.pathsep)))
        program = "batchwell_workers.graphs.main" if self.setup.indexes is None else "batchwell_workers.main"
        inherited = {descriptor for each in self._launch.workers.values() for descriptor in each.open}
        return subprocess.Popen(
            [sys.executable, "-P", "-m", program, msgspec.json.encode(self._launch)],
            stdin=subprocess.DEVNULL,
            stdout=sys.__stderr__,  # user code may print, and the service's stdout is for its own lines
            cwd=self.setup.root,
            env=environment,
            pass_fds=[*inherited, *filter(None, [self._launch.report])],
            start_new_session=True,
        )
