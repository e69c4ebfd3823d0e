"""The feed of a generator stream, which has its own workers and its own part of the arena.

A generator cannot produce a batch again. So each batch is sent once, nothing is evicted or retried, and a failure is
final.
"""

import asyncio
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Self

from batchwell.errors import Error, RequestError, SampleError, ServiceError, from_wire
from batchwell_service.memory.arena import Allocator, Arena, Lease
from batchwell_service.metrics.trainers import Identity
from batchwell_service.pool.worker import Worker, stop_all
from batchwell_service.runtime.tasks import cancel_all
from batchwell_service.scheduling.jobs import IDLE_AFTER
from batchwell_service.streams.served_stream import ServedStream
from batchwell_service.streams.trouble import Trouble
from batchwell_service.streams.waiter import Waiter
from batchwell_workers.protocol import messages
from batchwell_workers.protocol.messages import Built, Failed, Finished, NeedSpace, Open, Outcome, Pull, Space

log = logging.getLogger("batchwell")


class FeedSetup(NamedTuple):
    """What a feed is given by its service."""

    opening: Open
    arena: Arena
    part: Lease  # of the arena
    workers: int
    queue: int
    time_to_open: float
    spawn: Callable[["GeneratorFeed"], Worker]
    check_serving: Callable[[], None]


class _Frame:
    def __init__(self, lease: Lease, rows: int) -> None:
        self.lease, self.rows = lease, rows
        self.size = 0  # 0 until the worker has written the frame


class GeneratorFeed:
    """Runs a generator for its subscribers. The first subscriber starts the workers and fixes the batch size."""

    def __init__(self, stream: ServedStream, setup: FeedSetup) -> None:
        self.stream, self.setup = stream, setup
        self.allocator = Allocator(setup.part.size)
        self.frame_limit = messages.frame_limit(setup.part.size)
        self.frames: deque[_Frame] = deque()  # unsent, by step
        self.subscriptions: dict[FeedSubscription, None] = {}
        self.error: Error | None = None
        self._shape: tuple[int, str] | None = None  # batch_size and last
        self._run = secrets.token_hex(8)
        self.size = stream.plan.spec.source.get("workers", setup.workers)
        self._running = self.size
        self._step = self._rows = self._pulling = 0
        self._workers: dict[Worker, int] = {}
        self._idle: deque[Worker] = deque()
        self._needy: deque[tuple[Worker, NeedSpace]] = deque()
        self._writing: dict[Worker, _Frame] = {}
        self._keepers: list[asyncio.Task[None]] = []

    @property
    def workers(self) -> list[Worker]:
        return list(self._workers)

    @property
    def is_spent(self) -> bool:
        return not (self._running or self.frames or self.error)

    def check_shape(self, batch_size: int | None, last: str | None) -> None:
        spec = self.stream.plan.spec
        settled = self._shape or (spec.batch_size, spec.last)
        asked = (batch_size or settled[0], last or settled[1])
        if self._shape not in (None, asked):
            raise RequestError(
                f"stream {self.stream.name!r} is a generator, whose batches all subscribers share. Its first asked for "
                f"batch_size {settled[0]} and last {settled[1]!r}; ask for the same."
            )
        self._shape = asked

    def start(self) -> None:
        if not self._keepers:
            self._keepers = [asyncio.create_task(self._keep(number)) for number in range(self.size)]

    async def stop(self) -> None:
        await cancel_all(self._keepers)
        workers, self._workers = self._workers, {}
        self._idle.clear()
        await stop_all(list(workers))

    async def _keep(self, number: int) -> None:
        try:
            worker = self.setup.spawn(self)
        except OSError as error:
            self._fail(ServiceError(f"cannot start a worker: {error}."))
            return
        self._workers[worker] = number
        await worker.process.connect()
        if isinstance(answer := await worker.ask(self.setup.opening, self.setup.time_to_open), Failed):
            self._fail(from_wire(answer.error))
        elif answer:
            self._idle.append(worker)
            self.move()
        if self.error:
            worker.kill("was no longer needed")
        death = await worker.death()
        worker.close()
        if self._workers.pop(worker) >= 0:
            message = f"stream {self.stream.name!r}: the worker of generator {number} {death.how}.{death.trace}"
            self._fail(SampleError(message, "sample_timeout") if death.hung else ServiceError(message, "worker_lost"))

    def _fail(self, error: Error) -> None:
        if not self.error:
            first, _, rest = str(error).partition("\n")
            final = " Starting it again would repeat rows, so it gives no more until the service is restarted."
            self.error = type(error)(f"{first.rstrip('.')}.{final}\n{rest}".rstrip(), error.code, id=error.id)
            self.stream.last_stop.trouble = Trouble.of_error(self.error)
            log.error("%s", first)
            self.frames = deque(frame for frame in self.frames if frame.size)
            for worker in self._workers:
                worker.kill("was no longer needed")
            self.wake_all()

    def worker_said(self, worker: Worker, message: Outcome) -> None:
        if worker not in self._workers:
            return  # the worker is being stopped
        worker.rest()
        if isinstance(message, Failed):
            self._fail(from_wire(message.error))
        elif isinstance(message, NeedSpace):
            self._needy.append((worker, message))
        elif isinstance(message, Built):
            self._writing.pop(worker).size, self.stream.fields = message.size, message.fields
            self.stream.batches_built += 1
            self.stream.note(message.notes)
            self.stream.meter.built(message.seconds, message.timing)
            self._idle.append(worker)
        elif isinstance(message, Finished):
            self._pulling, self._running, self._workers[worker] = self._pulling - 1, self._running - 1, -1
            worker.process.hang_up()
        self.move()
        if not isinstance(message, NeedSpace):
            self.wake_all()

    def move(self) -> None:
        """Give space to the workers that wait for it, and ask idle workers for batches while the queue has room."""
        while self._needy and not self.error and (lease := self._lease(self._needy[0][1].size)):
            worker, need = self._needy.popleft()
            self.frames.append(frame := _Frame(lease, need.rows))
            self._writing[worker] = frame
            worker.send(
                Space(
                    self.setup.part.offset + lease.offset, messages.generator_place(self._step, self._rows, need.rows)
                )
            )
            self._step, self._rows, self._pulling = self._step + 1, self._rows + need.rows, self._pulling - 1
        while (
            self._idle and self.subscriptions and not self.error and len(self.frames) + self._pulling < self.setup.queue
        ):
            assert self._shape
            worker, self._pulling = self._idle.popleft(), self._pulling + 1
            worker.send(
                Pull(self.stream.name, self._workers[worker], self.size, *self._shape, self._run, self.frame_limit)
            )

    def _lease(self, size: int) -> Lease | None:
        """Allocate space for a frame, or return None.

        A stalled connection is cut, which loses its batch, only if a waiting trainer could otherwise get no batch.
        """
        while not (lease := self.allocator.allocate(size)):
            sending = [other for other in self.subscriptions if other.pinned]
            oldest = min(sending, key=lambda other: other.active_at, default=None)
            if self.frames or len(sending) == len(self.subscriptions) or not oldest:
                break
            if time.monotonic() - oldest.active_at <= IDLE_AFTER:
                break
            oldest.on_reset()
            oldest.leave()
        return lease

    def wake_all(self) -> None:
        for subscription in self.subscriptions:
            subscription.wake()


