"""Turns a view request into its answer: some rows in brief, one row at length, or more of one field."""

import json
from collections.abc import Callable

import numpy as np

from batchwell._wire.frame import DTYPE_NAMES
from batchwell.errors import RequestError, printable, suggest
from batchwell_workers.batches.batch import Batch
from batchwell_workers.batches.sheet import largest_shares
from batchwell_workers.batches.viewer import pictures, signals, tokens, values
from batchwell_workers.batches.viewer.cells import Cell, Cells, View, span
from batchwell_workers.protocol.view import Kind, ViewRequest

_MAX_FIELDS = 256
# An answer ends with the row or the field that takes it past one of these.
_MAX_BYTES, _MAX_CELLS, _MAX_PICTURES = 8 << 20, 8192, 512

_VIEWS: dict[Kind, Callable[[Cell, int, bool], View]] = {
    "text": values.text,
    "values": values.values,
    "tokens": tokens.tokens,
    "signal": signals.signal,
    "pictures": pictures.pictures,
}


def answer(batch: Batch, request: ViewRequest) -> bytes:
    cells = Cells(batch)
    if request.row >= cells.count:
        raise RequestError(f"row is {request.row}; this batch has the rows 0 to {cells.count - 1}.")
    if request.part in ("rows", "row"):
        return json.dumps(_rows(cells, request)).encode()
    if request.field not in batch.fields:
        raise RequestError(
            f"the batch has no field {request.field!r:.80}. {suggest((request.field or '')[:80], batch.fields)}"
        )
    cell = cells.at(request.field, request.row)
    if request.part == "sound":
        return signals.sound(cell, request.start)
    kind = "pictures" if request.part == "originals" else request.part
    if kind not in cell.kinds:
        raise RequestError(f"field {cell.name!r} cannot be shown as {kind}. Use part={' or '.join(cell.kinds)}.")
    if request.part == "originals":
        return json.dumps(pictures.originals(cell, request.start)).encode()
    return json.dumps(_view(cell, False, kind, request.start)).encode()


def _view(cell: Cell, is_brief: bool, kind: Kind | None = None, start: int = 0) -> View:
    kinds, value = cell.kinds, cell.value
    about = {"name": cell.name, "kind": kind or kinds[0], "kinds": kinds}
    form = {"dtype": DTYPE_NAMES[value.dtype], "shape": value.shape} if isinstance(value, np.ndarray) else {}
    with np.errstate(all="ignore"):  # NaN and infinity are what a user may have come to look at
        return about | form | _VIEWS[kind or kinds[0]](cell, start, is_brief)


class _Budget:
    def __init__(self) -> None:
        self._bytes = self._cells = self._pictures = 0

    def spend(self, view: View) -> View:
        self._bytes, self._cells = self._bytes + len(json.dumps(view)), self._cells + 1
        self._pictures += len(view.get("pictures", ()))
        return view

    @property
    def is_spent(self) -> bool:
        return self._bytes >= _MAX_BYTES or self._cells >= _MAX_CELLS or self._pictures >= _MAX_PICTURES


def _rows(cells: Cells, request: ViewRequest) -> View:
    is_brief, budget, every = request.part == "rows", _Budget(), list(cells.batch.fields)
    first: list[View] = []
    for name in every[request.start : request.start + _MAX_FIELDS]:
        if not budget.is_spent:
            first.append(budget.spend(_view(cells.at(name, request.row), is_brief)))
    fields = span("field", request.start, len(first) if budget.is_spent else _MAX_FIELDS, len(every))
    by_row = [view for view in first if cells.is_by_row(view["name"])]
    rows = [_row(cells, request.row, by_row)]
    for at in range(request.row + 1, min(request.row + request.rows, cells.count) if is_brief else 0):
        if not budget.is_spent:
            rows.append(_row(cells, at, [budget.spend(_view(cells.at(view["name"], at), True)) for view in by_row]))
    header = cells.batch.header
    return {key: header[key] for key in ("stream", "fingerprint", "step", "epoch", "offset")} | {
        "size": cells.count,
        "fields": fields,
        "rows": rows,
        "whole": [view for view in first if not cells.is_by_row(view["name"])],
    }


def _row(cells: Cells, at: int, views: list[View]) -> View:
    header, legend = cells.batch.header, cells.batch.legend
    provenance, file = legend.provenance(at), legend.locate(at)
    return {
        "row": at,
        "id": header["ids"][at],
        "valid": header["valid"][at],
        "replaced": at in header["replaced"],
        "origin": header["origins"][at] if "origins" in header else None,
        "file": file and printable(file),
        "place": provenance.place and printable(provenance.place),
        "packed": bool(provenance.pieces),
        "class": _class_of(cells, at),
        "views": views,
    }


def _class_of(cells: Cells, row: int) -> str | None:
    classes = cells.batch.legend.classes
    label = cells.at("label", row).value if classes and "label" in cells.batch.fields else None
    if not (classes and isinstance(label, np.ndarray) and cells.is_by_row("label")):
        return None
    if label.shape == (len(classes),):
        return largest_shares(label, dict(enumerate(classes)))
    return classes[int(label)] if not label.ndim and label.dtype.kind in "iu" and 0 <= label < len(classes) else None
