"""From a received frame to what the trainer is handed."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from batchwell.address import Address, Position
from batchwell.errors import ConfigError, ProtocolError
from batchwell.frame import BFLOAT16, Array, Frame, widen_bfloat16

MAX_DEPTH = 32  # of a sample's nesting


class Info(NamedTuple):
    """Which batch this is. `valid` is false for filler and for the rows listed in `replaced`."""

    step: int
    epoch: int
    offset: int
    ids: list[int]
    valid: list[bool]
    replaced: list[int]
    origins: list[str] | None = None  # in a mix, the child that each row is from


class Batch(NamedTuple):
    info: Info
    next: Position
    structure: Any
    fields: dict[str, Any]


def accept(frame: Frame, fingerprint: str, address: Address) -> Batch:
    """The batch in a frame, provided that it is the one that was asked for."""
    header, (series, position) = frame.header, address
    got = (header.get("fingerprint"), header.get("epoch"), header.get("offset"))
    if got != (fingerprint, *position):
        raise ProtocolError(
            f"asked for (fingerprint, epoch, offset) {(fingerprint, *position)} and got {got!r:.200}. "
            "Is a cache or a proxy answering in the service's place?"
        )
    ids, valid, rows = header.get("ids"), header.get("valid"), len(series.rows(position.offset))
    if not (isinstance(ids, list) and isinstance(valid, list) and len(ids) == len(valid) == rows):
        raise ProtocolError(f"the batch at {position} does not list {rows} `ids` and `valid` flags.")
    info = Info(series.step_of(position), *position, ids, valid, header.get("replaced", []), header.get("origins"))
    return Batch(info, series.after(position), header.get("structure"), frame.fields)


class Presenter:
    """Shapes a batch like its sample, in the arrays that the trainer asked for."""

    def __init__(self, output: str, with_info: bool, transform: Callable[[Any], Any] | None) -> None:
        if output not in ("numpy", "torch"):
            raise ConfigError(f"output is {output!r}; it must be 'numpy' or 'torch'.")
        if transform is not None and not callable(transform):
            raise ConfigError(f"transform is {transform!r:.80}; it must be a function of one batch.")
        self._convert = _to_numpy if output == "numpy" else _torch_converter()
        self._with_info = with_info
        self._transform = transform

    def __call__(self, batch: Batch) -> Any:
        tree = self._grow(batch.structure, batch.fields, 0)
        if self._with_info:
            tree = self._add_info(tree, batch)
        return self._transform(tree) if self._transform else tree

    def _grow(self, node: Any, fields: dict[str, Any], depth: int) -> Any:
        if isinstance(node, str) and node in fields:
            field = fields[node]
            if isinstance(field, np.ndarray):
                return self._convert(field)
            return [self._convert(row) for row in field] if field and isinstance(field[0], np.ndarray) else field
        if isinstance(node, dict) and depth <= MAX_DEPTH:
            return {key: self._grow(child, fields, depth + 1) for key, child in node.items()}
        if isinstance(node, list) and depth <= MAX_DEPTH:
            return tuple(self._grow(child, fields, depth + 1) for child in node)
        raise ProtocolError("a frame's `structure` is too deep, or names a field that the frame lacks.")

    def _add_info(self, tree: Any, batch: Batch) -> Any:
        ids = self._convert(np.array(batch.info.ids, np.int64))
        valid = self._convert(np.array(batch.info.valid, np.bool_))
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


def _to_numpy(array: Array) -> Array:
    return widen_bfloat16(array) if array.dtype == BFLOAT16 else array


def _torch_converter() -> Callable[[Array], Any]:
    try:
        torch = importlib.import_module("torch")
    except ImportError:
        raise ConfigError("output='torch' needs PyTorch, which is not installed: pip install torch") from None

    def convert(array: Array) -> Any:
        if array.dtype == BFLOAT16:
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)

    return convert
