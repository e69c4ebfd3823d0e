"""A row of tokens as text, divided into its documents, and those into stretches with and without the loss."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import printable
from batchwell_workers.batches.batch import Decode, Piece
from batchwell_workers.batches.viewer.cells import Cell, View, span
from batchwell_workers.protocol.spec import IGNORED, labels_of

_BRIEF_TOKENS, _TOKENS = 256, 8192
_CONTEXT = 8  # tokens before a stretch that are decoded with it
_MASK_NAMES = ("loss_mask", "completion_mask", "assistant_masks")
_PART_OF_A_CHARACTER = "\ufffd"


class _Segment(NamedTuple):
    start: int
    stop: int
    is_padding: bool = False
    piece: Piece | None = None


def tokens(cell: Cell, start: int, is_brief: bool) -> View:
    ids, legend, (loss_field, has_loss) = cell.value, cell.cells.batch.legend, _loss(cell)
    view, decode = (
        span("token", start, _BRIEF_TOKENS if is_brief else _TOKENS, len(ids)),
        legend.decoders.get(cell.name),
    )
    segments, shown = _segments(cell), []
    for segment in segments:
        if (first := max(segment.start, view["start"])) >= (stop := min(segment.stop, view["stop"])):
            continue
        piece = segment.piece
        place = piece and legend.provenance(cell.row).describe_document(piece.document)
        stretches = () if segment.is_padding else _stretches(ids, has_loss, segment, range(first, stop), decode)
        shown.append(
            {"start": segment.start, "stop": segment.stop, "padding": segment.is_padding, "stretches": list(stretches)}
            | (
                {"document": piece.document, "offset": piece.offset, "place": place and printable(place)}
                if piece
                else {}
            )
        )
    return view | {
        "segments": shown,
        "documents": sum(not segment.is_padding for segment in segments),
        "decoded": decode is not None,
        "loss_field": loss_field,
        "with_loss": int(np.count_nonzero(has_loss)),
    }


def _loss(cell: Cell) -> tuple[str | None, Array]:
    """Return the field that says which tokens the loss is computed on, and those tokens as a mask."""
    shape, name = cell.value.shape, cell.beside(labels_of(cell.name.rpartition("/")[2]))
    if (labels := cell.other(name, shape)) is not None:
        return name, labels.astype(np.int64) != IGNORED
    for name in map(cell.beside, _MASK_NAMES):
        if (mask := cell.other(name, shape)) is not None:
            return name, mask != 0
    return None, np.zeros(shape, np.bool_)


def _segments(cell: Cell) -> list[_Segment]:
    size, positions = len(cell.value), cell.other(cell.beside("position_ids"), cell.value.shape)
    real, attended = cell.real, cell.other(cell.beside("attention_mask"), cell.value.shape)
    if len(real) == size and attended is not None and cell.name.endswith("input_ids") and attended.any():
        real = range(int(np.argmax(attended != 0)), size - int(np.argmax(attended[::-1] != 0)))
    starts = [] if positions is None else (real.start + np.flatnonzero(positions[real.start : real.stop] == 0)).tolist()
    if packed := _packed(cell, starts):
        return packed
    inner = itertools.starmap(_Segment, itertools.pairwise(sorted({real.start, *starts, real.stop})))
    return [_Segment(0, real.start, True), *inner, _Segment(real.stop, size, True)]


def _packed(cell: Cell, starts: list[int]) -> list[_Segment]:
    """Return the segments that `pack` has made, or none if the row is not packed or later code has moved them."""
    batch, size = cell.cells.batch, len(cell.value)
    if "documents" not in batch.header or not cell.cells.is_by_row(cell.name):
        return []
    pieces, kept = batch.legend.provenance(cell.row).pieces, set(batch.header["documents"][cell.row])
    edges = [0, *itertools.accumulate(piece.length for piece in pieces)]
    if not pieces or edges[-1] > size or starts != [edge for edge in edges if edge < size]:
        return []
    return [
        _Segment(start, stop, piece=piece) if piece.document in kept else _Segment(start, stop, True)  # it is excluded
        for piece, (start, stop) in zip(pieces, itertools.pairwise(edges), strict=True)
    ] + [_Segment(edges[-1], size, True)]


def _stretches(ids: Array, has_loss: Array, segment: _Segment, shown: range, decode: Decode | None) -> Iterator[View]:
    own = ids[shown.start : shown.stop]
    is_token = (own >= 0) & (own.astype(np.uint64) < 2**32)  # others, such as -100, are shown as numbers
    changes = np.flatnonzero(np.diff(has_loss[shown.start : shown.stop]) | np.diff(is_token)) + shown.start + 1
    for start, stop in itertools.pairwise([shown.start, *changes.tolist(), shown.stop]):
        if decode and is_token[start - shown.start]:
            before = [id for id in ids[max(segment.start, start - _CONTEXT) : start].tolist() if 0 <= id < 2**32]
            text = _decoded(decode, before, ids[start:stop].tolist(), stop == segment.stop)
        else:
            text = "".join(f" {id}" for id in ids[start:stop].tolist())
        yield {"text": text, "tokens": stop - start, "loss": bool(has_loss[start])}


def _decoded(decode: Decode, before: list[int], own: list[int], is_last: bool) -> str:
    """Decode tokens after those before them, or a leading space and a character of several tokens would be lost."""
    known, text = decode(before).rstrip(_PART_OF_A_CHARACTER), decode(before + own)
    text = text.removeprefix(known) if text.startswith(known) else decode(own)
    return text if is_last else text.rstrip(_PART_OF_A_CHARACTER)
