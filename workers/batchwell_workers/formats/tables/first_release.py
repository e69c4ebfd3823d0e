"""Opens the tables that release 0.1.0 unpacked. One entry holds the heap, records and layout of all files."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from batchwell_workers.formats.tables.params import TableParams
from batchwell_workers.formats.tables.slots import Layout, record_of
from batchwell_workers.storage.cache_folder import NoRoom
from batchwell_workers.storage.folders import Item, Span
from batchwell_workers.storage.index import IndexBuilder
from batchwell_workers.storage.layout import suffix
from batchwell_workers.storage.mapped import File
from batchwell_workers.storage.unpack import Unpacker, content_size


def find(
    items: Sequence[Item], keys: dict[str, Any], params: TableParams, index: IndexBuilder
) -> tuple[File, Layout] | None:
    """Return the entry for exactly these files and keys, unless there is none or it may hold misread values."""
    try:
        entry = Unpacker(index, params.unpack).from_first_release(items, f"table {keys}")
    except NoRoom:
        return None
    if entry is None:
        return None
    end = content_size(entry) - 8
    size = int.from_bytes(Span(entry.item, end, 8).read(), "little")
    layout = msgspec.msgpack.decode(Span(entry.item, end - size, size).read(), type=Layout)
    return (entry, layout) if _is_still_right(entry, layout, items) else None


def _is_still_right(entry: File, layout: Layout, items: Sequence[Item]) -> bool:
    """Whether the table has no column of a kind that release 0.1.0 could misread."""
    if any("?" in item.plain_name for item in items):  # its format was told by the name's part before that mark
        return False
    formats = {suffix(item.plain_name) for item in items}
    if formats <= {".parquet", ".pq"}:  # Ray's tensors were left flat
        return not any(len(slot.shape) == 1 or slot.path[1:] == ["shape"] for slot in layout.slots)
    is_nested = any(slot.kind == "value" or len(slot.path) > 1 for slot in layout.slots)
    if is_nested or any("with JSON" in note for note in layout.notes) or (".json" in formats and 1 in layout.lengths):
        return False
    records = np.ndarray(sum(layout.lengths), record_of(layout.slots), entry.mapped_entry(), layout.heap)
    texts = (records[str(at)] for at, slot in enumerate(layout.slots) if slot.kind == "text")
    return all((places[:, 1] > 0).any() for places in texts)  # an empty CSV column was text
