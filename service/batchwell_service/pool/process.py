"""One worker process: starting it, exchanging messages with it, and detecting its exit reliably."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil

from batchwell_service.memory.arena import nameless_file
from batchwell_workers.protocol import messages
from batchwell_workers.runtime import parent_watch
from batchwell_workers.runtime.status import Status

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
_GROUP_EXIT_TIME = 1.0  # seconds; unreaped orphans stay in the group for ever, but zombies cannot write


class WorkerSetup(NamedTuple):
    """What every worker starts with."""

    root: Path
    arena: int
    indexes: int | None  # None for a graph's node, whose workers run a different program
    pickled_objects: int | None
    cache: int | None
    number: int = 0  # its place among the pool's `workers`
    workers: int = 1


class WorkerProcess(asyncio.Protocol):
    """A worker's process. `gone` resolves to its exit status once it is reaped and its process group is dead."""

    def __init__(self, worker_setup: WorkerSetup, receive: Callable[[messages.FromWorker], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._receive = receive
        self._decoder = msgspec.msgpack.Decoder(messages.FromWorker)
        self._buffer = bytearray()
        self._transport: asyncio.WriteTransport | None = None
        self.gone: asyncio.Future[int] = self._loop.create_future()
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self.status = Status(nameless_file("status"))
            ours.callback(self.status.close)
            self._socket, channel = socket.socketpair()
            ours.enter_context(self._socket)
            theirs.enter_context(channel)
            watched, held = os.pipe()
            theirs.callback(os.close, watched)
            ours.callback(os.close, held)
            descriptors = messages.Descriptors(channel.fileno(), watched, self.status.descriptor, *worker_setup[1:5])
            self._process = _spawn(descriptors, worker_setup)
            parent_watch.arm(watched, self._process.pid)  # the worker may be stopped before it arms this itself
            self._resources = ours.pop_all()
        self.pid = self._process.pid
        threading.Thread(target=self._reap, name=f"batchwell-reaper-{self.pid}", daemon=True).start()

    async def connect(self) -> None:
        await self._loop.create_unix_connection(lambda: self, sock=self._socket)

    def send(self, message: messages.ToWorker) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(messages.pack(message))

    def signal(self, number: int) -> None:
        self._process.send_signal(number)

    def is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.pid).status() == psutil.STATUS_STOPPED
        return False

    def descendants(self) -> list[psutil.Process]:
        if self._process.returncode is None:
            with contextlib.suppress(psutil.Error):
                return psutil.Process(self.pid).children(recursive=True)
        return []

    def hang_up(self) -> None:
        """Close the channel. An idle worker then exits by itself, and runs the user's exit handlers."""
        if self._transport:
            self._transport.abort()

    def kill(self) -> None:
        kill_all(self.descendants())  # including those that have left the process group
        self._process.kill()

    def close(self) -> None:
        self.hang_up()
        self._resources.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        buffer, prefix = self._buffer, messages.LENGTH.size
        buffer += data
        while len(buffer) >= prefix and len(buffer) >= (end := prefix + messages.LENGTH.unpack_from(buffer)[0]):
            message = self._decoder.decode(buffer[prefix:end])
            del buffer[:end]
            self._receive(message)

    def _reap(self) -> None:
        # The process is watched rather than its channel, which a child of user code can keep open.
        code = self._process.wait()
        deadline = time.monotonic() + _GROUP_EXIT_TIME
        with contextlib.suppress(ProcessLookupError, PermissionError):
            while time.monotonic() < deadline:
                os.killpg(self.pid, signal.SIGKILL)
                time.sleep(0.005)  # nothing announces that a group has emptied
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.gone.set_result, code)


def _spawn(descriptors: messages.Descriptors, setup: WorkerSetup) -> "subprocess.Popen[bytes]":
    environment = _DEFAULTS | dict(os.environ) | _FIXED
    environment.pop("BATCHWELL_TOKEN", None)
    if search_path := environment.get("PYTHONPATH"):  # the worker starts in another folder
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, search_path.split(os.pathsep)))
    program = ["batchwell_workers.main", f"{setup.number}/{setup.workers}"]
    if descriptors.index is None:
        program = ["batchwell_workers.graphs.main"]
    return subprocess.Popen(
        [sys.executable, "-P", "-m", *program, msgspec.json.encode(descriptors)],
        stdin=subprocess.DEVNULL,
        stdout=sys.__stderr__,  # user code may print, and the service's stdout is for its own lines
        cwd=setup.root,
        env=environment,
        pass_fds=[descriptor for descriptor in msgspec.structs.astuple(descriptors) if descriptor is not None],
        start_new_session=True,
    )


def kill_all(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    hints = {
        "SIGKILL": " (often the kernel's answer to running out of memory)",
        "SIGBUS": " (a mapped file shrank?)",
    }
    return f"was killed by {name}{hints.get(name, '')}"
