"""`obj[id]` of anything with a length: a torch Dataset, a list, a user's own source."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from batchwell.address import MAX_POSITION
from batchwell.errors import ConfigError, StreamChanged
from batchwell_workers import tree
from batchwell_workers.context import Context
from batchwell_workers.index import Index, IndexBuilder
from batchwell_workers.jpeg import Hint
from batchwell_workers.order import Ids
from batchwell_workers.rng import Draws
from batchwell_workers.seeding import Seeder
from batchwell_workers.sources.base import UNREAD, Source
from batchwell_workers.usercode import construct

_AT_ONCE = 1024


class DatasetParams(msgspec.Struct, frozen=True):
    call: str
    args: dict[str, Any] = {}
    deterministic: bool = False


def _is_dataset(value: Any) -> bool:
    return not inspect.isclass(value) and hasattr(value, "__len__") and hasattr(value, "__getitem__")


class DatasetSource(Source[DatasetParams]):
    Params = DatasetParams
    costly = True

    def __init__(self, params: DatasetParams, context: Context) -> None:
        super().__init__(params, context)
        self.random = not (params.deterministic or context.deterministic)
        target = dataset = context.resolve(params.call)
        if callable(target) and not _is_dataset(target):
            dataset = construct(f"calling {params.call} with args = {params.args}", lambda: target(**params.args))
        elif params.args:
            raise ConfigError(f"{params.call} is an object already, so it takes no args. Name its class instead.")
        if not _is_dataset(dataset):
            raise ConfigError(
                f"{params.call} gives a {type(dataset).__name__}, which lacks __len__ or __getitem__. "
                'For a function that makes one sample use type = "function", and for one that yields, "generator".'
            )
        self._dataset = dataset
        self._length = construct(f"len() of {params.call}", lambda: len(dataset))
        self._seed = Seeder(dataset)

    def scan(self, index: IndexBuilder) -> int:
        if not 0 < self._length < MAX_POSITION:
            raise ConfigError(f"{self.params.call} has {self._length} samples; it needs from 1 to 2^53 - 1.")
        classes = getattr(self._dataset, "classes", None)
        if isinstance(classes, list | tuple) and all(isinstance(name, str) for name in classes):
            index.survey.classes = [str(name) for name in classes]
        return self._length

    def open(self, index: Index) -> None:
        if self._length != index.samples:
            raise StreamChanged(
                f"{self.params.call} had {index.samples} samples when the service started, and has {self._length} "
                "in a new worker. If its data has changed, restart the service.",
                "source_changed",
            )

    def read(self, id: int, draws: Draws, hint: Hint | None) -> Any:
        self._seed(draws)
        sample = self._dataset[id]
        if sample is None:
            raise ValueError("__getitem__ returned None instead of a sample")
        return tree.private_copy(sample)

    def read_many(self, ids: Ids) -> Iterator[Any]:
        """`__getitems__` would give a whole batch one seed, so only code that draws nothing is asked that way."""
        if self.random or not hasattr(self._dataset, "__getitems__"):
            yield from super().read_many(ids)
            return
        for start in range(0, len(ids), _AT_ONCE):
            part = ids[start : start + _AT_ONCE].tolist()
            self._seed(Draws(b"many"))
            try:
                samples = self._dataset.__getitems__(part)
            except (Exception, SystemExit):
                samples = [None] * len(part)  # one at a time, the guilty id is found
            if not isinstance(samples, list | tuple) or len(samples) != len(part):
                raise ConfigError(f"__getitems__ of {self.params.call} must return a list with a sample for each id.")
            yield from [UNREAD if sample is None else tree.private_copy(sample) for sample in samples]

    def labels(self, ids: Ids, field: str) -> Sequence[Any]:
        for name in [field] if field else ["targets", "labels"]:
            labels: Any = getattr(self._dataset, name, None)
            if hasattr(labels, "__len__") and len(labels) == self._length:
                return [np.asarray(labels[id]).tolist() for id in ids.tolist()]
        raise ConfigError(
            f"'balanced' needs the dataset to have `{field or 'targets'}`, with a label for each sample. "
            "Give a .npy of weights instead."
        )
