"""The key `metadata` of an `images` source: a table with a row for each image, whose columns become fields."""

import copy
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, some
from batchwell_workers.batches import tree
from batchwell_workers.batches.columns import Field, Ragged, Values
from batchwell_workers.formats.tables.params import TableParams
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.rng import Draws
from batchwell_workers.protocol.params import parse
from batchwell_workers.sources.class_folders import save_labels
from batchwell_workers.sources.images.name_lists import Entries, ImageFinder, named_file
from batchwell_workers.sources.table import TableSource
from batchwell_workers.storage import files, listing
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.storage.passes import key_of
from batchwell_workers.usercode.context import Context

_NAME_COLUMNS = ("file_name", "filename", "file", "file_path", "filepath", "image_path", "image_name", "image", "path")
_KEYS_OF_OTHER_USES = ("images", "audio", "root", "window", "split")
_TRIED_ROWS = 1000
_BLOCK = 1 << 14


class Metadata:
    def __init__(self, given: str | dict[str, Any], where: listing.Located, context: Context) -> None:
        """`given` is the table's path, or the keys of a `table` source."""
        self._keys = {"path": given} if isinstance(given, str) else given
        if odd := [key for key in _KEYS_OF_OTHER_USES if key in self._keys]:
            raise ConfigError(f"metadata takes no {odd[0]}. Leave it out.")
        shared = {key: getattr(where, key) for key in ("options", "retry", "unpack")}
        params = msgspec.structs.replace(parse(shared | self._keys, TableParams, "metadata"), images=[])
        if not isinstance(params.path, str):
            raise ConfigError("the path of metadata must be one file.")
        own = copy.copy(context)  # the stream's snapshot and its choice of fields are about the images
        own.needed, own.reads_once, own.pinned, own.only_lists = None, False, None, False
        self.table, self.path = TableSource(params, own), params.path

    def scan(self, finder: ImageFinder, index: IndexBuilder) -> Entries:
        """Read the table, and return the images that its rows name."""
        self._file = named_file(self.table.params, "metadata", self.path, self.table.context)
        # Only the rows that are served enter the fingerprint, so that the table can grow under a snapshot.
        digest, index.digest = index.digest, blake2b()
        self._count = index.scan_result.samples = self.table.scan(index)
        index.digest = digest
        self.table.open(index.opened())
        index.scan_result.meta["name column"] = column = self._name_column(finder)
        blocks = (np.arange(at, min(at + _BLOCK, self._count)) for at in range(0, self._count, _BLOCK))
        names = [name for rows in blocks for name in self._names(rows, column)]
        for row in self.table.bad_rows:
            names[row] = ""
        return Entries(self._file, names, self._describe)

    def _describe(self, row: int) -> str:
        return f"line {line}" if (line := self.table.whereabouts(row).get("line")) else f"row {row}"

    def _names(self, rows: Ids, column: str) -> list[str]:
        return ["" if cell is None else str(cell) for cell in self.table.field(rows, column)]

    def _name_column(self, finder: ImageFinder) -> str:
        """Return the column of file names: one with a usual name, or else the one that names the most images."""
        columns = [name for name, leaves in self.table.columns.items() if leaves in ({"": "text"}, {"": "array"})]
        spelt = {name.lower().replace(" ", "_"): name for name in columns}
        if usual := [spelt[name] for name in _NAME_COLUMNS if name in spelt]:
            return usual[0]
        rows = np.array(files.evenly(self._count, _TRIED_ROWS))
        distinct = {name: sorted(set(self._names(rows, name))) for name in columns}
        counts = {name: finder.count(Entries(self._file, names, str)) for name, names in distinct.items()}
        best = [name for name, count in counts.items() if count and count == max(counts.values())]
        if len(best) != 1:
            found = f"{some(best, 8)} all name images" if best else f"it has {some(list(self.table.columns), 8)}"
            raise ConfigError(f"{self._file} needs one column that names the images, and {found}. Call it file_name.")
        return best[0]

    def save(self, rows: Array, taken: Sequence[str], classes: list[str] | None, index: IndexBuilder) -> None:
        """Store each sample's row. `taken` are the fields that a sample has without the table."""
        others = [name for name in self.table.columns if name != index.scan_result.meta["name column"]]
        if twice := [name for name in others if name in taken]:
            index.note(
                f"left out the columns {some(twice, 8)} of {self._file}, since a sample has such fields already."
            )
        index.scan_result.meta["metadata columns"] = columns = [name for name in others if name not in taken]
        index.add("metadata rows", rows, in_fingerprint=False)
        for start in range(0, len(rows), _BLOCK):
            for name, field in tree.leaves_of(self.table.gather_rows(rows[start : start + _BLOCK])).items():
                index.add_to_fingerprint(name, *_contents(field))
        if classes and "label" in columns:
            names, known = self._names(rows, "label"), set(classes)
            if odd := [at for at, name in enumerate(names) if name not in known]:
                place = f"{self._describe(int(rows[odd[0]]))} of {self._file}"
                raise ConfigError(f"the label {names[odd[0]]!r:.80} in {place} is not in classes.")
            save_labels(index, classes, names)
            columns.remove("label")

    def open(self, index: Index) -> None:
        self.table.open(index)
        self._rows, self.columns = index["metadata rows"], index.meta["metadata columns"]
        self.ragged = [name for name in self.table.ragged if name.partition("/")[0] in self.columns]

    def read(self, id: int) -> dict[str, Any]:
        row = self.table.read(int(self._rows[id]), Draws(b""), None)
        return {name: row[name] for name in self.columns}

    def labels(self, ids: Ids, field: str) -> Sequence[Any] | Array:
        return self.table.labels(self._rows[ids], field)

    def version(self) -> bytes:
        """Return a value that changes whenever any row may have."""
        return key_of([file.key for file in self.table.files()], self._keys, self.columns)


def _contents(field: Field) -> list[str | bytes]:
    if isinstance(field, Values):
        return [ascii(field.rows)]
    arrays = field.rows if isinstance(field, Ragged) else [np.asarray(field)]
    return [repr((field.dtype.str, [each.shape for each in arrays])), b"".join(each.tobytes() for each in arrays)]
