"""Loader and AsyncLoader. They share the position and prefetching logic, and differ only in how they wait."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator, Iterator
from typing import Any, Self

from batchwell._loader import frameworks
from batchwell._loader.base import BaseLoader
from batchwell._loader.prefetcher import Prefetcher
from batchwell._wire.batch import Info

_WAIT_SLICE = 0.1  # seconds. On Windows, Ctrl-C does not interrupt a wait for a lock


class Loader(BaseLoader):
    """Reads the batches of one stream from a batchwell service. Each `for` loop runs one epoch.

    A batch is a plain dict or tuple, shaped like a sample. Its arrays are writable and belong to the caller. The loader
    batches, shuffles and shards by itself, so never put it inside a DataLoader.

    The loader connects on first use. Close it with `close` or a `with` block.

    Example::

        with batchwell.Loader("http://127.0.0.1:8470", "train", batch_size=32, output="torch") as loader:
            for epoch in range(loader.epoch, 10):
                for batch in loader:
                    train_step(batch["image"], batch["label"])

    Args:
        url: The service's URL, which may have a path prefix, or a list of the URLs of replicas.
        stream: The stream's name in the service's config.
        batch_size: The rows in a batch, for each rank. Defaults to the stream's setting. A stream with buckets
            takes none.
        rank: This process's rank, counted from 0. Defaults to the rank in an initialised `torch.distributed`, or else
            to the environment variable RANK.
        world_size: The number of ranks that share each epoch. Defaults to the size of an initialised
            `torch.distributed`, or else to the environment variable WORLD_SIZE, or else to 1.
        seed: The seed of the sample order and of random augmentations. Defaults to the stream's setting.
        shuffle: Whether each epoch has a new random order. Defaults to the stream's setting.
        last: What to do with an epoch's incomplete last step: "keep" it short, "pad" it with filler rows, or "drop" it.
            Filler rows are copies of early samples, with `valid` false. Defaults to the stream's setting.
        sampler: A PyTorch sampler, or any iterable of ids, which number the stream's samples from 0. It is iterated
            once for each `for`, and decides the order and this rank's share. The loader adds no shuffle or sharding.
        batch_sampler: The same for whole batches: an iterable of lists of ids. It takes the place of `sampler`,
            `batch_size` and `last`.
        output: "numpy" for NumPy arrays, or "torch" for tensors. With "numpy", bfloat16 arrives as float32.
        device: A torch device, such as "cuda", to which each batch is copied. Implies `output="torch"`.
        pin_memory: Whether to put tensors in pinned memory, if CUDA is available. Implies `output="torch"`.
        device_ops: The ops `normalize` and `channels_first`, written as in a config, to run on `device` rather than
            in the service, so that only uint8 travels. Implies `output="torch"`.
        transform: A function that is called on each batch in the trainer's process. The loader yields its result.
        with_info: Whether to add the arrays `ids` and `valid` to each batch: as keys of a dict, or as the last two
            items of a tuple. Use this with frameworks that read ahead, where `loader.info` describes a later batch.
        transport: "http", "ws" (websocket) or "auto". "auto" uses shared memory where the service is on this machine
            and its memory can be opened, and otherwise HTTP.
        compress: Whether to ask for zstd-compressed batches, which helps on a slow network.
        token: The service's access token. Defaults to the environment variable BATCHWELL_TOKEN.
        prefetch: The number of batches to keep ready in the trainer, also across the end of an epoch.
        timeout: Seconds to keep retrying when the service is silent or unreachable.
        ca: The path of a PEM file with the certificate authority to trust for https. Defaults to the system's.
        strict: False makes `load_state_dict` act as with its own `strict=False`, also when a framework calls it.

    Attributes:
        info: The `Info` of the batch last yielded, or None before the first batch.

    Raises:
        ConfigError: An argument is unknown or invalid.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Any]:
        """Yield the remaining batches of the current epoch.

        After a `break`, the next loop starts the following epoch. `next(iter(loader))` counts as a `break`, so use
        `loader[0]` to inspect a batch. After an error, the next loop asks for the failed batch again.

        Raises:
            Unavailable: The service did not answer within `timeout`.
            SampleError: A sample could not be read or processed.
            StreamChanged: The stream's data, code or definition has changed since the loader first connected.
            RequestError: The service refused the request, for example for an unknown stream or a wrong token.
            ConfigError: The loader is closed, its rank is unknown, or something else moved its position in mid-loop.
        """
        for prefetcher in self._iterate():
            with self._wait_reporter:
                _block(prefetcher)
            if self._has_ended(prefetcher):
                return
            yield self._yield_from(prefetcher)

    def __getitem__(self, step: int) -> Any:
        """Return the batch of `step`, counted from 0 across epochs, without moving the loader's position."""
        frameworks.refuse_use_as_dataset()
        return self.fetch(step)[0]

    def fetch(self, step: int) -> tuple[Any, Info]:
        """Fetch one batch and its metadata, without moving the loader's position.

        Args:
            step: The batch's step, counted from 0 across epochs.

        Returns:
            The batch, as `loader[step]` gives it, and its `Info`.

        Raises:
            NoAddress: The stream is a generator, or the loader has a sampler. Such batches cannot be fetched by step.
            Error: Any error that iterating can raise.
        """
        return self._fetch(step)

    def _fetch(self, step: int, any_order: bool = False) -> tuple[Any, Info]:
        with self._fetching(step, any_order) as prefetcher:
            _block(prefetcher)
            return self._present(batch := prefetcher.take()), batch.info


