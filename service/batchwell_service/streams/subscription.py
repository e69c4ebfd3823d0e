"""One trainer's bounded queue of promised batches, in order."""

import asyncio
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

from batchwell._wire.address import MAX_POSITION, Address, Position, Series
from batchwell._wire.frame import MAX_GROUP
from batchwell._wire.given_ids import after_ids
from batchwell.errors import StreamChanged
from batchwell_service.config.settings import MAX_QUEUE
from batchwell_service.engine import Engine
from batchwell_service.metrics.trainers import Identity
from batchwell_service.scheduling.jobs import Account, Job, State, Tally
from batchwell_service.streams.served_stream import ServedStream
from batchwell_service.streams.waiter import Waiter
from batchwell_workers.protocol.messages import Purpose

_DEEP_FOR = 1.0  # seconds after a trainer's last wait, from which its queue shrinks again


class AddressRange(NamedTuple):
    """Where a subscription starts and when it stops."""

    series: Series
    start: Position
    steps: int | None = None
    epochs: int | None = None
    only: str | None = None  # the one fingerprint that the client takes, if it cannot follow a change
    ids: bytes = b""  # those of the only batch, if the trainer has given them
    ranks: int | None = None  # the trainer's world size, which the series of given ids leaves out

    def addresses(self, stream: ServedStream) -> Iterator[Address]:
        """Yield the addresses. Each is worked out when it is asked for, since the stream's history may grow."""
        if self.ids:
            yield Address(self.series, self.start)
            return
        (series, position), count = stream.history.address(self.series, self.start), 0
        end = None if self.epochs is None else position.epoch + self.epochs
        if not series.has_step(position.offset):
            position = Position(position.epoch + 1, 0)
        while count != self.steps and (end is None or position.epoch < end):
            series, _ = address = stream.history.address(series, position)
            if position.epoch * series.samples + position.offset >= MAX_POSITION:
                return
            stream.check_unchanged(address, self.only)
            yield address
            position, count = series.after(position), count + 1


