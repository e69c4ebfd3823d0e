"""A loader's `device_ops`: `normalize` and `channels_first` on tensors, with the same keys and results."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from batchwell._wire.normalization import Normalization
from batchwell.errors import ConfigError, suggest


class _FieldOp:
    keys: tuple[str, ...] = ()

    def __init__(self, field: str = "image") -> None:
        self.field = field

    def __call__(self, fields: dict[Any, Any]) -> None:
        if self.field not in fields:
            known = [name for name in fields if isinstance(name, str)]
            raise ConfigError(f"device_ops: the batch has no field {self.field!r}. {suggest(self.field, known)}")
        value = fields[self.field]
        if isinstance(value, torch.Tensor):
            fields[self.field] = self.change(value)
        elif isinstance(value, list) and all(isinstance(row, torch.Tensor) for row in value):
            fields[self.field] = [self.change(row[None])[0] for row in value]
        else:
            raise ConfigError(f"device_ops: field {self.field!r} is not an array. Name the right one with `field`.")

    def change(self, rows: Any) -> Any:
        """Return the changed tensor. Its first axis is the batch."""
        raise NotImplementedError


class _Normalize(_FieldOp):
    keys = ("mean", "std", "range")

    def __init__(self, field: str = "image", **keys: Any) -> None:
        super().__init__(field)
        self._normalization = Normalization(field, **keys)
        self._factors: dict[tuple[Any, ...], list[Any]] = {}  # kept on the device, since a copy to it would block

    def change(self, rows: Any) -> Any:
        shape = self._normalization.shape_for(tuple(rows.shape))
        if (key := (rows.dtype, rows.device, shape)) not in self._factors:
            dtype = np.dtype(str(rows.dtype).removeprefix("torch.").replace("bfloat16", "float32"))
            factors = self._normalization.factors(dtype)
            self._factors[key] = [torch.tensor(each).float().to(rows.device).reshape(shape) for each in factors]
        scale, shift = self._factors[key]
        return rows.to(torch.float32, copy=True).mul_(scale).add_(shift)


class _ChannelsFirst(_FieldOp):
    def change(self, rows: Any) -> Any:
        if rows.ndim not in (3, 4, 5) or (rows.ndim > 3 and rows.shape[-3] <= 4 < min(rows.shape[-2:])):
            raise ConfigError(
                f"device_ops: field {self.field!r} has shape {tuple(rows.shape[1:])}; channels_first needs H×W, H×W×C "
                "or T×H×W×C. Has the service put the channels first already?"
            )
        return rows[:, None] if rows.ndim == 3 else rows.movedim(-1, -3).contiguous()


_OPS: dict[str, type[_FieldOp]] = {"normalize": _Normalize, "channels_first": _ChannelsFirst}


def make_device_ops(tables: Any) -> list[Callable[[dict[Any, Any]], None]]:
    """Return a function for each op, which changes a batch's fields in place."""
    ops: list[Callable[[dict[Any, Any]], None]] = []
    for at, table in enumerate(tables if isinstance(tables, list | tuple) else [None]):
        if not isinstance(table, Mapping) or table.get("op") not in list(_OPS):
            example = '[{"op": "normalize", "mean": 0.5, "std": 0.25}, {"op": "channels_first"}]'
            raise ConfigError(
                f"device_ops is {tables!r:.120}; it takes two ops, as in {example}. Use transform for others."
            )
        kind, keys = _OPS[table["op"]], {key: value for key, value in table.items() if key != "op"}
        for key in keys.keys() - {"field", *kind.keys}:
            raise ConfigError(
                f"device_ops[{at}] has an unknown key {key!r}. {suggest(str(key), ['field', *kind.keys])}"
            )
        try:
            ops.append(kind(**keys))
        except (TypeError, ValueError) as error:  # a ConfigError is one too
            raise ConfigError(f"device_ops[{at}] is {table!r:.120}: {error}") from None
    return ops
