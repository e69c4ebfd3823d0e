"""What a worker inherits from the service: shared memory, the status page and the message channel."""

import contextlib
import gc
import mmap
import os
import socket
import sys

import msgspec

from batchwell_workers.protocol import messages
from batchwell_workers.runtime import parent_watch
from batchwell_workers.runtime.launcher import become_worker
from batchwell_workers.runtime.status import Status


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._reader = os.fdopen(descriptor, "rb", closefd=False)  # socket.makefile would add a slow Python layer
        self._decoder = msgspec.msgpack.Decoder(messages.ToWorker)

    def receive(self) -> messages.ToWorker:
        (size,) = messages.LENGTH.unpack(self._read(messages.LENGTH.size))
        message: messages.ToWorker = self._decoder.decode(self._read(size))
        return message

    def send(self, message: messages.FromWorker) -> None:
        try:
            self._socket.sendall(messages.pack(message))
        except ConnectionError:
            sys.exit()

    def _read(self, size: int) -> bytes:
        with contextlib.suppress(ConnectionError):
            if len(data := self._reader.read(size)) == size:
                return data
        sys.exit()


class WorkerResources:
    def __init__(self) -> None:
        launch = become_worker()
        gc.freeze()  # our modules are never freed; the user's objects are created later and collected as usual
        ((self.number, self.descriptors),), self.pool_size = launch.workers.items(), launch.pool_size
        for descriptor in self.descriptors.open:
            os.set_inheritable(descriptor, False)
        parent_watch.hold(self.descriptors.parent_watch)
        self.channel = Channel(self.descriptors.channel)
        self.status = Status(self.descriptors.status)
        self.status.own()
        self.arena = mmap.mmap(self.descriptors.arena, 0)
        if hasattr(mmap, "MADV_DONTFORK"):
            self.arena.madvise(mmap.MADV_DONTFORK)  # a process that user code forks must not write to the arena