def _block(prefetcher: Prefetcher) -> None:
    """Block this thread until the prefetcher has a batch or an error."""
    arrival = threading.Lock()
    arrival.acquire()
    try:
        if prefetcher.call_on_arrival(arrival.release):
            while not arrival.acquire(timeout=_WAIT_SLICE):
                pass
    finally:
        prefetcher.forget()  # after Ctrl-C, nobody is waiting any more


class AsyncLoader(BaseLoader):
    """A `Loader` for asyncio: use `async with`, `async for`, `await loader[step]` and `await loader.fetch(step)`.

    Cancelling a wait loses no batch: the next `async for` continues with that batch. The other members are not
    coroutines. Some, such as `len(loader)`, block until the stream's description has been fetched, which `async with`
    does on entry. `len(loader)` also asks the service once in each later epoch, whose length a reload may have changed.

    Example::

        async with batchwell.AsyncLoader("http://127.0.0.1:8470", "train") as loader:
            async for batch in loader:
                await train_step(batch)

    The arguments, attributes and errors are those of `Loader`, which describes each of them:

    - the data to read: `url`, `stream`
    - the batches and their order: `batch_size`, `rank`, `world_size`, `seed`, `shuffle`, `last`, `strict`
    - an order of your own: `sampler`, `batch_sampler`
    - the format of a batch: `output`, `device`, `pin_memory`, `device_ops`, `transform`, `with_info`
    - the connection: `transport`, `compress`, `token`, `prefetch`, `timeout`, `ca`
    """

    async def __aenter__(self) -> Self:
        try:
            await self._connect()
        except BaseException:
            self._closed.set()
            raise
        return self

    async def __aexit__(self, *exc: object) -> None:
        await asyncio.to_thread(self.close)

    async def __aiter__(self) -> AsyncIterator[Any]:
        """Yield the remaining batches of the current epoch, with the same rules and errors as `Loader.__iter__`."""
        await self._connect()
        for prefetcher in self._iterate():
            mark = self._cursor.mark
            with self._wait_reporter:
                await _suspend(prefetcher)
            if self._cursor.mark != mark:  # another task has moved the loader, and this batch would move it back
                continue
            if self._has_ended(prefetcher):
                return
            yield self._yield_from(prefetcher)

    __iter__ = None  # otherwise a plain `for` would call __getitem__ with 0, 1, 2, ... for ever

    async def __getitem__(self, step: int) -> Any:
        """Return the batch of `step`, counted from 0 across epochs, without moving the loader's position."""
        return (await self.fetch(step))[0]

    async def fetch(self, step: int) -> tuple[Any, Info]:
        """Return the batch of `step` and its `Info`, without moving the loader's position. See `Loader.fetch`."""
        await self._connect()
        with self._fetching(step) as prefetcher:
            await _suspend(prefetcher)
            return self._present(batch := prefetcher.take()), batch.info

    async def _connect(self) -> None:
        if self._description is None:
            await asyncio.to_thread(self._describe)


async def _suspend(prefetcher: Prefetcher) -> None:
    """Suspend this task until the prefetcher has a batch or an error."""
    loop, arrival = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(arrival.set)

    try:
        if prefetcher.call_on_arrival(wake):
            await arrival.wait()
    finally:
        prefetcher.forget()
