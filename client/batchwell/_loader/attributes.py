"""What a loader knows of its stream and its arguments, and the attributes that tell it."""

import threading
from collections.abc import Callable
from typing import Any

from batchwell._loader import frameworks
from batchwell._loader.cursor import Cursor
from batchwell._loader.rank import find_rank
from batchwell._loader.sampler import Dataset, Sampler
from batchwell._loader.sampler_cursor import SamplerCursor
from batchwell._loader.sampler_pass import BatchSampler
from batchwell._transport.remote_stream import Description, Remote
from batchwell._wire.address import Position, Series, no_batch_size
from batchwell._wire.history import History
from batchwell.errors import ConfigError, RequestError, no_address


class LoaderAttributes:
    """The part of a loader that describes it. It fetches the stream's description on first use."""

    collate_fn: Callable[..., Any] | None = None
    """The function that `local()` was given to collate samples. Otherwise None, since the service collates."""

    pin_memory = False
    """The `pin_memory` argument."""

    _dataset: Any = None
    _remote: Remote
    _cursor: Cursor
    _choices: dict[str, Any]  # the batch parameters that the caller or a loaded state has set
    _description: Description | None
    _found_rank: tuple[int, int] | None
    _closed: threading.Event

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

        None with buckets or a `batch_sampler`, where batches may differ in size.
        """
        size: int | None = None if self._sampled and self._sampled.is_batched else self._chosen("batch_size")
        return size

    @property
    def drop_last(self) -> bool:
        """Whether an epoch's incomplete last step is left out. False with a `batch_sampler`, which decides that."""
        return not (self._sampled and self._sampled.is_batched) and self._chosen("last") == "drop"

    @property
    def num_workers(self) -> int:
        """The number of worker processes of the service, or of all its replicas. Other loaders may share them."""
        return sum(workers for _, workers in self._remote.services(self._describe()).values())

    @property
    def sampler(self) -> Any:
        """The `sampler` argument, or the one that the `batch_sampler` has as its `sampler`.

        Without either, it is a stand-in for a DistributedSampler. Then `loader.sampler.set_epoch(n)` is the same as
        `loader.set_epoch(n)`, and `len(loader.sampler)` is the number of rows that this rank gets in a whole epoch,
        filler included.
        """
        if not (sampled := self._sampled):
            return Sampler(self)
        return getattr(sampled.sampler, "sampler", Sampler(self)) if sampled.is_batched else sampled.sampler

    @property
    def batch_sampler(self) -> Any:
        """The `batch_sampler` argument, or an object that groups the ids of the `sampler`. None without either."""
        if not (sampled := self._sampled):
            return None
        if sampled.is_batched:
            return sampled.sampler
        self._refuse_ids()
        return BatchSampler(sampled.sampler, self._chosen("batch_size"), self.drop_last)

    @property
    def dataset(self) -> Any:
        """The data set that `local()` was given. Otherwise a stand-in that has only a length and `classes`."""
        frameworks.refuse_rebuilding()
        return Dataset(self) if self._dataset is None else self._dataset

    @dataset.setter
    def dataset(self, dataset: Any) -> None:
        self._dataset = dataset

    @property
    def _sampled(self) -> SamplerCursor | None:
        return self._cursor if isinstance(self._cursor, SamplerCursor) else None

    @property
    def series(self) -> Series:
        """The parameters that decide which batches this rank gets, with the stream's defaults filled in.

        The result is a named tuple of `samples`, `batch_size`, `rank`, `world_size`, `seed`, `shuffle` and `last`.
        Together with an epoch and an offset, it is the address of a batch, unless the loader has a sampler.

        Raises:
            NoAddress: The stream is a generator.
        """
        return self._series("tell its addresses")

    def set_epoch(self, epoch: int) -> None:
        """Move to the start of an epoch.

        If `load_state_dict` has just restored a position in that epoch, the position stays. A loop that calls
        `set_epoch` before every epoch therefore still resumes in mid-epoch. A sampler that has `set_epoch` is told too.

        Args:
            epoch: The epoch's number, counted from 0.

        Raises:
            ConfigError: `epoch` is not a whole number, or is out of range.
        """
        self._cursor.set_epoch(epoch)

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

    def _rows(self) -> int:
        """Return the rows of the current epoch over all ranks, also where `samples` counts batches."""
        history = self._history
        period = history.periods[history.number_at(Position(self.epoch, 0))]
        return period.rows or self._describe().rows or self._counted("tell its length")

    def _refuse_ids(self) -> None:
        """Raise RequestError if the loader has a sampler and its stream takes none."""
        if self._sampled and (reason := self._describe().refuses_ids):
            raise RequestError(reason)

    def _series(self, action: str = "tell its length") -> Series:
        self._refuse_ids()
        samples = self._counted(action)
        if self._describe().rows and "batch_size" in self._choices:
            raise no_batch_size(self._describe().name, self._choices["batch_size"])
        rank, world_size = self._found_rank or find_rank(self._choices.get("rank"), self._choices.get("world_size"))
        choices: dict[str, Any] = self._describe().defaults | self._choices | {"rank": rank, "world_size": world_size}
        series = Series(samples, **choices)
        if self._sampled:
            return series._replace(batch_size=self.batch_size, shuffle=False)
        self._history.check(series)
        return series
