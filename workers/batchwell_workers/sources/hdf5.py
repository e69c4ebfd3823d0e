"""Rows of HDF5 datasets. Contiguous ones are mapped where they lie, and the rest are unpacked once."""

import contextlib
import fnmatch
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from batchwell.errors import ConfigError, printable, suggest
from batchwell.frame import Array
from batchwell_workers import extras
from batchwell_workers.batches import tree
from batchwell_workers.batches.columns import Ragged
from batchwell_workers.index import Index, IndexBuilder, starts
from batchwell_workers.order.permutation import Ids
from batchwell_workers.sources import stored
from batchwell_workers.sources.rows import RowParams, RowSource
from batchwell_workers.sources.stored import Outline, Stored
from batchwell_workers.storage import compressed, files, layout, listing
from batchwell_workers.storage.folders import Item, local_item
from batchwell_workers.storage.mapped import Extent, File
from batchwell_workers.storage.unpack import NoRoom, Unpacker, content_size

_BLOCK, _LARGEST_BLOCK = 4 << 20, 256 << 20
_ROWS_OF_TEXT = 4096  # in a block


class Hdf5Params(RowParams, frozen=True, kw_only=True):
    group: str = ""


class _Found(NamedTuple):
    """A dataset, or one member of a compound dataset that has a member of varying length."""

    item: Item
    dataset: str
    member: str | None
    outline: Outline


class _Pieces(msgspec.Struct, array_like=True, tag=True):
    """Unpacked items of varying length: their bytes end to end, and then where each starts."""

    file: File
    rows: int

    def take(self, stored: np.dtype[Any], ids: Ids, out: Array) -> None:
        width = math.prod(out.shape[1:])
        count, places = self.rows * width + 1, (ids[:, None] * width + np.arange(width)).reshape(-1)
        memory = self.file.mapped()
        edges = np.ndarray(count, "<i8", memory, content_size(self.file) - count * 8)
        ends = zip(edges[places].tolist(), edges[places + 1].tolist(), strict=True)
        out.reshape(-1)[:] = [memory[start:end] for start, end in ends]


