"""The `dataset` source, which serves `obj[id]` of any object with a length, such as a torch Dataset or a list."""

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np

from batchwell._local import pickled_objects
from batchwell._wire.address import MAX_POSITION
from batchwell._wire.frame import DTYPE_NAMES, Array
from batchwell.errors import ConfigError, StreamChanged
from batchwell_workers.batches import tree
from batchwell_workers.batches.columns import Column
from batchwell_workers.formats.images.hints import Hint
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.rng import Draws
from batchwell_workers.runtime import notes
from batchwell_workers.sources.base import UNREAD, ColumnSource
from batchwell_workers.storage import files
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.storage.passes import SourceFile, key_of
from batchwell_workers.usercode import getitems
from batchwell_workers.usercode.calling import construct
from batchwell_workers.usercode.context import Context
from batchwell_workers.usercode.seeding import Seeder

_AT_ONCE = 1024  # ids in one call of __getitems__
_COMPARED = 3  # samples that identify an object that `local()` has sent


class DatasetParams(msgspec.Struct, frozen=True):
    call: str
    args: dict[str, Any] = {}
    deterministic: bool = False


def _is_dataset(value: Any) -> bool:
    return not inspect.isclass(value) and hasattr(value, "__len__") and hasattr(value, "__getitem__")


class _Taken(Column):
    def __init__(self, array: Array, ids: Ids) -> None:
        self._array, self._ids = array, ids
        self.dtype, self.shape = array.dtype, (len(ids), *array.shape[1:])

    def write(self, out: Array) -> None:
        self._array.take(self._ids, 0, out, "clip")  # "raise" would buffer


def _plain_arrays(dataset: Any) -> Array | tuple[Array, ...] | None:
    """Return the arrays of an ndarray or a TensorDataset, or None if gathering rows needs Python code for each row."""
    is_tensors = type(dataset) is getattr(sys.modules.get("torch.utils.data"), "TensorDataset", None)
    if not (is_tensors or type(dataset) in (np.ndarray, np.memmap)):
        return None
    try:
        arrays = tuple(tree.to_array(part, "") for part in dataset.tensors) if is_tensors else (np.asarray(dataset),)
    except (ValueError, TypeError, RuntimeError):
        return None
    if not all(array.dtype in DTYPE_NAMES and array.flags.c_contiguous and array.flags.aligned for array in arrays):
        return None
    return arrays if is_tensors else arrays[0]


def _comparable(leaf: Any, name: str) -> Any:
    return leaf if tree.is_value(leaf) or isinstance(leaf, list | tuple) else tree.to_array(leaf, name).tobytes()


class DatasetSource(ColumnSource[DatasetParams]):
    Params = DatasetParams

    def __init__(self, params: DatasetParams, context: Context) -> None:
        super().__init__(params, context)
        self.random = not (params.deterministic or context.deterministic)
        target = dataset = context.resolve(params.call)
        if callable(target) and not _is_dataset(target):
            dataset = construct(f"calling {params.call}", lambda: target(**params.args), params.args)
        elif params.args:
            raise ConfigError(f"{params.call} is an object already, so it takes no args. Name its class instead.")
        if not _is_dataset(dataset):
            raise ConfigError(
                f"{params.call} gives a {type(dataset).__name__}, which lacks __len__ or __getitem__. "
                'For a function that makes one sample use type = "function", and for one that yields, "generator".'
            )
        self._dataset = dataset
        self._arrays = _plain_arrays(dataset)
        if context.is_measured and (type(dataset) in (list, tuple) or self._arrays is not None):
            self.random = False  # no user code runs when such a data set is read
        self._length = construct(f"len() of {params.call}", lambda: len(dataset))
        self._seed = Seeder(dataset)
        self.costly = self._arrays is None
        self._may_differ = getitems.may_differ(dataset)
        # One call has one seed for all its samples, so only deterministic code is asked for many samples at once.
        self._reads_many = not self.random and callable(getattr(dataset, "__getitems__", None))

    def scan(self, index: IndexBuilder) -> int:
        if not 0 < self._length < MAX_POSITION:
            raise ConfigError(f"{self.params.call} has {self._length} samples; it needs from 1 to 2^53 - 1.")
        # Release 0.1.0 used __getitem__ for every row of random code, and for the replacements of skipped samples.
        if self._may_differ and (self.random or self.context.skips):
            index.add_to_fingerprint("__getitems__")
        classes = getattr(self._dataset, "classes", None)
        if isinstance(classes, list | tuple) and all(isinstance(name, str) for name in classes):
            index.scan_result.classes = [str(name) for name in classes]
        return self._length

    def open(self, index: Index) -> None:
        if self._length != index.samples:
            raise StreamChanged(
                f"{self.params.call} had {index.samples} samples when the service started, and has {self._length} "
                "in a new worker. If its data has changed, restart the service.",
                "source_changed",
            )

    def files(self) -> list[SourceFile]:
        """Return one run. An object that `local()` sent has no `args` to tell it from others, so a few samples do."""
        is_sent = self.params.call.startswith(f"{pickled_objects.MODULE}:")
        compared = map(self._digest, files.evenly(self._length, _COMPARED) if is_sent else ())
        return [SourceFile(key_of(self._length, *compared), self._length, 0)]

    def _digest(self, id: int) -> str:
        try:
            leaves = tree.leaves_of(self.read(id, Draws(b"compared"), None), in_lists=False)
            data = [(name, _comparable(leaf, name)) for name, leaf in leaves.items()]
        except Exception as error:  # the pass reports a bad sample
            return type(error).__name__
        return key_of(data).hex()

    def can_gather(self, ids: Ids) -> bool:
        return self._arrays is not None

    def gather(self, ids: Ids) -> Any:
        return tree.map_leaves(self._arrays, lambda array: _Taken(array, ids))

    def read(self, id: int, draws: Draws, hint: Hint | None) -> Any:
        sample = self._from_getitems(id, draws.again()) if self._may_differ else UNREAD
        method = "__getitem__" if sample is UNREAD else "__getitems__"
        if sample is UNREAD:
            self._seed(draws)
            sample = self._dataset[id]
        if sample is None:
            raise ValueError(f'{method} returned None instead of a sample. To pass over such, set on_error = "skip"')
        return tree.private_copy(sample)

    def _from_getitems(self, id: int, draws: Draws) -> Any:
        """Read one sample through `__getitems__`.

        Returns UNREAD if that method collates its samples, as some do for use with an identity `collate_fn`.
        """
        self._seed(draws)
        samples = self._dataset.__getitems__([id])
        if hasattr(samples, "__len__") and not isinstance(samples, Mapping | str | bytes) and len(samples) <= 1:
            return samples[0] if len(samples) else None
        notes.add(
            f"__getitems__ gave a {type(samples).__name__} that is not a list of one sample for each id, so "
            "__getitem__ is used, and each sample is read twice. Return such a list, or remove __getitems__."
        )
        return UNREAD

    def read_many(self, ids: Ids) -> Iterator[Any]:
        if not self._reads_many:
            yield from [UNREAD] * len(ids)
            return
        for start in range(0, len(ids), _AT_ONCE):
            part = ids[start : start + _AT_ONCE].tolist()
            self._seed(Draws(b"many"))
            try:
                samples = self._dataset.__getitems__(part)
            except (Exception, SystemExit):
                samples = [None] * len(part)  # read them again one at a time, to find the id that fails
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
