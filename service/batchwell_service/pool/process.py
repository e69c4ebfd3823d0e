"""One worker process: starting it, exchanging messages with it, and detecting its exit reliably."""

import asyncio
import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Callable

import msgspec
import psutil

from batchwell_service.memory.arena import nameless_file
from batchwell_service.pool.launcher import Child, Launcher
from batchwell_workers.protocol import messages
from batchwell_workers.protocol.launch import Descriptors
from batchwell_workers.runtime.status import Status

_GROUP_EXIT_TIME = 1.0  # seconds; unreaped orphans stay in the group for ever, but zombies cannot write


class WorkerProcess(asyncio.Protocol):
    """A worker's process. `gone` resolves to its exit status once it is reaped and its process group is dead.

    It runs once its launcher has been started. Until it has been forked, its signals go to the launcher.
    """

    def __init__(self, launcher: Launcher, number: int, receive: Callable[[messages.FromWorker], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._receive = receive
        self._decoder = msgspec.msgpack.Decoder(messages.FromWorker)
        self._buffer = bytearray()
        self._transport: asyncio.WriteTransport | None = None
        self.gone: asyncio.Future[int] = self._loop.create_future()
        self._launcher, self._is_killed, self._started = launcher, False, asyncio.Event()
        self._child: Child | None = None
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            self.status = Status(nameless_file("status"))
            ours.callback(self.status.close)
            self._socket, channel = socket.socketpair()
            ours.enter_context(self._socket)
            theirs.enter_context(channel)
            watched, held = os.pipe()
            theirs.callback(os.close, watched)
            ours.callback(os.close, held)
            descriptors = Descriptors(channel.fileno(), watched, self.status.descriptor, *launcher.setup[1:5])
            launcher.add(number, descriptors, theirs.pop_all(), self._watch)
            self._resources = ours.pop_all()

    @property
    def _process(self) -> Child:
        assert self._launcher.process
        return self._child or self._launcher.process

    @property
    def pid(self) -> int:
        return self._process.pid

    def _watch(self, child: Child) -> None:
        self._child = child
        if self._is_killed:
            child.send_signal(signal.SIGKILL)
        threading.Thread(target=self._reap, name=f"batchwell-reaper-{self.pid}", daemon=True).start()

    async def connect(self) -> None:
        await self._started.wait()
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
        self._is_killed = True
        kill_all(self.descendants())  # including those that have left the process group
        self._process.send_signal(signal.SIGKILL)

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
        self._in_loop(self._started.set)
        # The process is watched rather than its channel, which a child of user code can keep open.
        code = self._process.wait()
        deadline = time.monotonic() + _GROUP_EXIT_TIME
        with contextlib.suppress(ProcessLookupError, PermissionError):
            while time.monotonic() < deadline:
                os.killpg(self.pid, signal.SIGKILL)
                time.sleep(0.005)  # nothing announces that a group has emptied
        self._in_loop(lambda: self.gone.set_result(code))

    def _in_loop(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback)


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
