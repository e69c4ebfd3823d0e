"""Converts a received batch into what the loader yields."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from batchwell._wire.batch import MAX_DEPTH, Batch, Stage
from batchwell._wire.frame import Array, widen_bfloat16
from batchwell.errors import ConfigError, ProtocolError

IDS, VALID = object(), object()  # keys that no field can have


class Presenter:
    """Converts a batch in two steps.

    The function from `stage` converts the arrays as soon as the batch arrives. Calling the presenter then gives the
    batch the structure of a sample, and applies the `transform`.
    """

    _device_ops: Sequence[Callable[[dict[Any, Any]], None]] = ()  # a loader that an earlier release pickled has none

    def __init__(
        self,
        output: str,
        with_info: bool,
        transform: Callable[[Any], Any] | None,
        device: Any,
        pin_memory: bool,
        device_ops: Any = (),
    ) -> None:
        if output not in ("numpy", "torch"):
            raise ConfigError(f"output is {output!r}; it must be 'numpy' or 'torch'.")
        if transform is not None and not callable(transform):
            raise ConfigError(f"transform is {transform!r:.80}; it must be a function of one batch.")
        self._with_info, self._transform, self._tensors = with_info, transform, None
        if output == "torch" or device is not None or pin_memory or device_ops:
            try:
                importlib.import_module("torch")
            except ImportError:
                raise ConfigError("output='torch' needs PyTorch, which is not installed: pip install torch") from None
            from batchwell._loader.device_ops import make_device_ops
            from batchwell._loader.tensors import Tensors

            self._tensors, self._device_ops = Tensors(device, pin_memory), make_device_ops(device_ops or ())

    def stage(self) -> Stage:
        """Return the function that converts a batch's arrays in the prefetcher's thread.

        Call this in the trainer's thread, because the current CUDA device is taken from there.
        """
        if self._tensors:
            return self._tensors.stage(self._convert)
        return Stage(lambda batch: self._convert(batch, widen_bfloat16))

    def _convert(self, batch: Batch, convert: Callable[[Array], Any]) -> Batch:
        fields = batch.fields
        if self._with_info:
            fields[IDS], fields[VALID] = np.array(batch.info.ids, np.int64), np.array(batch.info.valid, np.bool_)
        for name, field in fields.items():
            if isinstance(field, np.ndarray):
                fields[name] = self._convert_array(name, field, convert)
            elif isinstance(field, list) and field and isinstance(field[0], np.ndarray):
                fields[name] = [convert(row) for row in field]
        return batch

    def _convert_array(self, name: Any, array: Array, convert: Callable[[Array], Any]) -> Any:
        return convert(array)

    def __call__(self, batch: Batch) -> Any:
        if batch.await_arrival:
            batch.await_arrival()
        for op in self._device_ops:
            op(batch.fields)
        tree = self._build(batch)
        return self._transform(tree) if self._transform else tree

    def _build(self, batch: Batch) -> Any:
        tree = _build_tree(batch.structure, batch.fields, 0)
        return _add_info(tree, batch) if self._with_info else tree


def _build_tree(node: Any, fields: dict[str, Any], depth: int) -> Any:
    """Rebuild a batch's nested dicts and tuples from its `structure`, whose leaves are field names."""
    if isinstance(node, str) and node in fields:
        return fields[node]
    if isinstance(node, dict) and depth <= MAX_DEPTH:
        return {key: _build_tree(child, fields, depth + 1) for key, child in node.items()}
    if isinstance(node, list) and depth <= MAX_DEPTH:
        return tuple(_build_tree(child, fields, depth + 1) for child in node)
    raise ProtocolError("a frame's `structure` is too deep, or names a field that the frame lacks.")


def _add_info(tree: Any, batch: Batch) -> Any:
    ids, valid = batch.fields[IDS], batch.fields[VALID]
    if isinstance(batch.structure, list):
        return (*tree, ids, valid)
    if isinstance(batch.structure, str):
        tree = {batch.structure: tree}
    if taken := {"ids", "valid"} & tree.keys():
        raise ConfigError(
            f"with_info would overwrite the samples' own field {taken.pop()!r}. "
            "Rename that field, or read loader.info instead."
        )
    return tree | {"ids": ids, "valid": valid}