class _Chunked(msgspec.Struct, array_like=True, tag=True):
    """Rows that h5py decompresses, a band of whole chunks at a time."""

    sources: list[File]
    dataset: str
    member: str | None
    rows: int
    band: int

    def take(self, stored: np.dtype[Any], ids: Ids, out: Array) -> None:
        for file in self.sources:
            file.check()
        for number in np.unique(ids // self.band).tolist():
            places = np.flatnonzero(ids // self.band == number)
            rows = compressed.recent((self.sources[0], self.dataset, self.member, number), lambda: self._load(number))  # noqa: B023
            out[places] = rows[ids[places] % self.band]
        for file in self.sources:
            file.check()

    def _load(self, number: int) -> tuple[Array, int]:
        with _damage(self.sources[0].item, self.dataset):
            rows = _read(_kept_open(self.sources[0])[self.dataset], self.member, number * self.band, self.band)
        return rows, rows.nbytes + (sum(map(len, rows.flat)) if rows.dtype.hasobject else 0)


class _Field(msgspec.Struct):
    path: list[str]
    row_shape: list[int]
    items: str | None
    parts: list[tuple[Extent | _Pieces | _Chunked, str]]


class Hdf5Source(RowSource[Hdf5Params]):
    Params = Hdf5Params

    def scan_rows(self, index: IndexBuilder) -> Sequence[int]:
        items = listing.find(self.params, self.context, index, layout.HDF5_SUFFIXES)
        listing.cover(index, items)
        groups = [group for item in files.counted(index, "reading", items) for group in self._groups(item, index)]
        shards = stored.as_shards([found for _, found in groups])
        names = [name for name, _ in groups] if len(shards) == len(groups) else [str(items[0].folder)]
        named = [
            (name, {key: found.outline for key, found in s.items()}) for name, s in zip(names, shards, strict=True)
        ]
        chosen, lengths = stored.join_shards(named, _expanded(self.params.fields, list(shards[0])), index)
        unpacker, fields = Unpacker(index, self.params.unpack), []
        for new, name in chosen.items():
            dtype, shape, ragged = shards[0][name].outline
            if not dtype.hasobject:
                stored.check_dtype(dtype, name, index)
            elif (ragged and len(shape) > 1) or ragged == "":
                raise ConfigError(
                    f"{name} holds references or nested lists, which a batch cannot. Leave it out with `fields`."
                )
            parts = [(_part(s[name], unpacker, index), stored.dtype_to_text(s[name].outline.dtype)) for s in shards]
            fields.append(_Field(printable(new).split("/"), list(shape[1:]), ragged, parts))
            index.cover(new, name, parts[0][1], str(shape[1:]))
        index.survey.meta["fields"] = msgspec.msgpack.encode(fields)
        return lengths

    def _groups(self, item: Item, index: IndexBuilder) -> list[tuple[str, dict[str, _Found]]]:
        """Each group that `group` names in a file, with its datasets by relative path."""
        with _damage(item, ""), _open(item) as file:
            groups = [file]
            for pattern in filter(None, self.params.group.split("/")):
                inside = {name: group.get(name) for group in groups[:1] for name in group}
                groups = [
                    group[name]
                    for group in groups
                    for name in sorted(group, key=files.natural)
                    if fnmatch.fnmatchcase(name, pattern) and isinstance(group.get(name), _h5py().Group)
                ]
                if not groups:
                    raise ConfigError(f"{item} has no group {self.params.group!r}. {suggest(pattern, inside)}")
            return [
                (f"{item} {g.name}".removesuffix(" /"), dict(_datasets(item, g, g.name, [], index))) for g in groups
            ]

    def open_rows(self, index: Index) -> None:
        fields = msgspec.msgpack.decode(index.meta["fields"], type=list[_Field])
        self._fields = [(field, Stored(field.parts, field.row_shape)) for field in fields]
        self.ragged = ["/".join(field.path) for field in fields if field.items]

    def gather_rows(self, rows: Ids, only: str | None = None) -> Any:
        columns = []
        for field, array in self._fields:
            column = array.gather(rows, bytes if field.items else _text)
            if field.items:
                column = Ragged([np.frombuffer(row, field.items) for row in column.rows], np.dtype(field.items))
            columns.append((field.path, column))
        return tree.nest(columns)


def _expanded(fields: stored.Fields, known: list[str]) -> stored.Fields:
    """`fields`, in which a group stands for its datasets."""
    if fields is None:
        return None
    chosen: dict[str, str] = {}
    for new, old in fields.items() if isinstance(fields, dict) else zip(fields, fields, strict=True):
        new, old = new.strip("/"), old.strip("/")
        chosen |= {new + name.removeprefix(old): name for name in known if name.startswith(f"{old}/")} or {new: old}
    return chosen


def _text(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _h5py() -> Any:
    with contextlib.suppress(ImportError):
        __import__("hdf5plugin")  # it adds Blosc, LZ4 and Zstandard
    return extras.need("h5py", "hdf5", 'type = "hdf5"')


def _open(item: Item) -> Any:
    return _h5py().File(item.path, "r", locking=False)


@lru_cache(maxsize=32)
def _kept_open(file: File) -> Any:
    return _open(file.item)


@contextlib.contextmanager
def _damage(item: Item, dataset: str) -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, RuntimeError) as error:
        fix = "If it is compressed with a plug-in, pip install hdf5plugin" if dataset else "Save or copy it again"
        raise ConfigError(f"{f'{item} {dataset}'.strip()} cannot be read as HDF5: {error}. {fix}.") from None


def _datasets(item: Item, group: Any, root: str, above: list[Any], index: IndexBuilder) -> Iterator[tuple[str, _Found]]:
    """Links are followed, but not in a circle."""
    h5py = _h5py()
    for name in group:
        node, path = group.get(name), f"{root.rstrip('/')}/{name}"
        if node is None:
            raise ConfigError(f"{path} in {item} is a broken link. Mend it, or choose a `group` without it.")
        if isinstance(node, h5py.Group) and node not in [*above, group] and len(above) < tree.MAX_DEPTH - 2:
            yield from ((f"{name}/{key}", found) for key, found in _datasets(item, node, path, [*above, group], index))
        elif isinstance(node, h5py.Dataset):
            try:
                dtype, shape = node.dtype, node.shape or ()
            except (TypeError, ValueError) as error:
                index.note(f"left out {path}, whose type NumPy lacks: {error}")
                continue
            for member in dtype.names if dtype.names and dtype.hasobject else [None]:
                own = dtype[member] if member else dtype
                outline = Outline(own.base, (*shape, *own.shape), _items(own.base))
                yield f"{name}/{member}" if member else name, _Found(item, path, member, outline)


def _items(dtype: np.dtype[Any]) -> str | None:
    """The dtype in a row of varying length; empty for objects that cannot be served."""
    if not dtype.hasobject or _h5py().check_string_dtype(dtype):
        return None
    inner = _h5py().check_vlen_dtype(dtype)
    return str(np.dtype(inner).newbyteorder("<").str) if inner is not None and np.dtype(inner).kind in "biufc" else ""


def _read(dataset: Any, member: str | None, start: int, count: int) -> Array:
    """Items of varying length come as bytes."""
    rows: Array = dataset[start : start + count]
    rows = rows[member] if member else rows
    if items := _items(dataset.dtype[member].base if member else dataset.dtype.base):
        return np.fromiter((row.astype(items).tobytes() for row in rows), object, len(rows))
    return np.ascontiguousarray(rows)


def _part(found: _Found, unpacker: Unpacker, index: IndexBuilder) -> Extent | _Pieces | _Chunked:
    item, name, member, (dtype, shape, _) = found
    rows, width = shape[0], math.prod(shape[1:]) * dtype.itemsize
    with _damage(item, name), _open(item) as file:
        dataset = file[name]
        sources = [item, *_other_files(dataset, item)]
        if not rows * width or (len(sources) == 1 and not dtype.hasobject and not member and _is_plain(dataset)):
            return Extent(File.at(item.path), dataset.id.get_offset() or 0, rows)
        band = min((dataset.chunks or [max(1, 65536 // width)])[0], max(1, _LARGEST_BLOCK // width))
        step = band * max(1, (_ROWS_OF_TEXT if dtype.hasobject else _BLOCK // width) // band)

        def blocks() -> Iterator[bytes]:
            lengths = []
            for start in range(0, rows, step):
                with _damage(item, name):
                    block = _read(dataset, member, start, step)
                if dtype.hasobject:
                    lengths.append(np.fromiter(map(len, block.flat), np.int64))
                    index.progress(f"unpacking {name}", start, rows)
                yield b"".join(block.flat) if dtype.hasobject else block.tobytes()
            if lengths:
                yield starts(np.concatenate(lengths)).tobytes()

        try:
            entry = unpacker.unpacked(
                sources, f"{name}\0{member}", None if dtype.hasobject else rows * width, blocks, name
            )
        except NoRoom as reason:
            _read(dataset, member, 0, 1)  # a missing filter should stop the start
            index.note(compressed.cost(name.rpartition("/")[2], reason, band * width))
            return _Chunked([File.at(source.path) for source in sources], name, member, rows, band)
    return _Pieces(entry, rows) if dtype.hasobject else Extent(entry, 0, rows)


def _is_plain(dataset: Any) -> bool:
    """Whether its bytes in the file are those of the array that h5py would give."""
    is_stored = dataset.id.get_offset() is not None and dataset.id.get_storage_size() == dataset.nbytes
    return bool(is_stored and dataset.id.get_type() == _h5py().h5t.py_create(dataset.dtype, logical=True))


def _other_files(dataset: Any, item: Item) -> list[Item]:
    """Those that a linked, external or virtual dataset draws on. HDF5 would fill in for a missing one."""
    holder = Path(dataset.file.filename)
    names = [source.file_name for source in dataset.virtual_sources()] if dataset.is_virtual else []
    names += [name for name, _, _ in dataset.external or []]
    paths = dict.fromkeys([holder, *(holder.parent / name for name in names if name != ".")])
    if missing := [path for path in paths if not path.is_file()]:
        raise ConfigError(f"{dataset.name} in {item} draws on {missing[0]}, which does not exist.")
    for source in dataset.virtual_sources() if dataset.is_virtual else []:
        with _open(local_item(holder if source.file_name == "." else holder.parent / source.file_name)) as file:
            if source.dset_name not in file:
                raise ConfigError(f"{dataset.name} in {item} draws on {source.dset_name}, which {file.filename} lacks.")
    return [local_item(path) for path in paths if path != item.path]
