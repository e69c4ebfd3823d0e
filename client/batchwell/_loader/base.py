"""What `Loader` and `AsyncLoader` share: the arguments, the position and its state, and the steps of a `for`."""

import contextlib
import functools
import logging
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, Never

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
from batchwell._transport.remote_stream import MAX_REPLICAS, TRANSIENT_ERRORS, Description, Remote
from batchwell._transport.subscribe import TRANSPORTS
from batchwell._wire.address import MAX_POSITION, Address, Position, Series, check_choice, no_batch_size, whole_number
from batchwell._wire.batch import Info
from batchwell._wire.history import History
from batchwell.errors import ConfigError, StreamChanged, no_address

log = logging.getLogger("batchwell")

MAX_PREFETCH = 4096
_RISKS = (
    "If samples or weights differ, the rest of this epoch repeats some samples and skips others, samples may cross "
    "between subsets, such as from training to validation, and classes may be renumbered."
)
_NOT_COPIED = ("_closed", "_prefetcher", "_stop_prefetcher", "_wait_reporter", "_epoch_end", "service")


def _endpoints(url: Any, token: str | None, ca: str | os.PathLike[str] | None) -> list[Endpoint]:
    """Validate the `url` argument, and return one Endpoint for each distinct URL in it."""
    urls = url if isinstance(url, list | tuple) else [url]
    if urls and not isinstance(urls[0], str | os.PathLike):
        raise ConfigError(f"url is {url!r:.80}; it must be a service's address. For a dataset, use batchwell.local().")
    if urls and (isinstance(urls[0], os.PathLike) or re.match(r"[/~]|\.\.?/|[^:]*\.toml$", urls[0])):
        raise ConfigError(f"url is the path {str(urls[0])!r}. Give it to `batchwell serve`, or to batchwell.serve().")
    if not 0 < len(urls) <= MAX_REPLICAS:
        raise ConfigError(f"url lists {len(urls)} replicas; it must list from 1 to {MAX_REPLICAS}.")
    return list({endpoint.url: endpoint for endpoint in (Endpoint(each, token, ca) for each in urls)}.values())


