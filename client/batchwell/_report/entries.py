"""Writes the entries that a reporter sends: the values of a `log` call, with the batches that led up to them."""

import itertools
import json
import math
import os
import secrets
import weakref
from collections.abc import Mapping
from typing import Any

from batchwell._loader.base import BaseLoader


class _Followed:
    """What the service has been told of one loader."""

    def __init__(self, start: int) -> None:
        self.start = start  # the batches that it had yielded before the reporter knew it
        self.reported_at: dict[str, int] = {}  # for each metric, the batches yielded up to its last value
        self.described: tuple[Any, ...] = ()
        self.described_in = 0  # the number of the entry that holds the description


class EntryWriter:
    """Numbers the entries of one reporter in one process. Its random id is how the service tells a restart."""

    def __init__(self, loader: BaseLoader | None) -> None:
        self.pid, self.id, self._numbers = os.getpid(), secrets.token_hex(6), itertools.count()
        self._followed: weakref.WeakKeyDictionary[BaseLoader, _Followed] = weakref.WeakKeyDictionary()
        if loader:  # its last batch may be the one that the first value is about
            self._followed[loader] = _Followed(max(0, loader._yielded.count - 1))

    def lines(
        self, values: Mapping[str, float], place: Mapping[str, int], loader: BaseLoader | None, is_named: bool
    ) -> bytes:
        """Return the entries of one call. `is_named` tells whether the call itself named the loader."""
        if not (loader and loader._yielded.count):
            return self._line(next(self._numbers), values, place)
        yielded, followed = loader._yielded, self._followed.setdefault(loader, _Followed(0))
        lines, total = [], yielded.count
        for since, names in itertools.groupby(values, lambda name: followed.reported_at.get(name, followed.start)):
            number, part = next(self._numbers), {name: values[name] for name in names}
            more: dict[str, Any] = {"count": total - since, "batches": yielded.last(max(1, total - since))}
            if (state := (yielded.series, loader._history, yielded.is_read_ahead)) != followed.described:
                followed.described, followed.described_in, more["loader"] = state, number, _describe(loader)
            more |= {"loader_in": followed.described_in} | ({"named_loader": True} if is_named else {})
            lines.append(self._line(number, part, {**place, **more}))
        followed.reported_at |= dict.fromkeys(values, total)
        return b"".join(lines)

    def _line(self, number: int, values: Mapping[str, float], more: Mapping[str, Any]) -> bytes:
        spelled = {name: value if math.isfinite(value) else repr(float(value)) for name, value in values.items()}
        entry = {"reporter": self.id, "number": number, "values": spelled, **more}
        return json.dumps(entry, separators=(",", ":")).encode() + b"\n"


def _describe(loader: BaseLoader) -> dict[str, Any]:
    described: dict[str, Any] = {"stream": loader._describe().name}
    if not (series := loader._yielded.series):
        return described | {"no_address": "generator"}
    if loader._sampled or loader._yielded.is_read_ahead:
        described["no_address"] = "sampler" if loader._sampled else "read_ahead"
    described |= {name: getattr(series, name) for name in ("batch_size", "world_size", "shuffle", "last")}
    history = loader._history
    periods = [(period.epoch, period.offset, period.fingerprint, period.samples) for period in history.periods]
    return described | {"seed": str(series.seed), "history": periods, "changes": history.changes}
