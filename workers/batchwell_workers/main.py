"""A worker process: it answers one message at a time until its channel closes."""

import contextlib
import mmap
import os
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from batchwell.address import MAX_POSITION
from batchwell.errors import Error, ServiceError, from_wire
from batchwell_workers import lifeline, mapped, messages, snapshot
from batchwell_workers.audit import audit
from batchwell_workers.catalog import Catalog
from batchwell_workers.encode import Encoded, describe_fields, encode
from batchwell_workers.failures import too_large
from batchwell_workers.generator import GeneratorStream
from batchwell_workers.messages import (
    Build,
    Built,
    Burst,
    Descriptors,
    Failed,
    Finished,
    NeedSpace,
    Open,
    Opened,
    Outcomes,
    Pull,
    Scan,
    Space,
)
from batchwell_workers.status import NO_SAMPLE, Status
from batchwell_workers.stream import Stream, Watch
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
        self._status.own()
        memory = mmap.mmap(descriptors.arena, 0)
        if hasattr(mmap, "MADV_DONTFORK"):
            memory.madvise(mmap.MADV_DONTFORK)  # a child of user code must not be able to write there
        self._arena = np.frombuffer(memory, np.uint8)
        self._catalog = Catalog(Library(Path.cwd(), descriptors.parcel), descriptors.index)
        self._bad: list[messages.Wire] = []
        self._reported = 0.0

    def run(self) -> None:
        while True:
            message = self._channel.receive()
            if isinstance(message, Burst):
                reply = Outcomes([self._caught(partial(self._build, build, False)) for build in message.builds])
            else:
                reply = self._caught(partial(self._answer, message))
            if reply:
                self._channel.send(reply)

    def _caught(self, work: Callable[[], Any]) -> Any:
        self._bad = []
        try:
            return work()
        except Error as error:
            return Failed(error.to_wire(), self._bad)
        except Exception as error:
            return Failed(ServiceError(f"a worker failed with {describe_failure(error)}").to_wire())
        finally:
            self._status.begin(NO_SAMPLE)

    def _answer(self, message: messages.ToWorker) -> messages.FromWorker | None:
        if isinstance(message, Build):
            return self._build(message, True)
        if isinstance(message, Pull):
            return self._pull(message)
        if isinstance(message, Scan):
            return Open(self._catalog.scan(message.specs, self._progress), snapshot.sources)
        assert isinstance(message, Open)
        snapshot.sources.update(message.code)
        self._catalog.plans = {plan.name: plan for plan in message.plans}
        for name in self._catalog.plans:
            self._catalog[name]
        return Opened()

    def _progress(self, what: str, done: int, total: int | None) -> None:
        if time.monotonic() - self._reported > _PROGRESS_INTERVAL:
            self._reported = time.monotonic()
            self._channel.send(messages.Progress(what, done, total))

    def _build(self, build: Build, may_ask: bool) -> Built | NeedSpace | None:
        def begin(mark: int) -> None:
            if mark in build.refused:
                raise from_wire(build.refused[mark])
            self._status.begin(mark)

        started = time.monotonic()
        watch = Watch(build.frame_limit, begin, lambda error: self._bad.append(error.to_wire()))
        stream = self._catalog[build.stream]
        assert isinstance(stream, Stream)
        if build.format == "audit":
            encoded = Encoded.of(audit(self._catalog.child(build.stream), build.address, watch))
        else:
            encoded = encode(stream.build(build.address, watch), build.format)
        if encoded.size > build.frame_limit:
            raise too_large(encoded.size, build.frame_limit)
        if encoded.size > build.capacity and not may_ask:
            return NeedSpace(encoded.size)
        offset = build.offset if encoded.size <= build.capacity else self._space(NeedSpace(encoded.size)).offset
        if offset is None:
            return None
        encoded.write(self._arena[offset : offset + encoded.size])
        mapped.vouch()
        return Built(encoded.size, self._bad, time.monotonic() - started)

    def _pull(self, pull: Pull) -> Built | Finished:
        stream = self._catalog[pull.stream]
        assert isinstance(stream, GeneratorStream)
        batch = stream.pull(pull, Watch(pull.frame_limit, self._status.begin, lambda error: None))
        if batch is None:
            return Finished()
        batch.header.update(messages.generator_place(MAX_POSITION, MAX_POSITION, 0))  # the longest that it can be
        if (size := encode(batch, "frame").size) > pull.frame_limit:
            raise too_large(size, pull.frame_limit)
        space = self._space(NeedSpace(size, sum(batch.header["valid"])))
        assert space.offset is not None
        batch.header.update(space.place)
        encoded = encode(batch, "frame")
        encoded.write(self._arena[space.offset : space.offset + encoded.size])
        return Built(encoded.size, [], fields=describe_fields(batch))

    def _space(self, need: NeedSpace) -> Space:
        self._channel.send(need)
        space = self._channel.receive()
        assert isinstance(space, Space)
        return space


def main() -> None:
    descriptors = msgspec.json.decode(sys.argv.pop(), type=Descriptors)  # user code may parse what is left
    for descriptor in msgspec.structs.astuple(descriptors):
        if descriptor is not None:
            os.set_inheritable(descriptor, False)
    lifeline.hold(descriptors.lifeline)
    Worker(descriptors).run()


if __name__ == "__main__":
    main()