class FeedSubscription(Waiter):
    """A subscription to a generator, with the interface of Subscription.

    `pin` removes a batch from the feed, so no other trainer gets that batch even if sending it fails.
    """

    def __init__(self, feed: GeneratorFeed, steps: int | None, identity: Identity | None = None) -> None:
        super().__init__(feed.stream, identity and feed.stream.trainers.attach(identity))
        self._feed, self._steps = feed, steps
        self.pinned: _Frame | None = None
        self.active_at = 0.0
        self.on_reset: Callable[[], None] = lambda: None
        feed.subscriptions[self] = None
        feed.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()

    def finished(self) -> bool:
        return self._steps == 0 or self._feed.is_spent

    async def ready(self, timeout: float | None = None) -> bool:
        feed, deadline = self._feed, time.monotonic() + (timeout or 3600)
        feed.setup.check_serving()
        while not (feed.frames and feed.frames[0].size):
            if feed.error:
                raise feed.error.with_traceback(None)
            if feed.is_spent or (left := deadline - time.monotonic()) <= 0:
                return False
            feed.move()
            await self.wait_for_batch(left)
            feed.setup.check_serving()
        return True

    async def wait_for_wake(self, timeout: float | None = None) -> None:
        self._feed.setup.check_serving()
        self._feed.move()
        await self.sleep(timeout)
        self._feed.setup.check_serving()

    def pin(self) -> memoryview:
        frame = self.pinned = self._feed.frames.popleft()
        self.made_progress()
        self._feed.wake_all()
        self.pinned_at = self._feed.setup.part.offset + frame.lease.offset
        return self._feed.setup.arena.view(self.pinned_at, frame.size)

    def made_progress(self) -> None:
        self.active_at = time.monotonic()

    def advance(self) -> None:
        if self.pinned:
            self.stream.count_served(self.pinned.rows, self.pinned.size)
        self._steps = self._steps and self._steps - 1
        self._release()
        self._feed.move()

    def leave(self) -> None:
        self.detach()
        self._release()
        self._feed.subscriptions.pop(self, None)

    def close(self) -> None:
        self.leave()
        self._feed.move()

    def _release(self) -> None:
        if self.pinned:
            self._feed.allocator.free(self.pinned.lease)
        self.pinned = None
