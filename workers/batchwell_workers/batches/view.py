"""Describes a batch as JSON for display: each row's picture, its file, and a preview of its other fields."""

import json
from typing import Any

import numpy as np

from batchwell._wire.frame import widen_bfloat16
from batchwell.errors import printable
from batchwell_workers.batches.batch import Batch
from batchwell_workers.batches.columns import Column, rows_of
from batchwell_workers.batches.sheet import MAX_ROWS, row_pictures
from batchwell_workers.batches.viewer.pictures import data_url

_MAX_FIELDS, _MAX_TEXT, _MAX_NUMBERS = 24, 200, 8


def view(batch: Batch) -> bytes:
    header, legend, (shown, pictures) = batch.header, batch.legend, row_pictures(batch)
    count, classes = len(header["ids"]), dict(enumerate(legend.classes or []))
    others = [(name, field) for name, field in batch.fields.items() if name not in shown][:_MAX_FIELDS]
    columns = {name: rows_of(field) for name, field in others if not isinstance(field, Column) or field.shape}
    columns = {name: rows for name, rows in columns.items() if len(rows) == count}
    rows = []
    for at in range(len(pictures) or min(count, MAX_ROWS)):
        label = columns["label"][at] if "label" in columns else None
        rows.append(
            {
                "id": header["ids"][at],
                "valid": header["valid"][at],
                "replaced": at in header["replaced"],
                "origin": header["origins"][at] if "origins" in header else None,
                "file": (file := legend.locate(at)) and printable(file),
                "class": classes.get(int(label)) if isinstance(label, np.integer) else None,
                "picture": data_url(pictures[at]) if pictures else None,
                "fields": {name: _preview(rows[at]) for name, rows in columns.items()},
            }
        )
    place = {key: header[key] for key in ("stream", "step", "epoch", "offset")}
    return json.dumps(place | {"size": count, "pictured": shown, "rows": rows}).encode()


def _preview(value: Any) -> str:
    if not isinstance(value, np.ndarray | np.generic):
        text = value if isinstance(value, str) else repr(value[:_MAX_TEXT] if isinstance(value, bytes) else value)
        return text[:_MAX_TEXT] + ("…" if len(text) > _MAX_TEXT else "")
    first = np.asarray(value).flat[:_MAX_NUMBERS]
    numbers = widen_bfloat16(first).tolist()
    text = ", ".join(f"{number:.5g}" if isinstance(number, float) else str(number) for number in numbers)
    shape = f", … ({'×'.join(map(str, value.shape))})" if value.size > _MAX_NUMBERS else ""
    return f"[{text}{shape}]" if value.ndim else text
