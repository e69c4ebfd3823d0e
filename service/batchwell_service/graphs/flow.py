"""Tracks where each request is in a graph, and decides which may run next. It does no I/O and reads no clock.

A node starts a request only once the request has a place in the channel of every node that follows. A channel gives out
its places in the order in which requests were admitted. So the oldest request can always move, and joins with bounded
channels cannot deadlock.
"""

import bisect
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from batchwell.errors import Error
from batchwell_service.graphs.payload_memory import PayloadMemory
from batchwell_workers.graphs.spec import GraphSpec, NodeSpec
from batchwell_workers.order.rng import Key
from batchwell_workers.protocol.messages import Payload


class Delivery(NamedTuple):
    """The form in which a request's answer is to be delivered."""

    form: str = "own"
    detail: object = None
    place: Key | None = None  # set for a stream's batch, which is never batched with other requests


class Request:
    """One request in a graph.

    `finish` is called once with the outcome, unless the caller has left. The payload is released when `finish` returns.
    """

    __slots__ = ("delivery", "envelope", "finish", "has_ended", "id", "items")

    def __init__(self, id: int, delivery: Delivery, finish: Callable[[Payload | Error], None]) -> None:
        self.envelope: bytes | None = None  # an inference request's options for its answer, once a worker parses them
        self.id, self.delivery, self.finish = id, delivery, finish
        self.items: dict[Channel, Item] = {}  # its item at each node that has not finished it
        self.has_ended = False


class Item:
    """One request at one node."""

    __slots__ = ("failures", "inputs", "is_alone", "is_running", "request", "since")

    def __init__(self, request: Request) -> None:
        self.request = request
        self.inputs: dict[str, Payload] = {}  # keyed by the node that produced the input
        self.since = 0.0  # when the last input arrived
        self.failures = 0
        self.is_alone, self.is_running = bool(request.delivery.place), False


class Channel:
    """A node's bounded input queue."""

    def __init__(self, name: str, spec: NodeSpec) -> None:
        self.name, self.spec, self.max_wait = name, spec, spec.wait_seconds
        self.sources = spec.after or [""]
        self.followers: list[Channel] = []
        self.placed: set[int] = set()
        self.line: OrderedDict[int, None] = OrderedDict()  # requests that wait for a place
        self.items: dict[int, Item] = {}
        self.ready: list[int] = []  # sorted ids of the requests that have all their inputs

    @property
    def joining(self) -> int:
        """The number of requests that have some, but not all, of their inputs."""
        return sum(0 < len(item.inputs) < len(self.sources) for item in self.items.values())

    def give_up_place(self, id: int) -> None:
        if id in self.placed:
            self.placed.remove(id)
            if self.line:
                self.placed.add(self.line.popitem(last=False)[0])
        else:
            self.line.pop(id, None)


class Flow:
    def __init__(self, spec: GraphSpec) -> None:
        self.channels = {name: Channel(name, spec.nodes[name]) for name in spec.order()}
        for channel in self.channels.values():
            for name in channel.spec.after:
                self.channels[name].followers.append(channel)
        self.entries = [channel for channel in self.channels.values() if not channel.spec.after]
        self.memory = PayloadMemory(spec.memory_bytes)
        self.requests: OrderedDict[int, Request] = OrderedDict()
        self.is_draining = False  # no more requests will come, so a partial batch does not wait
        self._count = 0

    def full_entry(self) -> Channel | None:
        for channel in self.entries:
            if len(channel.placed) >= channel.spec.queue:
                return channel
        return None

    def admit(
        self, payload: Payload, delivery: Delivery, finish: Callable[[Payload | Error], None], now: float
    ) -> Request:
        self._count = id = self._count + 1
        request = self.requests[id] = Request(id, delivery, finish)
        for channel in self.channels.values():
            request.items[channel] = channel.items[id] = Item(request)
            if len(channel.placed) < channel.spec.queue:
                channel.placed.add(id)
            else:
                channel.line[id] = None
        self._deliver(request, "", payload, self.entries, now)
        return request

    def take(self, channel: Channel, now: float) -> list[Item] | float:
        """Return the next batch for a node's idle worker, which may be empty.

        If a partial batch should wait for more requests, return the time at which it is due instead.
        """
        batch: list[Item] = []
        most, is_short = min(channel.spec.max_batch, channel.spec.queue), self.memory.is_over
        for id in channel.ready:
            item = channel.items[id]
            if any(id in follower.line for follower in channel.followers) or (item.is_alone and batch):
                break
            # A graph over its memory limit runs only its oldest request, and only after all answers have been sent.
            if is_short and (self.memory.unsent or id != next(iter(self.requests))):
                break
            batch.append(item)
            if item.is_alone or len(batch) == most or is_short:
                most = len(batch)
                break
        if 0 < len(batch) < most and not self.is_draining:
            due = min(item.since for item in batch) + channel.max_wait
            if due > now:
                return due
        del channel.ready[: len(batch)]
        for item in batch:
            item.is_running = True
        return batch

    def begin(self, channel: Channel, item: Item) -> None:
        """Free the item's place in the channel, because a worker has started on it."""
        channel.give_up_place(item.request.id)

    def succeed(self, channel: Channel, item: Item, output: Payload, now: float) -> None:
        request = item.request
        self._drop(channel, item)
        if request.has_ended:
            self.memory.release(output)
        elif channel.followers:
            self._deliver(request, channel.name, output, channel.followers, now)
        else:
            self.leave(request)
            request.finish(output)
            self.memory.release(output)

    def fail(self, channel: Channel, item: Item, error: Error, retries: int) -> None:
        item.failures += 1
        if item.failures <= retries or item.request.has_ended:
            self.put_back(channel, item, True)
        else:
            item.is_running = False
            self.end(item.request, error)

    def put_back(self, channel: Channel, item: Item, alone: bool) -> None:
        item.is_running, item.is_alone = False, item.is_alone or alone
        if item.request.has_ended:
            self._drop(channel, item)
        else:
            bisect.insort(channel.ready, item.request.id)

    def end(self, request: Request, error: Error) -> None:
        self.leave(request)
        request.finish(error)

    def leave(self, request: Request) -> None:
        """Remove a request from the graph. Inputs that a worker is still reading are kept until it finishes."""
        request.has_ended = True
        self.requests.pop(request.id, None)
        for channel, item in list(request.items.items()):
            channel.give_up_place(request.id)
            if not item.is_running:
                if request.id in channel.ready:
                    channel.ready.remove(request.id)
                self._drop(channel, item)

    def _deliver(self, request: Request, source: str, payload: Payload, channels: list[Channel], now: float) -> None:
        payload.holders = len(channels)
        for channel in channels:
            item = request.items[channel]
            item.inputs[source] = payload
            if len(item.inputs) == len(channel.sources):
                item.since = now
                bisect.insort(channel.ready, request.id)

    def _drop(self, channel: Channel, item: Item) -> None:
        del item.request.items[channel], channel.items[item.request.id]
        for payload in item.inputs.values():
            self.memory.release(payload)
