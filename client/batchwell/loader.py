"""Loader and AsyncLoader: one cursor and one prefetcher, waited on in two ways."""

import asyncio
import contextlib
import functools
import logging
import os
import re
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Never, Self

from batchwell._loader import frameworks
from batchwell._loader.batch_requests import AddressedRequest, BatchRequest, GeneratorRequest
from batchwell._loader.cursor import Cursor, State
from batchwell._loader.prefetcher import Prefetcher
from batchwell._loader.presenter import Presenter
from batchwell._loader.rank import find_rank
from batchwell._loader.sampler import Sampler
from batchwell._loader.wait_reporter import WaitReporter
from batchwell._local.dataloader_args import unknown_argument
from batchwell._transport.endpoint import Endpoint, check_timeout
from batchwell._transport.remote_stream import MAX_REPLICAS, Description, Remote
from batchwell._transport.subscribe import TRANSPORTS
from batchwell._wire.address import MAX_POSITION, Address, Position, Series, check_choice, whole_number
from batchwell._wire.batch import Info
from batchwell.errors import ConfigError, StreamChanged, no_address

log = logging.getLogger("batchwell")

MAX_PREFETCH = 4096
_WAIT_SLICE = 0.1  # seconds. On Windows, Ctrl-C does not interrupt a wait for a lock
_NOT_COPIED = ("_closed", "_prefetcher", "_stop_prefetcher", "_wait_reporter", "service")


def _endpoints(url: Any, token: str | None, ca: str | os.PathLike[str] | None) -> list[Endpoint]:
    urls = url if isinstance(url, list | tuple) else [url]
    if urls and not isinstance(urls[0], str | os.PathLike):
        raise ConfigError(f"url is {url!r:.80}; it must be a service's address. For a dataset, use batchwell.local().")
    if urls and (isinstance(urls[0], os.PathLike) or re.match(r"[/~]|\.\.?/|[^:]*\.toml$", urls[0])):
        raise ConfigError(f"url is the path {str(urls[0])!r}. Give it to `batchwell serve`, or to batchwell.serve().")
    if not 0 < len(urls) <= MAX_REPLICAS:
        raise ConfigError(f"url lists {len(urls)} replicas; it must list from 1 to {MAX_REPLICAS}.")
    return list({endpoint.url: endpoint for endpoint in (Endpoint(each, token, ca) for each in urls)}.values())


