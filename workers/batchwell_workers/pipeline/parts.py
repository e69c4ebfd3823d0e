"""Passes the rows of one part of a batch from the worker that has read them to the one that builds the batch.

A part is only a head start. Whatever is missing of it, for any reason, the builder reads by itself, and so meets any
error just as it would alone.
"""

import contextlib
import pickle
from collections.abc import Iterable, Mapping

from batchwell._wire.frame import Array
from batchwell_workers.batches import tree
from batchwell_workers.batches.columns import Unpadded
from batchwell_workers.pipeline.protocols import ReadRow


def pack_part(rows: Mapping[int, ReadRow]) -> bytes:
    try:
        tree.check_plain(rows, also=(Unpadded,))
        return pickle.dumps(rows, 5)
    except Exception:  # a class of the user's may fail in any way
        return b""


def unpack_parts(parts: Iterable[Array]) -> dict[int, ReadRow]:
    """Return the rows by their place in the batch. They share no memory with `parts`."""
    rows: dict[int, ReadRow] = {}
    for part in parts:
        with contextlib.suppress(Exception):  # such as a user's named tuple that this worker knows by another name
            rows |= pickle.loads(part.data)
    return rows