class Subscription(Waiter):
    """A trainer's queue of batches.

    For each batch, call `ready` until it returns True, call `pin`, send the bytes, and call `advance`. Call `close` at
    the end.

    A batch is promised (claimed from the scheduler) only when the queue has room, and only promised batches are built.
    """

    def __init__(
        self,
        engine: Engine,
        stream: ServedStream,
        address_range: AddressRange,
        format: str = "frame",
        purpose: Purpose = "serve",
        copy: int = 0,
        identity: Identity | None = None,
    ) -> None:
        series, ids = address_range.series, address_range.ids
        super().__init__(
            stream, identity and stream.trainers.attach(identity, series.rank, address_range.ranks or series.world_size)
        )
        self._engine, self._scheduler = engine, engine.scheduler
        # A look at one batch does not hold a reload back, unless it comes from a loader's loop over replicas.
        is_loop = purpose == "serve" and bool(address_range.steps != 1 or (identity and identity.id))
        self._reader = stream.readers.attach(identity.id if identity else "", time.monotonic()) if is_loop else None
        self._keys = (
            stream.job_key(address, format, purpose, copy, ids) for address in address_range.addresses(stream)
        )
        self._ending: StreamChanged | None = None  # raised after the batches that are queued
        self._least_depth, self._is_auto = engine.config.server.least_queue, engine.config.server.queue == "auto"
        self._queue: asyncio.Queue[Job] = asyncio.Queue(MAX_QUEUE if self._is_auto else self._least_depth)
        self._head: Job | None = None
        self._closed, self._waited_at = False, 0.0
        self.on_reset: Callable[[], None] = lambda: None
        tally = Tally(self._least_depth)
        if self.trainer:
            tally = self.trainer.tally = self.trainer.tally or tally
        self._account = Account(stream.plan.fingerprint, tally, self.wake, self._reset)
        self._account.ids, self._account.depth = ids, self._least_depth
        self._scheduler.open(self._account, time.monotonic())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()

    def finished(self) -> bool:
        """Fill the queue, and return True if no batch is left to send."""
        while not self._closed and self._queue.qsize() + bool(self._head) < self._account.depth:
            try:
                key = next(self._keys, None)
            except StreamChanged as error:
                key, self._ending = None, error
            if key is None:
                break
            if self._reader:
                after = after_ids(key.address) if key.ids else key.address.series.after(key.address.position)
                self._reader.reached = max(self._reader.reached, after)
            self._queue.put_nowait(self._scheduler.claim(self._account, key))
        if self._head is None and not self._queue.empty():
            self._head = self._queue.get_nowait()
        return self._head is None and self._ending is None

    async def ready(self, timeout: float | None = None) -> bool:
        """Wait up to `timeout` for the next batch, and return whether it is ready.

        Raises the batch's error if its build failed. It is safe to cancel.
        """
        self._engine.check_serving()
        if self._head is None and self._ending:
            raise self._ending
        assert self._head and not self._closed
        job = self._head = self._scheduler.wait(self._account)  # from here until `pin`, nothing can evict it
        self._engine.dispatch()
        if job.state not in (State.READY, State.FAILED):
            self._deepen()
            await self.wait_for_batch(timeout)
            self._engine.check_serving()
        if job.error:
            if self._reader:
                self.stream.last_stop.failed(job.error, job.key.address)
            raise job.error.with_traceback(None)
        return job.state is State.READY

    def _deepen(self) -> None:
        """Claim enough batches to keep the workers busy, since the trainer has to wait. `advance` undoes it slowly."""
        if self._is_auto:
            wanted = self._scheduler.wanted_depth(self._account, self._engine.pool.size)
            self._account.depth = min(max(wanted, self._least_depth), MAX_QUEUE)
            self._waited_at = time.monotonic()
            self.finished()

    async def wait_for_wake(self, timeout: float | None = None) -> None:
        """Wait until `wake` is called. Raises Unavailable if the service has stopped serving."""
        self._engine.check_serving()
        self._engine.dispatch()
        await self.sleep(timeout)
        self._engine.check_serving()

    def pin(self) -> memoryview:
        """Return the ready batch's bytes. They stay valid until `advance`, `close` or a call of `on_reset`."""
        assert self._head and self._head.lease
        self._scheduler.pin(self._account, time.monotonic())
        self.pinned_at = self._head.lease.offset
        return self._engine.arena.view(self.pinned_at, self._head.size)

    def pin_group(self) -> list[tuple[int, memoryview]]:
        """Like `pin`, but for as many small batches as are ready. Return each one's offset in the arena and its bytes.

        Call `advance` for each, with no wait between the calls.
        """
        jobs = self._scheduler.pin(self._account, time.monotonic(), min(MAX_GROUP, self._engine.frame_limit // 8))
        return [(job.lease.offset, self._engine.arena.view(job.lease.offset, job.size)) for job in jobs if job.lease]

    def made_progress(self) -> None:
        self._account.active_at = time.monotonic()

    def advance(self) -> None:
        """Record that the pinned batch has been sent, and move on to the next."""
        job, self._head = self._head, None
        assert job
        if not self._closed:
            self._scheduler.take(self._account, time.monotonic())
            if job.key.purpose == "serve":
                self.stream.count_served(job.rows, job.size)
                self.stream.contents.count(job.key.address, job.key.period, job.contents)
                if self.stream.last_stop.trouble and self._reader:
                    connected_at = self.trainer.connected_at if self.trainer else self._account.opened_at
                    self.stream.last_stop.served(job.key.address, connected_at)
                if self.trainer:
                    self.trainer.sent = (self.stream.history.step_of(job.key.address), *job.key.address.position)
                if self._reader and self._engine.config.pickled_objects is None:  # local() serves only its own rank
                    self.stream.rank_watch.served(job.key.address)
                self.stream.on_served(job.key.address, self._account.ids)
            if time.monotonic() - self._waited_at > _DEEP_FOR:
                self._account.depth = max(self._account.depth - 1, self._least_depth)
            self.finished()
            self._engine.dispatch()

    def close(self) -> None:
        self._closed = True
        self.detach()
        if self._reader:
            self.stream.readers.detach(self._reader, time.monotonic())
            self._reader = None
        self._scheduler.close(self._account)
        self._engine.dispatch()

    def _reset(self) -> None:
        self._closed = True
        self._engine.connections_reset += 1
        self.on_reset()
