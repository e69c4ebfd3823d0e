"""Adapters for Keras 3: `dataset` wraps a loader for `fit`, and `Report` is a callback for a reporter."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from batchwell._loader.frameworks import BUCKETS_REORDER, callers
from batchwell._wire.address import Position
from batchwell._wire.batch import Info
from batchwell.errors import ConfigError, suggest
from batchwell.loader import Loader
from batchwell.report import Reporter

__all__ = ["Report", "dataset"]

Fields = str | int | Sequence[str | int] | Mapping[str, str | int] | Callable[[Any], Any]

_UNSET: Any = object()
_CALLS = ("fit", "evaluate", "predict")


def dataset(
    loader: Loader, x: Fields = _UNSET, y: Fields | None = _UNSET, class_weight: Mapping[int, float] | None = None
) -> "Dataset":
    """Wrap a loader as a data set for a Keras model's `fit`, `evaluate` and `predict`.

    The data set follows `fit`'s `initial_epoch`. Rows that are not `valid` have a sample weight of 0. On a single rank,
    `evaluate` and `predict` get no filler rows at all. `predict` needs a loader with `shuffle=False`.

    Example::

        with batchwell.Loader("http://127.0.0.1:8470", "train") as loader:
            model.fit(batchwell.keras.dataset(loader, x="image", y="label"), epochs=10)

    Args:
        loader: The loader to read.
        x: The model's input: a field's name or index, a list or a dict of fields, or a function of the batch. Defaults
            to the field `image`, or to the first item of a tuple.
        y: The target, in the same forms as `x`, or None for no target. Defaults to the field `label`, or to the second
            item of a tuple.
        class_weight: A mapping from a label to the sample weight of its rows. Other labels have a weight of 1.

    Returns:
        A `keras.utils.PyDataset`. Reading it raises ConfigError if `x` or `y` names a field that the batch lacks.

    Raises:
        NoAddress: The loader's stream is a generator.
        ConfigError: The loader has a sampler.
    """
    return Dataset(loader, x, y, class_weight)


class Dataset(keras.utils.PyDataset):  # type: ignore[misc]
    """The PyDataset that `dataset` returns.

    Keras asks for indices in its own order, and for some of them twice, while a loader prefetches in the stream's
    order. So the first request for an index gets the loader's next batch. That index then gives the same batch until
    the epoch ends.
    """

    def __init__(self, loader: Loader, x: Fields, y: Fields | None, class_weight: Mapping[int, float] | None) -> None:
        super().__init__()
        if loader._sampled:
            raise ConfigError(
                "Keras asks for some batches twice and by index, which a loader with a sampler cannot give. Leave the "
                "sampler out: for another order, see the stream keys `weights` and `subset`."
            )
        self.loader, self._x, self._y, self._class_weight = loader, x, y, class_weight
        self._lock = threading.Lock()  # TensorFlow calls __getitem__ from its own threads
        self._steps: dict[int, int] = {}
        self._batches: Iterator[Any] = iter(())
        self._start = loader.state_dict()
        self._is_in_epoch = self._was_used = False
        self._caller: Callable[[], Any] = lambda: None  # a weak reference to the current Keras call's iterator
        self._purpose = "fit"
        self._length = 0  # of the pass under way, since the loader's is that of the next epoch after its last batch

    def __len__(self) -> int:
        return self._length if self._steps else len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        self._purpose = "fit"
        return (self._split(batch, self.loader.info) for batch in self.loader)

    def __getitem__(self, index: int) -> Any:
        if not 0 <= index < len(self):
            raise IndexError(f"an epoch has {len(self)} batches, and none at {index}")
        with self._lock:
            self.loader._yielded.is_read_ahead = True
            if index in self._steps:
                return self._split(*self.loader.fetch(self._steps[index]))
            if not self._steps:
                self.loader._cursor.begin()  # skip the rest of an epoch that a `break` left unfinished
                self._start, self._batches, self._length = self.loader.state_dict(), iter(self.loader), len(self.loader)
            if (batch := next(self._batches, None)) is None:  # after a mid-epoch resume, the loader's epoch ends first
                self._batches = iter(self.loader)
                batch = next(self._batches)
            assert self.loader.info
            self._steps[index], self._was_used = self.loader.info.step, self._was_used or self._is_in_epoch
            return self._split(batch, self.loader.info)

    def on_epoch_begin(self) -> None:
        """Move the loader to where this epoch starts.

        Keras tells a data set neither the epoch nor whether it runs `fit`, `evaluate` or `predict`. Both are read from
        the call stack.
        """
        calls = (frame for name, frame in callers() if name.startswith("keras.") and frame.f_code.co_name in _CALLS)
        call = next(calls, None)
        self._purpose, known = (call.f_code.co_name, call.f_locals) if call else ("fit", {})
        if self._purpose == "predict" and self.loader.series.shuffle:
            raise ConfigError("predictions from a shuffled loader could not be matched to samples. Pass shuffle=False.")
        if self._purpose == "predict" and self.loader.batch_size is None:
            raise ConfigError(BUCKETS_REORDER)
        with self._lock:
            if (iterator := known.get("epoch_iterator")) is not None and iterator is not self._caller():
                self._caller = weakref.ref(iterator)
                self._end_pass()
            if self._purpose != "fit" and not self._steps and self.loader.state_dict()["offset"]:
                self.loader.set_epoch(self.loader.epoch + 1)
            elif known.get("x") is self and known.get("epoch", -1) == known.get("initial_epoch"):
                self._resume(known["epoch"], known.get("steps_per_epoch"))
            if iterator is not None:  # Keras has measured only the first epoch, and a snapshot may change the length
                iterator._num_batches = iterator.data_adapter.num_batches
            self._is_in_epoch = True

    def on_epoch_end(self) -> None:
        """Finish a complete pass. Keras also calls this outside an epoch, when a new call such as `fit` starts."""
        with self._lock:
            if len(self._steps) == len(self) or not self._is_in_epoch:
                self._end_pass()
            self._is_in_epoch = False

    def _end_pass(self) -> None:
        """Forget which batch each index stands for, and leave the loader ready for the next pass."""
        if self._steps and not self._was_used:
            self.loader.load_state_dict(self._start)  # rewind: Keras read these batches only for their shapes
        elif len(self._steps) == len(self) and self._start["offset"]:
            self.loader.load_state_dict(self.loader.state_dict())  # or the next `for` would skip the epoch's rest
        self._steps, self._was_used = {}, False

    def _resume(self, keras_epoch: int, steps: int | None) -> None:
        """Move the loader forward to Keras's `initial_epoch`, where one Keras epoch has at most `steps` steps."""
        history, series = self.loader._history, self.loader.series
        epoch, part = (0, keras_epoch) if steps else (keras_epoch, 0)
        while steps and part >= (parts := -(-history.steps_in(series, epoch) // steps)):
            epoch, part = epoch + 1, part - parts
        state = self._start if self._steps else self.loader.state_dict()
        if (position := Position(epoch, part * (steps or 0) * series.span)) > (state["epoch"], state["offset"]):
            self.loader.load_state_dict(state | position._asdict() | {"fingerprint": history.before(position)})
            self._steps, self._was_used = {}, False

    def inputs(self, batch: Any) -> Any:
        """Return the part of `batch` that `x` selects."""
        return _pick(batch, self._x, "x")

    def _split(self, batch: Any, info: Info | None) -> tuple[Any, ...]:
        """Return a batch as Keras takes it: `(x,)`, or `(x, y, sample_weight)`."""
        assert info
        parts, valid = [self.inputs(batch)], np.array(info.valid)
        if self._y is not None:
            parts.append(y := _pick(batch, self._y, "y"))
            parts.append(keras.tree.map_structure(lambda target: self._weights(target, valid), y))
        # Invalid rows are removed, because a row of weight 0 still counts in the predictions and the loss's divisor.
        if self._purpose == "predict":
            valid[info.replaced] = True
        if self._purpose == "fit" or valid.all() or not valid.any() or self.loader.series.world_size > 1:
            return tuple(parts)
        return tuple(keras.tree.map_structure(lambda rows: rows[valid], parts))

    def _weights(self, target: Any, valid: Any) -> Any:
        weights = valid.astype(np.float32)
        if self._class_weight:
            if target.ndim > 2:
                raise ConfigError(f"class_weight needs one label a sample, and y has shape {tuple(target.shape)}.")
            labels = np.asarray(target).reshape(len(valid), -1)
            labels = labels.argmax(1) if labels.shape[1] > 1 else labels[:, 0]
            weights *= [self._class_weight.get(label, 1.0) for label in labels.tolist()]
        return weights.reshape(-1, *[1] * (target.ndim - 1))  # or it would be broadcast along the last axis


def _pick(batch: Any, fields: Fields, what: str) -> Any:
    if fields is _UNSET:
        fields = "xy".index(what) if isinstance(batch, tuple) else {"x": "image", "y": "label"}[what]
    if callable(fields):
        return fields(batch)
    if isinstance(fields, Mapping):
        return {name: _pick(batch, field, what) for name, field in fields.items()}
    if not isinstance(fields, str | int):
        return tuple(_pick(batch, field, what) for field in fields)
    known: Any = (
        dict(enumerate(batch)) if isinstance(batch, tuple) else batch if isinstance(batch, dict) else {"data": batch}
    )
    if fields not in known:
        raise ConfigError(f"{what} is {fields!r}, which the batch lacks. {suggest(fields, map(str, known))}")
    return known[fields]


class Report(keras.callbacks.Callback):  # type: ignore[misc]
    """A Keras callback that passes each epoch's logs to a reporter.

    Example::

        model.fit(train, epochs=10, callbacks=[batchwell.keras.Report(reporter, preview=validation)])

    Args:
        reporter: The `batchwell.Reporter` to report to.
        preview: A data set from `batchwell.keras.dataset`. If given, the reporter also draws the model's output for the
            first batch, every `preview_every` epochs.
    """

    def __init__(self, reporter: Reporter, preview: Dataset | None = None) -> None:
        super().__init__()
        self._reporter, self._preview = reporter, preview

    def on_epoch_end(self, epoch: int, logs: Mapping[str, Any] | None = None) -> None:
        """Report the `logs` of `epoch`, and draw a preview if one is due."""
        self._reporter.after_progress_bar = self.params.get("verbose") in (1, "auto")
        self._reporter.log(logs or {}, epoch=epoch)
        if preview := self._preview:
            self._reporter.preview(preview.loader, lambda batch: self._predict(preview, batch), epoch=epoch)

    def on_train_end(self, logs: Mapping[str, Any] | None = None) -> None:
        """Wait up to 2 s for pending reports to reach the service."""
        self._reporter.flush()

    def _predict(self, preview: Dataset, batch: Any) -> tuple[Any, Any]:
        x = preview.inputs(batch)
        first = (keras.tree.flatten(part)[0] for part in (x, self.model(x, training=False)))
        inputs, outputs = map(keras.ops.convert_to_numpy, first)
        return inputs, outputs
