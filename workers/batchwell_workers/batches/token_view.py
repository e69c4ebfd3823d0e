"""Shows a batch's first row of tokens as text, with the parts that the loss is computed on."""

import itertools

import numpy as np

from batchwell._wire.frame import Array
from batchwell_workers.batches.batch import Batch
from batchwell_workers.batches.columns import Values, rows_of
from batchwell_workers.protocol.spec import IGNORED, labels_of

_MAX_PIECES, _MAX_STRETCHES, _MAX_TEXT = 6, 12, 160


def token_view(batch: Batch) -> str:
    """Return lines for a person, or "" if the batch has no tokens."""
    fields = [name for name in dict.fromkeys([*batch.legend.decoders, "input_ids"]) if _row(batch, name) is not None]
    return "\n".join(line for field in fields for line in _lines(batch, field))


def _row(batch: Batch, name: str) -> Array | None:
    field = batch.fields.get(name)
    rows = None if field is None or isinstance(field, Values) or getattr(field, "shape", 1) == () else rows_of(field)
    return rows[0] if rows is not None and np.ndim(rows[0]) == 1 and rows[0].dtype.kind in "iu" else None


def _lines(batch: Batch, field: str) -> list[str]:
    ids, labels, positions = (_row(batch, name) for name in (field, labels_of(field), "position_ids"))
    assert ids is not None
    has_labels = labels is not None and len(labels) == len(ids)
    learnt = np.asarray(labels != IGNORED) if has_labels else np.zeros(len(ids), np.bool_)
    legend = f", with the loss on the {np.count_nonzero(learnt):,} tokens in [[ ]]" if has_labels else ""
    lines = [f"{field} of the first row: {len(ids):,} tokens{legend}"]
    documents = batch.header.get("documents", [None])[0]
    is_packed = documents is not None and positions is not None and len(positions) == len(ids)
    edges = [*np.flatnonzero(positions == 0).tolist(), len(ids)] if is_packed else [0, len(ids)]
    if is_packed and (pieces := batch.legend.provenance(0).pieces):  # an excluded one is padding where it lay
        documents = [piece.document if piece.document in documents else None for piece in pieces]
    for at, (start, end) in enumerate(itertools.islice(itertools.pairwise(edges), _MAX_PIECES)):
        if is_packed and (at >= len(documents) or documents[at] is None):
            lines.append(f"  padding: {end - start:,} tokens")
        else:
            title = f"document {documents[at]}: " if is_packed else ""
            lines.append(f"  {title}{_marked(batch, field, ids[start:end], learnt[start:end])}")
    return lines + ([f"  and {len(edges) - 1 - _MAX_PIECES:,} more"] if len(edges) - 1 > _MAX_PIECES else [])


def _marked(batch: Batch, field: str, ids: Array, learnt: Array) -> str:
    decode = batch.legend.decoders.get(field, lambda ids: "".join(f" {id}" for id in ids))
    edges, parts = [0, *(np.flatnonzero(np.diff(learnt)) + 1).tolist(), len(ids)], []
    for start, end in itertools.islice(itertools.pairwise(edges), _MAX_STRETCHES if len(ids) else 0):
        text = decode([id for id in ids[start:end].tolist() if 0 <= id < 2**32])
        text = text if len(text) <= _MAX_TEXT else f"{text[: _MAX_TEXT // 2]} … {text[-_MAX_TEXT // 2 :]}"
        parts.append(f"[[{text}]]" if learnt[start] else text)
    return "".join(parts).replace("\n", "\\n") + (" …" if len(edges) - 1 > _MAX_STRETCHES else "")