class _BaseLoader:
    batch_sampler = None  # Lightning looks for it
    _was_warned = False

    def __init__(
        self,
        url: str | Sequence[str],
        stream: str = "default",
        *,
        batch_size: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        seed: int | None = None,
        shuffle: bool | None = None,
        last: Literal["keep", "pad", "drop"] | None = None,
        output: Literal["numpy", "torch"] = "numpy",
        device: Any = None,
        pin_memory: bool = False,
        transform: Callable[[Any], Any] | None = None,
        with_info: bool = False,
        transport: Literal["auto", "http", "ws"] = "auto",
        compress: bool = False,
        token: str | None = None,
        prefetch: int = 2,
        timeout: float = 60.0,
        ca: str | os.PathLike[str] | None = None,
        **unknown: Never,
    ) -> None:
        for name in unknown:
            raise unknown_argument("a Loader", name, _BaseLoader.__init__.__kwdefaults__ or ())
        if transport not in TRANSPORTS:
            raise ConfigError(f"transport is {transport!r}; it must be 'auto', 'http' or 'ws'.")
        if not isinstance(stream, str) or not stream:
            fix = f" For a batch size, write batch_size={stream}." if isinstance(stream, int) else ""
            raise ConfigError(f"stream is {stream!r}; it must be a stream's name.{fix}")
        given: dict[str, Any] = {"batch_size": batch_size, "rank": rank, "world_size": world_size}
        given |= {"seed": seed, "shuffle": shuffle, "last": last}
        self._choices = {name: check_choice(name, value) for name, value in given.items() if value is not None}
        self._remote = Remote(_endpoints(url, token, ca), stream, transport, check_timeout(timeout), compress)
        self._present = Presenter(output, with_info, transform, device, pin_memory)
        self._depth = whole_number("prefetch", prefetch, 0, MAX_PREFETCH)
        self._cursor = Cursor()
        self._description: Description | None = None
        self._prefetched: Series | None = None
        self._generated: GeneratorRequest | None = None
        self._found_rank: tuple[int, int] | None = None
        self._was_drained = False
        self._disconnected()
        self.info: Info | None = None
        """The batch last yielded."""

    @property
    def epoch(self) -> int:
        """The epoch of the loader's position: where a fresh or resumed training loop starts."""
        return self._cursor.position.epoch

    @property
    def samples(self) -> int | None:
        """Of an epoch, over all ranks. None for a generator."""
        return self._describe().samples

    @property
    def classes(self) -> list[str] | None:
        return self._describe().classes

    @property
    def batch_size(self) -> int:
        return int(self._chosen("batch_size"))

    @property
    def sampler(self) -> Sampler:
        """For loops written for a DataLoader, which use `loader.sampler.set_epoch` and `len(loader.sampler)`."""
        return Sampler(self)

    @functools.cached_property  # which, unlike a property, `local()` can set
    def dataset(self) -> Any:
        raise AttributeError(frameworks.NO_DATASET)

    @property
    def series(self) -> Series:
        """All of its batches' addresses but their positions."""
        return self._series("tell its addresses")

    @property
    def waited(self) -> float:
        """The seconds that its `for` loops have waited for batches."""
        return self._wait_reporter.waited

    def __len__(self) -> int:
        return self._series().steps

    def __bool__(self) -> bool:
        return True  # `if loader:` must not need the service

    def set_epoch(self, epoch: int) -> None:
        """Move to the start of `epoch`, unless a loaded position is already in it."""
        self._cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batch last yielded: small, JSON-safe and equal on all ranks."""
        self._counted("save a position")
        fingerprint, position = self._describe().fingerprint, self._cursor.position
        return State(fingerprint, self._chosen("seed"), self._chosen("shuffle"), position).to_dict()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Continue from a saved position, with the state's own seed and shuffle."""
        saved, description, samples = State.from_dict(state), self._describe(), self._counted("load a position")
        position = saved.position
        if saved.fingerprint != description.fingerprint:
            if strict:
                raise StreamChanged(
                    f"the state was saved for fingerprint {saved.fingerprint}, but stream {description.name!r} "
                    f"has {description.fingerprint}: its data, code or definition differs. Serve the original, "
                    "or pass strict=False to take the position in the new stream."
                )
            if position.offset >= samples:
                position = Position(position.epoch + 1, 0)
        if position.offset >= samples:
            raise ConfigError(f"the state's offset is {position.offset}, past {samples} samples.")
        self._choices |= {"seed": saved.seed, "shuffle": saved.shuffle}
        self._cursor.load(position)

    def __getstate__(self) -> dict[str, Any]:
        """For a launcher that spawns its ranks. The copy has the position, and makes its own connection."""
        return {name: value for name, value in vars(self).items() if name not in _NOT_COPIED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._disconnected()

    def _disconnected(self) -> None:
        self._closed = threading.Event()
        self._prefetcher: Prefetcher | None = None
        self._stop_prefetcher: Callable[[], object] = lambda: None
        self._wait_reporter = WaitReporter()
        weakref.finalize(self, self._wait_reporter.stop)

    def close(self) -> None:
        """End the connection and its thread. `state_dict` still works."""
        self._closed.set()
        self._wait_reporter.stop()
        self._stop_prefetcher()
        if self._prefetcher:
            self._prefetcher.join()

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise ConfigError("this loader is closed. Use it inside its `with` block, or make a new one.")

    def _describe(self) -> Description:
        if self._description is None:
            self._check_open()
            self._description = self._remote.describe(self._closed)
        return self._description

    def _chosen(self, name: str) -> Any:
        return self._choices[name] if name in self._choices else self._describe().defaults[name]

    def _counted(self, wish: str) -> int:
        if (samples := self.samples) is None:
            raise no_address(self._describe().name, wish)
        return samples

    def _series(self, wish: str = "tell its length") -> Series:
        samples = self._counted(wish)
        rank, world_size = self._found_rank or find_rank(self._choices.get("rank"), self._choices.get("world_size"))
        choices: dict[str, Any] = self._describe().defaults | self._choices | {"rank": rank, "world_size": world_size}
        series = Series(samples, **choices)
        series.check()
        return series

    def _iterate(self) -> Iterator[Prefetcher]:
        """For each batch of one `for`, the prefetcher that has it coming."""
        self._check_open()
        description = self._describe()
        if description.samples is None:
            self._generated = self._generated or GeneratorRequest(description, self._choices)
            if self._was_drained:
                log.warning("batchwell: the generator %r has finished; for more epochs, loop in it", description.name)
            while True:
                yield self._prefetch(self._generated, None, Position(0, 0))
        series = self._series()
        frameworks.refuse_second_sharding(series.world_size, "rank" in self._choices)
        # A lone process stays open to ranks: it may have looked at a batch before its launcher started the others.
        self._found_rank = (series.rank, series.world_size) if series.world_size > 1 else None
        if self._cursor.has_only_peeked and not self._was_warned:
            self._was_warned = True
            log.warning(
                "batchwell: a loop was left after one batch, so the rest of epoch %d is passed over. To look at a "
                "batch and move nothing, use loader[0].",
                self.epoch,
            )
        iteration = self._cursor.begin()
        with frameworks.told_to_accelerate(series) as end:
            while (position := self._cursor.wanted(iteration, series)) is not None:
                self._cursor.interrupt()  # until the batch is yielded, leaving the loop is no `break`
                end.note(series, position)
                yield self._prefetch(AddressedRequest(description, Address(series, position)), series, position)

    def _prefetch(self, request: BatchRequest, series: Series | None, position: Position) -> Prefetcher:
        self._check_open()
        if not (self._prefetcher and self._prefetched == series and self._prefetcher.is_at(position)):
            self._stop_prefetcher()
            if self._wait_reporter.pid != os.getpid():
                self._disconnected()
            self._wait_reporter.start(request.description.name, series.world_size if series else 1)
            self._prefetcher, self._prefetched = (
                Prefetcher(self._remote, request, position, self._depth, self._present.stage(), self._wait_reporter),
                series,
            )
            # A loader that is dropped without `with` must not keep its subscription for ever.
            self._stop_prefetcher = weakref.finalize(self, self._prefetcher.stop)
        return self._prefetcher

    def _has_ended(self, prefetcher: Prefetcher) -> bool:
        self._was_drained = prefetcher.has_ended
        return self._was_drained

    def _yield_from(self, prefetcher: Prefetcher) -> Any:
        batch = prefetcher.take()
        presented = self._present(batch)
        self._cursor.advance(batch.next)
        self.info, self._wait_reporter.step = batch.info, batch.info.step
        return presented

    @contextlib.contextmanager
    def _fetching(self, step: int) -> Iterator[Prefetcher]:
        self._check_open()
        series = self._series("give a step")
        position = series.position_of(whole_number("step", step, 0, MAX_POSITION - 1))
        request = AddressedRequest(self._describe(), Address(series, position), once=True)
        prefetcher = Prefetcher(self._remote, request, position, 1, self._present.stage())
        try:
            yield prefetcher
        finally:
            prefetcher.stop()


class Loader(_BaseLoader):
    """Batches of one stream: each `for` is one epoch. Arguments left out take the stream's defaults."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Any]:
        for prefetcher in self._iterate():
            with self._wait_reporter:
                _block(prefetcher)
            if self._has_ended(prefetcher):
                return
            yield self._yield_from(prefetcher)

    def __getitem__(self, step: int) -> Any:
        """The batch of one step, counted across epochs. The loader's position stays."""
        frameworks.refuse_use_as_dataset()
        return self.fetch(step)[0]

    def fetch(self, step: int) -> tuple[Any, Info]:
        """`loader[step]`, with that batch's `info`."""
        with self._fetching(step) as prefetcher:
            _block(prefetcher)
            return self._present(batch := prefetcher.take()), batch.info


def _block(prefetcher: Prefetcher) -> None:
    arrival = threading.Lock()
    arrival.acquire()
    try:
        if prefetcher.call_on_arrival(arrival.release):
            while not arrival.acquire(timeout=_WAIT_SLICE):
                pass
    finally:
        prefetcher.forget()  # after Ctrl-C, nobody is waiting any more


class AsyncLoader(_BaseLoader):
    """A Loader for `async with` and `async for`.

    Cancelling a wait loses no batch: the next `async for` continues at it.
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
        await self._connect()
        for prefetcher in self._iterate():
            with self._wait_reporter:
                await _suspend(prefetcher)
            if self._has_ended(prefetcher):
                return
            yield self._yield_from(prefetcher)

    __iter__ = None  # or a plain `for` would count through __getitem__ for ever

    async def __getitem__(self, step: int) -> Any:
        """`await loader[step]`: the batch of one step. The loader's position stays."""
        return (await self.fetch(step))[0]

    async def fetch(self, step: int) -> tuple[Any, Info]:
        """`await loader[step]`, with that batch's `info`."""
        await self._connect()
        with self._fetching(step) as prefetcher:
            await _suspend(prefetcher)
            return self._present(batch := prefetcher.take()), batch.info

    async def _connect(self) -> None:
        if self._description is None:
            await asyncio.to_thread(self._describe)


async def _suspend(prefetcher: Prefetcher) -> None:
    loop, arrival = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(arrival.set)

    try:
        if prefetcher.call_on_arrival(wake):
            await arrival.wait()
    finally:
        prefetcher.forget()
