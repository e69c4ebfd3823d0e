"""The `table` source, which serves rows of CSV, TSV, JSON, Parquet and Arrow files.

A column may hold encoded images, or the paths of image files.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, printable, suggest
from batchwell_workers.batches import tree
from batchwell_workers.batches.columns import Whole
from batchwell_workers.formats.images import decode, reader
from batchwell_workers.formats.images.hints import Hint
from batchwell_workers.formats.tables import preparing, row_store, slots
from batchwell_workers.formats.tables.params import TableParams
from batchwell_workers.formats.tables.slots import Layout
from batchwell_workers.formats.tables.survey import survey_of
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.rng import Draws
from batchwell_workers.sources.base import split_rows
from batchwell_workers.sources.rows import RowSource
from batchwell_workers.storage import files, layout, listing
from batchwell_workers.storage.cache_folder import EntryWriter
from batchwell_workers.storage.folders import Folder, Item, is_url
from batchwell_workers.storage.index import Index, IndexBuilder, starts
from batchwell_workers.storage.listing import Listed
from batchwell_workers.storage.passes import SourceFile, key_of

_BLOCK = 1 << 14
_INSPECTED_ROWS = 16


class TableSource(RowSource[TableParams]):
    Params = TableParams

    def scan_rows(self, index: IndexBuilder) -> Sequence[int]:
        items = listing.find(self.params, self.context, index, layout.TABLE_SUFFIXES, remote=True)
        listing.add_to_fingerprint(index, items)
        found = preparing.TableScan(items, self.params, self.context, index).run()
        if found.bad_rows:
            first = found.bad_rows[min(found.bad_rows)]
            if not self.context.skips:  # a stream that skips bad samples unpacked these files
                raise slots.bad_row_error(first)
            index.note(f"{len(found.bad_rows)} rows cannot be read, and are bad samples. The first: {first}")
        if found.is_corrected:
            index.add_to_fingerprint("whole JSON values")
        for note in found.notes:
            index.note(note)
        index.add_to_fingerprint(msgspec.msgpack.encode(found.slots))
        index.scan_result.meta |= {"layout": msgspec.msgpack.encode(found), "images": {}}
        if len(found.classes) == 1:
            (index.scan_result.classes,) = found.classes.values()
        self.open_rows(index.opened())
        if rows := sum(found.lengths):
            self._scan_images(items[0], rows, index)
        return found.lengths

    def do_job(
        self, kind: str, index: Index, report: Callable[[float], None], pieces: Array, out: EntryWriter
    ) -> bytes:
        return preparing.TableJob(index, self.params, self.context.skips, report).run(kind, pieces, out)

    def describe_shard(self, shard: int, rows: range, samples: int) -> SourceFile:
        images = [place.versions(rows) if isinstance(place, Listed) else place for place in self._images.values()]
        return preparing.source_file(self._files[shard], samples, self._form, images)

    def _scan_images(self, table: Item, rows: int, index: IndexBuilder) -> None:
        looked_at, named = np.array(files.evenly(rows, _INSPECTED_ROWS)), self.params.images
        tops = list(dict.fromkeys(path[0] for path, _ in self._fields))
        if unknown := [name for name in named or [] if name not in tops]:
            raise ConfigError(f"images names {unknown[0]!r}, which is no field. {suggest(unknown[0], tops)}")
        sizes: set[tuple[int, int] | None] = set()
        for name in tops if named is None else named:
            leaves = {"/".join(path[1:]): self._slots[at].kind for path, at in self._fields if path[0] == name}
            if leaves.keys() == {"bytes", "path"}:  # as Hugging Face stores an image, or a sound
                leaf = f"{name}/bytes" if any(self.field(looked_at, f"{name}/bytes")) else f"{name}/path"
            elif named is None:
                continue
            elif leaves in ({"": "bytes"}, {"": "text"}):
                leaf = name
            else:
                raise ConfigError(f"images names {name!r}, which holds neither bytes nor paths.")
            cells = [cell for cell in self.field(looked_at, leaf) if cell]
            has_paths = any(isinstance(cell, str) for cell in cells)
            if named is None and not any(map(_is_image, cells)):
                continue
            if has_paths:
                listed = self._list_images(name, leaf, table, rows, index)
                cells = [
                    listed[row].whole().read() for row in looked_at if 0 <= listed[row].stamp.size <= decode.MAX_FILE
                ]
                self._reader.inspect_files(name, [listed[row] for row in reader.inspected(rows)], index)
            else:
                self._reader.inspect(name, self._cells_to_inspect(leaf, rows, cells), index)
            sizes = set(map(decode.image_size, cells)) - {None}
            index.scan_result.meta["images"][name] = None if has_paths else leaf
        if len(index.scan_result.meta["images"]) == 1 and len(sizes) > 1:
            (index.scan_result.uneven_image,) = index.scan_result.meta["images"]

    def _cells_to_inspect(self, leaf: str, rows: int, examples: list[bytes]) -> list[bytes]:
        """Return as many images of a column as a scan may read, assuming that they are about as large as `examples`."""
        places = reader.inspected(rows)
        chosen = [places[at] for at in reader.within_limits([max(map(len, examples), default=0)] * len(places))]
        return [cell for cell in self.field(np.array(chosen, np.int64), leaf) if cell]

    def _list_images(self, name: str, leaf: str, table: Item, rows: int, index: IndexBuilder) -> Listed:
        root = self.params.root
        folder: Folder = (
            self.params.folder(root if is_url(root) else str(self.context.path(root))) if root else table.folder
        )
        names: list[bytes] = []
        stamps = np.empty((rows, 2), np.int64)
        for start in range(0, rows, _BLOCK):
            index.progress(f"finding the images of {name}", start, rows)
            paths = [(cell or "").strip() for cell in self.field(np.arange(start, min(start + _BLOCK, rows)), leaf)]
            stamps[start : start + _BLOCK] = [stamp or (-1, 0) for stamp in folder.stamps(paths)]
            names += map(os.fsencode, paths)
        if (missing := np.flatnonzero(stamps[:, 0] < 0)).size:
            first = f"row {missing[0]} names {os.fsdecode(names[missing[0]])!r}, which is no file in {folder}"
            if len(missing) == rows:
                raise ConfigError(f"no image of {name!r} is found: {first}. Set `root` to where the paths start.")
            index.note(f"{len(missing)} images of {name!r} are missing, and are bad samples: {first}.")
        Listed.save(index, folder, names, stamps, f"{name}/")
        listed = Listed(index.opened(), self.params, f"{name}/")
        present = np.flatnonzero(stamps[:, 0] >= 0)
        listing.add_bytes_to_fingerprint(index, [listed[present[at]] for at in files.evenly(len(present), 128)], 4)
        return listed

    def open_rows(self, index: Index) -> None:
        found = msgspec.msgpack.decode(index.meta["layout"], type=Layout)
        self._slots, self._record = found.slots, slots.record_of(found.slots)
        self._rows = row_store.open_rows(index, found, self.params)
        self._files, self._first_rows = Listed(index, self.params), starts(found.lengths)
        self._form = key_of(msgspec.msgpack.encode(found.slots), index.meta.get("schema"))
        self._survey = functools.lru_cache(1)(functools.partial(survey_of, index)) if "surveys" in index else None
        self._reasons, self._bad_rows = found.bad_rows, np.array(sorted(found.bad_rows), np.int64)
        self._last_record = sum(found.lengths) - len(found.bad_rows) - 1
        given = self.params.fields
        self._fields = [([printable(slot.path[0]), *slot.path[1:]], at) for at, slot in enumerate(found.slots)]
        if isinstance(given, dict):
            self._fields = [
                ([new, *path[1:]], at) for new, old in given.items() for path, at in self._fields if path[0] == old
            ]
        self.ragged = ["/".join(path) for path, at in self._fields if found.slots[at].kind == "ragged"]
        self._reader = reader.ImageReader(self.params, self.context, {path[0] for path, _ in self._fields}, index)
        self._images: dict[str, str | Listed] = {
            name: leaf or Listed(index, self.params, f"{name}/") for name, leaf in index.meta["images"].items()
        }

    def gather_rows(self, rows: Ids, only: str | None = None) -> Any:
        if self._reasons:  # a bad row has no record, so it borrows its neighbour's, which `read` never serves
            rows = np.minimum(rows - np.searchsorted(self._bad_rows, rows), self._last_record)
        fields = [(path, at) for path, at in self._fields if only is None or f"{only}/".startswith(f"{path[0]}/")]
        varying = {at: np.empty(len(rows), object) for _, at in fields if self._slots[at].kind != "array"}
        size = len(rows) * self._record.itemsize
        self.context.check_size(size)
        records = np.empty(len(rows), self._record)
        for places, found, heap in self._rows.pieces(rows):
            if isinstance(places, slice):
                records = found
            else:
                records[places] = found
            for at, column in varying.items():
                self.context.check_size(size := size + int(found[str(at)][:, 1].sum()))
                column[places] = np.fromiter(slots.pieces(found[str(at)], heap), object, len(found))
        return tree.nest(
            (path, slots.to_field(self._slots[at], varying[at].tolist()) if at in varying else Whole(records[str(at)]))
            for path, at in fields
        )

    def open(self, index: Index) -> None:
        super().open(index)
        self.costly = bool(self._images)
        self.decoded = (
            None if self.params.window else ["/".join(path[:n]) for path, _ in self._fields for n in (1, None)]
        )

    def can_gather(self, ids: Ids) -> bool:
        if not super().can_gather(ids) or self._images:
            return False
        return not (self._reasons and np.isin(self.rows_at(ids, None), self._bad_rows).any())

    def expect(self, ids: list[int]) -> None:
        for listed in self._images.values():
            if isinstance(listed, Listed) and not self.random:
                images = (listed[row] for row in self.rows_at(np.array(ids), None).tolist())
                listed.folder.expect(item.whole() for item in images if 0 <= item.stamp.size <= decode.MAX_FILE)

    def read(self, id: int, draws: Draws, hint: Hint | None) -> Any:
        rows = self.rows_at(np.array([id]), draws)
        if bad := self._reasons.keys() & rows.tolist():
            raise ValueError(self._reasons[min(bad)])
        columns = self.gather_rows(rows)
        annotated, pictures = None, {}
        for name, place in self._images.items():
            if isinstance(place, Listed):
                cells = [decode.read_image(_existing(place[row])) for row in rows.tolist()]
            else:
                cells = tree.get(columns, tree.path_to(columns, place)).rows
            images = [self._reader.read(name, cell or b"", hint if name == "image" else None) for cell in cells]
            pictures[name], annotated = images[0], cells[0] if name == self.context.annotated else annotated
            columns[name] = images[0][None] if len(images) == 1 else np.stack(images)
        if annotated:
            self._reader.check_masks(annotated, reader.picture_size(pictures[self.context.annotated]), pictures)
        return split_rows(self.folded(columns), 1)[0]

    def locate(self, id: int) -> str | None:
        row = int(self.first_rows(np.array([id]))[0])
        images = (place.name(row) for place in self._images.values() if isinstance(place, Listed))
        return next(images, self._files.name(self._file_of(row)))

    def describe(self, id: int) -> str | None:
        if any(isinstance(place, Listed) for place in self._images.values()):
            return self.locate(id)
        row = int(self.first_rows(np.array([id]))[0])
        file = self._file_of(row)
        row -= int(self._first_rows[file])
        line = self._survey(file).line_of(row) if self._survey else None
        return f"{self._files.name(file)}, {f'line {line}' if line else f'row {row}'}"

    def _file_of(self, row: int) -> int:
        return int(np.searchsorted(self._first_rows, row, "right")) - 1


def _is_image(cell: str | bytes) -> bool:
    return (
        layout.suffix(cell) in layout.IMAGE_SUFFIXES if isinstance(cell, str) else decode.image_size(cell) is not None
    )


def _existing(item: Item) -> Item:
    if item.stamp.size < 0:
        raise ValueError(f"{item} did not exist when the service started")
    return item
