"""A received batch, and the check that it is the one that was asked for."""

from collections.abc import Callable
from typing import Any, NamedTuple

from batchwell._wire.address import Address, Position
from batchwell._wire.frame import Array, Frame
from batchwell._wire.history import History
from batchwell.errors import ProtocolError

MAX_DEPTH = 32  # how deeply a sample may be nested


class _InfoFields(NamedTuple):
    step: int
    epoch: int
    offset: int
    ids: list[int]
    valid: list[bool]
    replaced: list[int]
    origins: list[str] | None = None


class Info(_InfoFields):
    """The metadata of one batch, as `loader.info` and `loader.fetch` give it.

    Attributes:
        step: The batch's step, counted from 0 across epochs.
        epoch: The batch's epoch, counted from 0.
        offset: The number of rows, over all ranks, that come before this step in its epoch. With buckets, of batches.
        ids: The sample id of each row.
        valid: For each row, False if it is filler or is listed in `replaced`. Filler rows are copies of early samples
            that complete an epoch's last step.
        replaced: The indices of the rows in which another sample replaces a bad one, under `on_error="skip"`.
        origins: In a mix, the name of the child stream that each row comes from. Otherwise None.
        documents: In a packed stream, the source ids of the documents in each row, in order. Otherwise None.
    """

    documents: list[list[int]] | None = None  # not part of the tuple, which programs may unpack


class Batch(NamedTuple):
    info: Info
    next: Position
    structure: Any
    fields: dict[Any, Any]
    step_rows: int | None = None  # with buckets, in a step that has filler: the real rows of all ranks
    await_arrival: Callable[[], object] | None = None  # call this before using the tensors on their device


class Stage(NamedTuple):
    """What the prefetcher's thread does to bring a batch into the trainer's form."""

    convert: Callable[[Batch], Batch]
    allocate: Callable[[int], Array] | None = None  # gives the memory that a frame is read into


class UnknownFingerprint(ProtocolError):
    """A batch has the address that was asked for, and another fingerprint. The stream's history may have grown."""


def accept(frame: Frame, history: History, address: Address, given_ids: int = 0) -> Batch:
    """Return the batch in `frame`. Raises ProtocolError unless it has the requested fingerprint and address.

    `given_ids` is the number of ids that the request listed, if any.
    """
    header, (series, position), fingerprint = frame.header, address, history.of_step(address)
    got = (header.get("fingerprint"), header.get("epoch"), header.get("offset"))
    if got != (fingerprint, *position):
        raise (UnknownFingerprint if got[1:] == position else ProtocolError)(
            f"asked for (fingerprint, epoch, offset) {(fingerprint, *position)} and got {got!r:.200}. "
            "Is a cache or a proxy answering in the service's place?"
        )
    ids, valid, rows = header.get("ids"), header.get("valid"), given_ids or len(series.rows(position.offset))
    if series.batch_size is None and isinstance(ids, list):
        rows = max(len(ids), 1)
    if not (isinstance(ids, list) and isinstance(valid, list) and len(ids) == len(valid) == rows):
        raise ProtocolError(f"the batch at {position} does not list {rows} `ids` and `valid` flags.")
    info = Info(history.step_of(address), *position, ids, valid, header.get("replaced", []), header.get("origins"))
    info.documents = header.get("documents")
    return Batch(info, series.after(position), header.get("structure"), frame.fields, header.get("step_rows"))
