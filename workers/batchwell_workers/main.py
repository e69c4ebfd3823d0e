"""A worker process: it answers one message at a time until its channel closes."""

import contextlib
import mmap
import os
import socket
import sys
import time
from pathlib import Path

import msgspec
import numpy as np

from batchwell.errors import Error, ServiceError, from_wire
from batchwell_workers import lifeline, messages, snapshot
from batchwell_workers.encode import encode
from batchwell_workers.index import IndexBuilder
from batchwell_workers.messages import Build, Built, Descriptors, Failed, NeedSpace, Open, Opened, Scan, Space
from batchwell_workers.status import NO_SAMPLE, Status
from batchwell_workers.stream import Stream, Watch, too_large
from batchwell_workers.usercode import Library, describe_failure

_PROGRESS_INTERVAL = 0.1


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._reader = self._socket.makefile("rb")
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


class Worker:
    def __init__(self, descriptors: Descriptors) -> None:
        self._channel = Channel(descriptors.channel)
        self._status = Status(descriptors.status)
        self._status.report_stacks()
        self._index = descriptors.index
        memory = mmap.mmap(descriptors.arena, 0)
        if hasattr(mmap, "MADV_DONTFORK"):
            memory.madvise(mmap.MADV_DONTFORK)  # a child of user code must not be able to write there
        self._arena = np.frombuffer(memory, np.uint8)
        self._frame_limit = messages.frame_limit(len(memory))
        self._library = Library(Path.cwd(), descriptors.parcel)
        self._streams: dict[str, Stream] = {}
        self._plans: dict[str, messages.Plan] = {}
        self._opened: set[str] = set()
        self._bad: list[messages.Wire] = []
        self._reported = 0.0

    def run(self) -> None:
        while True:
            message = self._channel.receive()
            self._bad = []
            reply: messages.FromWorker | None
            try:
                reply = self._answer(message)
            except Error as error:
                reply = Failed(error.to_wire(), self._bad)
            except Exception as error:
                reply = Failed(ServiceError(f"a worker failed with {describe_failure(error)}").to_wire())
            self._status.begin(NO_SAMPLE)
            if reply:
                self._channel.send(reply)

    def _answer(self, message: messages.ToWorker) -> messages.FromWorker | None:
        if isinstance(message, Build):
            return self._build(message)
        if isinstance(message, Scan):
            return self._scan(message)
        assert isinstance(message, Open)
        snapshot.sources.update(message.code)
        self._plans = {plan.name: plan for plan in message.plans}
        for name in self._plans:
            self._stream(name)
        return Opened()

    def _scan(self, message: Scan) -> Open:
        plans = []
        for name, spec in message.specs.items():
            stream = self._streams[name] = Stream(name, spec, self._library)
            plans.append(stream.scan(IndexBuilder(self._index, self._progress)))
        return Open(plans, snapshot.sources)

    def _progress(self, what: str, done: int, total: int | None) -> None:
        if time.monotonic() - self._reported > _PROGRESS_INTERVAL:
            self._reported = time.monotonic()
            self._channel.send(messages.Progress(what, done, total))

    def _stream(self, name: str) -> Stream:
        """The open stream. If opening failed before, it is tried again, and fails with its reason."""
        if name not in self._opened:
            plan = self._plans[name]
            stream = self._streams.pop(name, None) or Stream(name, plan.spec, self._library)
            stream.open(plan, self._index)
            self._streams[name] = stream
            self._opened.add(name)
        return self._streams[name]

    def _build(self, build: Build) -> Built | None:
        def begin(id: int) -> None:
            if id in build.refused:
                raise from_wire(build.refused[id])
            self._status.begin(id)

        watch = Watch(self._frame_limit, begin, lambda error: self._bad.append(error.to_wire()))
        encoded = encode(self._stream(build.stream).build(build.address, watch), build.format)
        if encoded.size > self._frame_limit:
            raise too_large(encoded.size, self._frame_limit)
        offset: int | None = build.offset
        if encoded.size > build.capacity:
            self._channel.send(NeedSpace(encoded.size))
            space = self._channel.receive()
            assert isinstance(space, Space)
            offset = space.offset
        if offset is None:
            return None
        encoded.write(self._arena[offset : offset + encoded.size])
        return Built(encoded.size, self._bad)


def main() -> None:
    descriptors = msgspec.json.decode(sys.argv.pop(), type=Descriptors)  # user code may parse what is left
    for descriptor in msgspec.structs.astuple(descriptors):
        if descriptor is not None:
            os.set_inheritable(descriptor, False)
    lifeline.hold(descriptors.lifeline)
    Worker(descriptors).run()


if __name__ == "__main__":
    main()
