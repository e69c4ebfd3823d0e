"""Reading ahead for trainers that GET one step after another."""

import asyncio
from collections import OrderedDict

from batchwell._wire.address import Address
from batchwell._wire.compression import CODEC
from batchwell_service.engine import Engine
from batchwell_service.metrics.trainers import Identity
from batchwell_service.scheduling.jobs import JobKey
from batchwell_service.streams.served_stream import ServedStream
from batchwell_service.streams.subscription import AddressRange, Subscription

MAX_READERS = 512
FORGET_AFTER = 120.0
_TO_TRAIN_ON = ("frame", "npz", CODEC)


class ReadAhead:
    """Keeps a trainer's subscription between two GETs, keyed by the batch that the trainer would ask for next.

    A first GET builds only the requested batch, so looking at one batch costs one build.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._resting: OrderedDict[JobKey, tuple[Subscription | None, asyncio.TimerHandle]] = OrderedDict()

    def subscribe(self, stream: ServedStream, address: Address, format: str, identity: Identity) -> Subscription:
        key, trainer = stream.job_key(address, format), identity if format in _TO_TRAIN_ON else None
        if key not in self._resting:
            return Subscription(self._engine, stream, AddressRange(*address, steps=1), format, identity=trainer)
        subscription, timer = self._resting.pop(key)
        timer.cancel()
        subscription, series = (
            subscription or Subscription(self._engine, stream, AddressRange(*address), format),
            address.series,
        )
        if trainer:
            trainer = trainer._replace(id=trainer.id or f"{trainer.peer} {series}", comes_and_goes=True)
            subscription.trainer = stream.trainers.attach(trainer, series.rank, series.world_size)
        return subscription

    def rest(self, subscription: Subscription, served: Address, format: str) -> None:
        """Keep `subscription` for a GET of the batch after `served`, or only note that such a GET should read ahead."""
        key = subscription.stream.job_key(subscription.stream.history.following(served), format)
        reads_ahead = not subscription.finished()
        subscription.detach()  # the subscription may be kept long after its trainer has gone
        if not reads_ahead:
            subscription.close()
            if key in self._resting:
                return
        self._forget(key)
        timer = asyncio.get_running_loop().call_later(FORGET_AFTER, self._forget, key)
        self._resting[key] = (subscription if reads_ahead else None, timer)
        if len(self._resting) > MAX_READERS:
            self._forget(next(iter(self._resting)))

    def _forget(self, key: JobKey) -> None:
        if key in self._resting:
            subscription, timer = self._resting.pop(key)
            timer.cancel()
            if subscription:
                subscription.close()
