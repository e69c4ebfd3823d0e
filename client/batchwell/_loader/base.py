"""What `Loader` and `AsyncLoader` share: the arguments, the connection, and the steps of a `for`."""

import contextlib
import logging
import os
import re
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Never

from batchwell._loader import frameworks
from batchwell._loader.batch_requests import AddressedRequest, BatchRequest, GeneratorRequest, SampledRequest
from batchwell._loader.checkpointing import CheckpointedLoader
from batchwell._loader.cursor import Cursor
from batchwell._loader.partial_validation import RankWatch
from batchwell._loader.prefetcher import Prefetcher
from batchwell._loader.presenter import Presenter
from batchwell._loader.replica_fetcher import count_slots
from batchwell._loader.sampler_cursor import SamplerCursor
from batchwell._loader.sampler_pass import Sampling
from batchwell._loader.sampler_rules import sampler_cursor, warn_if_held_out
from batchwell._loader.wait_reporter import WaitReporter
from batchwell._loader.yielded import YieldedBatches
from batchwell._local.dataloader_args import unknown_argument
from batchwell._transport.endpoint import Endpoint, check_timeout
from batchwell._transport.remote_stream import MAX_REPLICAS, TRANSIENT_ERRORS, Description, Remote
from batchwell._transport.subscribe import TRANSPORTS
from batchwell._wire.address import MAX_POSITION, Address, Position, Series, check_choice, whole_number
from batchwell._wire.batch import Info
from batchwell.errors import ConfigError, NoAddress

log = logging.getLogger("batchwell")

MAX_PREFETCH = 4096
_NOT_COPIED = ("_closed", "_prefetcher", "_stop_prefetcher", "_wait_reporter", "_epoch_end", "_rank_watch", "service")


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