class BaseLoader:
    """The part of Loader and AsyncLoader that does not wait for batches. Loader documents the arguments."""

    batch_sampler = None  # Lightning reads this attribute of any loader
    _was_warned = False
    _is_strict = True
    _measured_epoch: int | None = None  # the epoch in which `len` was last asked for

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
        strict: bool = True,
        **unknown: Never,
    ) -> None:
        for name in unknown:
            raise unknown_argument("a Loader", name, BaseLoader.__init__.__kwdefaults__ or ())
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
        self._cursor, self._is_strict = Cursor(), bool(strict)
        self._description: Description | None = None
        self._prefetched: Series | None = None
        self._generated: GeneratorRequest | None = None
        self._found_rank: tuple[int, int] | None = None
        self._was_drained = False
        self._disconnected()
        self.info: Info | None = None
        """The step, ids and validity flags of the batch last yielded, or None before the first batch."""

    @property
    def epoch(self) -> int:
        """The epoch of the loader's position. Start a fresh or resumed training loop at this epoch."""
        return self._cursor.position.epoch

    @property
    def samples(self) -> int | None:
        """The samples in the current epoch, over all ranks. With buckets, the batches. None for a generator stream."""
        return self._describe().samples and self._history.samples_in(self.epoch)

    @property
    def classes(self) -> list[str] | None:
        """The stream's class names, indexed by label. None if the stream has no class names."""
        return self._describe().classes

    @property
    def batch_size(self) -> int | None:
        """The rows in a full batch of this rank: the `batch_size` argument, or else the stream's default.

        None for a stream with buckets, whose batches differ in size.
        """
        size: int | None = self._chosen("batch_size")
        return size

    @property
    def sampler(self) -> Sampler:
        """A stand-in for a DistributedSampler, for training loops that were written for a DataLoader.

        `loader.sampler.set_epoch(n)` is the same as `loader.set_epoch(n)`. `len(loader.sampler)` is the number of rows
        that this rank gets in a whole epoch, filler included.
        """
        return Sampler(self)

    @functools.cached_property  # not a property, because `local()` assigns to it
    def dataset(self) -> Any:
        """Raises AttributeError, because the service holds the data set. Only a loader from `local()` has one."""
        raise AttributeError(frameworks.NO_DATASET)

    @property
    def series(self) -> Series:
        """The parameters that decide which batches this rank gets, with the stream's defaults filled in.

        The result is a named tuple of `samples`, `batch_size`, `rank`, `world_size`, `seed`, `shuffle` and `last`.
        Together with an epoch and an offset, it is the address of a batch.

        Raises:
            NoAddress: The stream is a generator.
        """
        return self._series("tell its addresses")

    @property
    def waited(self) -> float:
        """The total seconds that `for` loops over this loader have waited for batches."""
        return self._wait_reporter.waited

    def __len__(self) -> int:
        """Return the number of steps in the whole of the current epoch. Raises NoAddress for a generator stream."""
        steps, measured, self._measured_epoch = self._series().steps, self._measured_epoch, self.epoch
        if measured in (None, self.epoch) or self._closed.is_set():
            return steps
        # A reload may have given this epoch another length, and no batch of it need have arrived to show that.
        with contextlib.suppress(*TRANSIENT_ERRORS):
            self._remote.refresh_history(self._describe(), self._remote.reached)
        return self._series().steps

    def __bool__(self) -> bool:
        return True  # `if loader:` must not need the service

    def set_epoch(self, epoch: int) -> None:
        """Move to the start of an epoch.

        If `load_state_dict` has just restored a position in that epoch, the position stays. A loop that calls
        `set_epoch` before every epoch therefore still resumes in mid-epoch.

        Args:
            epoch: The epoch's number, counted from 0.

        Raises:
            ConfigError: `epoch` is not a whole number, or is out of range.
        """
        self._cursor.set_epoch(epoch)

    def skip(self, steps: int) -> None:
        """Move the position on without fetching anything, such as past the batches of a loss spike.

        Call it on every rank. A running `for` loop goes on from the new position, or ends if that is in a later epoch.

        Args:
            steps: How many steps to leave out.

        Raises:
            ConfigError: `steps` is not a whole number, or is out of range.
            NoAddress: The stream is a generator, which has no position.
        """
        series = self._series("skip steps")
        if steps := whole_number("steps", steps, 0, MAX_POSITION - 1):
            self._cursor.skip(steps, self._history, series)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the batch last yielded, to be saved in a checkpoint.

        Returns:
            A JSON-safe dict of `version`, `fingerprint`, `seed`, `shuffle`, `epoch` and `offset`.
            It is the same on every rank, and can be loaded with any batch size and world size.

        Raises:
            NoAddress: The stream is a generator, which has no position.
        """
        self._counted("save a position")
        position = self._cursor.position
        return State(self._history.before(position), self._chosen("seed"), self._chosen("shuffle"), position).to_dict()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> None:
        """Continue from a saved position. The loader also adopts the state's seed and shuffle setting.

        Args:
            state: A dict that `state_dict` returned.
            strict: Whether to refuse a state that was saved for a stream with another fingerprint. If False, the
                position is applied to this stream with a warning, and an offset past its end moves to the next epoch.
                The loader's own `strict=False` has the same effect.

        Raises:
            StreamChanged: `strict` is true, and the stream's data, code or definition has changed before the
                state's position. Changes from that position on need no `strict=False`.
            ConfigError: `state` is malformed, or has a version that this release cannot read.
            NoAddress: The stream is a generator, which has no position.
        """
        saved, description = State.from_dict(state), self._describe()
        position = saved.position
        self._counted("load a position")
        if saved.fingerprint != self._history.before(position) and not self._closed.is_set():
            with contextlib.suppress(*TRANSIENT_ERRORS):  # the state may be from after a reload
                if self._remote.refresh_history(description, Position(0, 0)):
                    self._stop_prefetcher()
        if saved.fingerprint != (ours := self._history.before(position)):
            difference = (
                f"the state was saved for fingerprint {saved.fingerprint}, but stream {description.name!r} has {ours}: "
                f"{self._history.explain(saved.fingerprint, position)}"
            )
            if strict and self._is_strict:
                raise StreamChanged(f"{difference}. Or pass strict=False to take the position in the new stream.")
            log.warning("batchwell: %s. With strict=False the position is taken anyway. %s", difference, _RISKS)
            if position.offset >= self._history.samples_in(position.epoch):
                position = Position(position.epoch + 1, 0)
        if position.offset >= (samples := self._history.samples_in(position.epoch)):
            raise ConfigError(f"the state's offset is {position.offset}, past {samples} samples.")
        self._choices |= {"seed": saved.seed, "shuffle": saved.shuffle}
        self._cursor.load(position)
        self._remote.reached = position

    def __getstate__(self) -> dict[str, Any]:
        """Support launchers that pickle a loader for each rank. The copy keeps the position and reconnects."""
        return {name: value for name, value in vars(self).items() if name not in _NOT_COPIED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._description:  # one that an earlier release has pickled lacks the later fields
            self._description = Description(*self._description)
        self._disconnected()

    def _disconnected(self) -> None:
        """Set up the per-process state of a loader that has no connection yet."""
        self._closed = threading.Event()
        self._prefetcher: Prefetcher | None = None
        self._stop_prefetcher: Callable[[], object] = lambda: None
        self._wait_reporter, self._epoch_end = WaitReporter(), frameworks.EpochEnd()
        weakref.finalize(self, self._wait_reporter.stop)

    def close(self) -> None:
        """Close the connection and stop the background threads. `state_dict` still works afterwards."""
        self._closed.set()
        self._wait_reporter.stop()
        self._stop_prefetcher()
        if self._prefetcher:
            self._prefetcher.join()

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise ConfigError("this loader is closed. Use it inside its `with` block, or make a new one.")

    def _describe(self) -> Description:
        """Return the stream's description, which is fetched from the service on first use."""
        if self._description is None:
            self._check_open()
            self._description = self._remote.describe(self._closed)
        return self._description

    @property
    def _history(self) -> History:
        return self._remote.history(self._describe())

    def _chosen(self, name: str) -> Any:
        """Return a batch parameter as the caller or a loaded state set it, or else the stream's default."""
        return self._choices[name] if name in self._choices else self._describe().defaults[name]

    def _counted(self, action: str) -> int:
        """Return the samples in an epoch. For a generator, raise NoAddress, saying that it cannot do `action`."""
        if (samples := self.samples) is None:
            raise no_address(self._describe().name, action)
        return samples

    def _series(self, action: str = "tell its length") -> Series:
        samples = self._counted(action)
        if self._describe().rows and "batch_size" in self._choices:
            raise no_batch_size(self._describe().name, self._choices["batch_size"])
        rank, world_size = self._found_rank or find_rank(self._choices.get("rank"), self._choices.get("world_size"))
        choices: dict[str, Any] = self._describe().defaults | self._choices | {"rank": rank, "world_size": world_size}
        series = Series(samples, **choices)
        self._history.check(series)
        return series

    def _iterate(self) -> Iterator[Prefetcher]:
        """Drive one `for` loop: for each batch, yield the prefetcher from which to take that batch."""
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
        # A world size of 1 is not remembered: the process may read a batch before its launcher starts the other ranks.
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
            while True:
                series = self._history.address(series, Position(iteration.epoch, 0)).series
                if (position := self._cursor.wanted(iteration, series)) is None:
                    return
                self._cursor.interrupt()  # leaving the loop before this batch is yielded must not count as a `break`
                end.note(series, position)
                prefetcher = self._prefetch(
                    AddressedRequest(self._remote, description, Address(series, position)), series, position
                )
                self._epoch_end = end
                yield prefetcher

    def _prefetch(self, request: BatchRequest, series: Series | None, position: Position) -> Prefetcher:
        """Return a prefetcher whose next batch is at `position`. The current one is reused if it is there."""
        self._check_open()
        series = series and series._replace(samples=0)  # a prefetcher reads on into an epoch of another length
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
        """Take the batch that has arrived, advance the position, and return the batch in the trainer's format."""
        batch = prefetcher.take()
        presented = self._present(batch)
        self._cursor.advance(batch.next)
        self._epoch_end.note_batch(batch)
        self.info, self._wait_reporter.step = batch.info, batch.info.step
        return presented

    @contextlib.contextmanager
    def _fetching(self, step: int) -> Iterator[Prefetcher]:
        """Provide a temporary prefetcher that fetches only the batch of `step`."""
        self._check_open()
        series, step = self._series("give a step"), whole_number("step", step, 0, MAX_POSITION - 1)
        request = AddressedRequest(self._remote, self._describe(), self._history.address_of(series, step), step)
        prefetcher = Prefetcher(self._remote, request, request.reading.position, 1, self._present.stage())
        try:
            yield prefetcher
        finally:
            prefetcher.stop()
