"""What is stored about a table's files, in a form that can be read without pyarrow."""

from collections.abc import Sequence

import msgspec
import numpy as np

from batchwell_workers.formats.tables.slots import Layout
from batchwell_workers.storage.index import Index


class Survey(msgspec.Struct):
    """What one file holds, whatever the other files hold. The column types are chosen from the surveys of all files."""

    rows: int = 0  # good and bad
    bad_rows: dict[int, str] = {}  # the reason, by row
    lines: bytes = b""  # int64 pairs of a row and its line, for each row that is not on the line after its predecessor
    notes: list[str] = []
    details: bytes = b""  # a Struct of the format's reader

    def line_of(self, row: int) -> int | None:
        """Return the line on which a row starts, or None in a format without lines."""
        if not self.lines:
            return None
        rows, lines = np.frombuffer(self.lines, np.int64).reshape(-1, 2).T
        at = np.searchsorted(rows, row, "right") - 1
        return int(lines[at] + row - rows[at])


def survey_of(index: Index, file: int) -> Survey:
    return msgspec.msgpack.decode(index.texts("surveys")[file], type=Survey)


class TablePlan(msgspec.Struct):
    """How the files of a table are read as one."""

    layout: Layout
    schema: bytes  # Arrow's serialization. Its metadata says how values are converted
    unread: list[str]  # the fields that are left out because no op needs them
    size: int = 0  # of Parquet files, without compression
    is_mapped: bool = False  # whether the files are Arrow that can be read in place
    entries: Sequence[bytes] = ()  # what it was made from, apart from the surveys, as paths within the cache folder
