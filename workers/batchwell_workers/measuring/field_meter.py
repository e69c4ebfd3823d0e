"""The base of the meters that turn one field of each sample into a number, and the one for `subset_by`."""

from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.batches import tree
from batchwell_workers.batches.columns import rows_of
from batchwell_workers.storage.cache_folder import EntryWriter
from batchwell_workers.storage.token_store import Column


def required_field(sample: Any, name: str, skips: bool, fix: str) -> Any:
    """Return a field. Its absence makes the sample bad if the stream `skips`, and is otherwise the config's fault."""
    try:
        return tree.get(sample, tree.path_to(sample, name))
    except ConfigError as error:
        raise (ValueError if skips else ConfigError)(f"{error}{fix}") from None


class FieldMeter:
    def __init__(self, field: str, skips: bool, fix: str) -> None:
        """`fix` is the advice for a sample that lacks the field."""
        self._field, self._skips, self._fix = field, skips, fix
        self._measures: list[float] = []

    def _measure(self, leaf: Any) -> float:
        raise NotImplementedError

    def _dtype(self) -> str:
        raise NotImplementedError

    def _leaf(self, sample: Any) -> Any:
        return required_field(sample, self._field, self._skips, self._fix)

    def take(self, sample: Any) -> float:
        return self._measure(self._leaf(sample))

    def take_columns(self, columns: Any) -> Sequence[float]:
        if isinstance(leaf := self._leaf(columns), dict | tuple):
            raise ValueError("the field holds several fields")  # `take` words the error
        return list(map(self._measure, rows_of(leaf)))

    def add(self, taken: Sequence[float]) -> None:
        self._measures += taken

    def finish(self, out: EntryWriter) -> tuple[Array, dict[str, Column]]:
        return np.array(self._measures, self._dtype()), {}


class HashMeter(FieldMeter):
    """Hashes a value's text. Which subset a value is in must never change, so golden vectors pin this."""

    def _dtype(self) -> str:
        return "<u8"

    def _measure(self, leaf: Any) -> int:
        return int.from_bytes(blake2b(self._text(leaf)).digest()[:8], "little")

    def _text(self, leaf: Any) -> bytes:
        if hasattr(leaf, "shape") and (array := tree.to_array(leaf, self._field)).size == 1:
            leaf = array.reshape(())[()]
        if isinstance(leaf, list | tuple | dict) or getattr(leaf, "ndim", 0) > 0:
            raise ConfigError(f"subset_by needs one text or one number, and field {self._field!r} is {leaf!r:.60}.")
        if leaf is None or leaf != leaf or (isinstance(leaf, str | bytes) and not leaf):
            raise ValueError(f"field {self._field!r} is missing, so subset_by cannot place the sample")
        if isinstance(leaf, float | np.floating) and float(leaf).is_integer():
            leaf = int(leaf)
        return leaf if isinstance(leaf, bytes) else str(leaf).encode("utf-8", "surrogateescape")