class BaseLoader(CheckpointedLoader):
    """The part of Loader and AsyncLoader that does not wait for batches. Loader documents the arguments."""

    _was_warned = False
    _first_epoch: int | None = None  # of the first `for`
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
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
        output: Literal["numpy", "torch"] = "numpy",
        device: Any = None,
        pin_memory: bool = False,
        device_ops: Sequence[Mapping[str, Any]] = (),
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
        self._present = Presenter(output, with_info, transform, device, pin_memory, device_ops)
        self._depth = whole_number("prefetch", prefetch, 0, MAX_PREFETCH)
        self._cursor = sampler_cursor(sampler, batch_sampler, self._choices) or Cursor()
        self._is_strict, self.pin_memory = bool(strict), bool(pin_memory)
        self._description = None
        self._prefetched: Series | None = None
        self._generated: GeneratorRequest | None = None
        self._found_rank = None
        self._was_drained = False
        self._yielded = YieldedBatches()
        self._disconnected()
        self.info: Info | None = None
        """The step, ids and validity flags of the batch last yielded, or None before the first batch."""

    @property
    def waited(self) -> float:
        """The total seconds that `for` loops over this loader have waited for batches."""
        return self._wait_reporter.waited

    def __len__(self) -> int:
        """Return the number of steps in the whole of the current epoch.

        Raises TypeError for a generator stream, as NoAddress, and for a sampler that has no length.
        """
        if self._sampled:
            return len(self.batch_sampler)
        steps, measured, self._measured_epoch = self._series().steps, self._measured_epoch, self.epoch
        if measured in (None, self.epoch) or self._closed.is_set():
            return steps
        # A reload may have given this epoch another length, and no batch of it need have arrived to show that.
        with contextlib.suppress(*TRANSIENT_ERRORS):
            self._remote.refresh_history(self._describe(), self._remote.reached)
        return self._series().steps

    def __bool__(self) -> bool:
        return True  # `if loader:` must not need the service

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
            if self._sampled:
                self._sampled.leave_out(steps)
            else:
                self._cursor.skip(steps, self._history, series)

    def __getstate__(self) -> dict[str, Any]:
        """Support launchers that pickle a loader for each rank. The copy keeps the position and reconnects."""
        return {name: value for name, value in vars(self).items() if name not in _NOT_COPIED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_yielded": YieldedBatches()} | state)
        self._dataset = vars(self).pop("dataset", self._dataset)  # as an earlier release has pickled it
        if self._description:  # one that an earlier release has pickled lacks the later fields
            self._description = Description(*self._description)
        self._disconnected()

    def _disconnected(self) -> None:
        """Set up the per-process state of a loader that has no connection yet."""
        self._closed = threading.Event()
        self._prefetcher: Prefetcher | None = None
        self._stop_prefetcher = lambda: None
        self._wait_reporter, self._epoch_end = WaitReporter(), frameworks.EpochEnd()
        self._rank_watch: RankWatch | None = None
        weakref.finalize(self, self._wait_reporter.stop)

    def close(self) -> None:
        """Close the connection and stop the background threads. `state_dict` still works afterwards."""
        self._closed.set()
        self._wait_reporter.stop()
        self._stop_prefetcher()
        if self._prefetcher:
            self._prefetcher.join()

    def _iterate(self) -> Iterator[Prefetcher]:
        """Drive one `for` loop: for each batch, yield the prefetcher from which to take that batch."""
        self._check_open()
        description = self._describe()
        if description.samples is None and not self._sampled:
            self._generated = self._generated or GeneratorRequest(description, self._choices)
            if self._was_drained:
                log.warning("batchwell: the generator %r has finished; for more epochs, loop in it", description.name)
            while True:
                yield self._prefetch(self._generated, None, Position(0, 0))
        series = self._series()
        frameworks.refuse_second_sharding(series.world_size, "rank" in self._choices)
        # A world size of 1 is not remembered: the process may read a batch before its launcher starts the other ranks.
        self._found_rank = (series.rank, series.world_size) if series.world_size > 1 else None
        if self._sampled:
            yield from self._iterate_sampler(self._sampled, series)
            return
        if self._found_rank and not self._rank_watch:
            self._rank_watch = RankWatch(description.name, description.fingerprint, series)
        if self._cursor.has_only_peeked and not self._was_warned:
            self._was_warned = True
            log.warning(
                "batchwell: a loop was left after one batch, so the rest of epoch %d is passed over. To look at a "
                "batch and move nothing, use loader[0].",
                self.epoch,
            )
        iteration = self._cursor.begin()
        self._first_epoch = iteration.epoch if self._first_epoch is None else self._first_epoch
        frameworks.check_lightning_measures_epochs(self._history, series, self._first_epoch, iteration.epoch)
        frameworks.restart_lightnings_count(self._history, series, self._cursor.position)
        with frameworks.told_to_accelerate(series) as end:
            while True:
                description = self._describe()  # `refresh` may have replaced the service in mid-loop
                series = self._history.address(series, Position(iteration.epoch, 0)).series
                if (position := self._cursor.wanted(iteration, series)) is None:
                    if self._rank_watch:
                        self._rank_watch.check()
                    return
                self._cursor.interrupt()  # leaving the loop before this batch is yielded must not count as a `break`
                end.note(series, position)
                prefetcher = self._prefetch(
                    AddressedRequest(self._remote, description, Address(series, position)), series, position
                )
                self._epoch_end = end
                yield prefetcher

    def _iterate_sampler(self, cursor: SamplerCursor, series: Series) -> Iterator[Prefetcher]:
        """Drive one `for` loop over a sampler, which is read here, in the trainer's thread."""
        if frameworks.expects_sharding(cursor.sampler, series.world_size) and not self._was_warned:
            self._was_warned = True
            log.warning(
                "batchwell: the sampler is not sharded, as the framework would shard a DataLoader's, so each of the %d "
                "ranks gets all of its samples. Use a DistributedSampler, or no sampler.",
                series.world_size,
            )
        description, iteration = self._describe(), cursor.begin()
        slots = sum(
            count_slots(workers, series.world_size) for _, workers in self._remote.services(description).values()
        )
        pad_to = series.batch_size if series.last == "pad" else None
        members = self._history.samples_in(iteration.epoch)
        if self._first_epoch is None:
            self._first_epoch = iteration.epoch
            warn_if_held_out(cursor.sampler, members, description)
        sampling = Sampling(self.batch_sampler, description.name, members, pad_to or 0, self._depth + 2 * max(slots, 1))
        request, prefetcher = None, None
        with frameworks.told_to_accelerate(series) as end:
            try:
                while cursor.next_ids(iteration, sampling):
                    assert cursor.current
                    if request and prefetcher and prefetcher.is_at(cursor.position):
                        request.extend(cursor.current.ahead)
                    else:
                        self._stop_prefetcher()
                        description = self._describe()  # `refresh` may have replaced the service in mid-loop
                        request = SampledRequest(
                            self._remote, description, series, cursor.position.epoch, cursor.first_step
                        )
                        request.extend(cursor.current.ahead)
                        prefetcher = self._prefetch(request, series, cursor.position)
                    end.end_of_dataloader, self._epoch_end = cursor.current.is_at_last, end
                    yield prefetcher
            finally:
                if prefetcher:
                    prefetcher.stop()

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
        self._yielded.add(batch.info, batch.next, self._prefetched)
        self.info, self._wait_reporter.step = batch.info, batch.info.step
        return presented

    @contextlib.contextmanager
    def _fetching(self, step: int, any_order: bool = False) -> Iterator[Prefetcher]:
        """Provide a temporary prefetcher that fetches only the batch of `step`.

        With `any_order`, a loader that has a sampler gives that step of the unshuffled stream.
        """
        self._check_open()
        if self._sampled and not any_order:
            raise NoAddress(
                "this loader's sampler chooses each batch as the loop runs, so none can be fetched by its step. To "
                "look at a batch, use next(iter(loader))."
            )
        series, step = self._series("give a step"), whole_number("step", step, 0, MAX_POSITION - 1)
        if self._sampled:
            series = series._replace(
                batch_size=series.batch_size or self._describe().defaults["batch_size"], last="keep"
            )
        request = AddressedRequest(self._remote, self._describe(), self._history.address_of(series, step), step)
        prefetcher = Prefetcher(self._remote, request, request.reading.position, 1, self._present.stage())
        try:
            yield prefetcher
        finally:
            prefetcher.stop()
