"""Reads the rows of a dataset. Contiguous datasets are memory-mapped in place, and the others are unpacked once."""

import math
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.formats.hdf5.attributes import Decoding
from batchwell_workers.formats.hdf5.datasets import Found, item_dtype
from batchwell_workers.formats.hdf5.library import h5py, open_file, reading
from batchwell_workers.order.permutation import Ids
from batchwell_workers.sources.stored import dtype_from_text, dtype_to_text
from batchwell_workers.storage import chunks
from batchwell_workers.storage.cache_folder import NoRoom
from batchwell_workers.storage.folders import Item, local_item
from batchwell_workers.storage.index import IndexBuilder, starts
from batchwell_workers.storage.mapped import Extent, File
from batchwell_workers.storage.unpack import Unpacker, content_size

_BLOCK, _LARGEST_BLOCK = 4 << 20, 256 << 20
_ROWS_OF_TEXT = 4096  # variable-length rows in one block


class Pieces(msgspec.Struct, array_like=True, tag=True):
    """Unpacked items of varying length. The file holds their concatenated bytes, and then the offset of each."""

    file: File
    rows: int

    def take(self, stored: np.dtype[Any], ids: Ids, out: Array) -> None:
        width = math.prod(out.shape[1:])
        count, places = self.rows * width + 1, (ids[:, None] * width + np.arange(width)).reshape(-1)
        memory = self.file.mapped()
        edges = np.ndarray(count, "<i8", memory, content_size(self.file) - count * 8)
        ends = zip(edges[places].tolist(), edges[places + 1].tolist(), strict=True)
        out.reshape(-1)[:] = [memory[start:end] for start, end in ends]


class Chunked(msgspec.Struct, array_like=True, tag=True):
    """Rows that h5py decompresses on demand, `band` rows of whole chunks at a time."""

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
            key = (self.sources[0], self.dataset, self.member, number)
            rows = chunks.recent(key, partial(self._load, number))
            out[places] = rows[ids[places] % self.band]
        for file in self.sources:
            file.check()

    def _load(self, number: int) -> tuple[Array, int]:
        with reading(self.sources[0].item, self.dataset):
            rows = _read(_kept_open(self.sources[0])[self.dataset], self.member, number * self.band, self.band)
        return rows, rows.nbytes + (sum(map(len, rows.flat)) if rows.dtype.hasobject else 0)


class Converted(msgspec.Struct, array_like=True, tag=True):
    """Rows that are decoded, or whose axes are reversed, after they are read."""

    part: Extent | Chunked
    rows: int
    name: str  # of the dataset and its file, for messages
    stored: str  # the dtype in the file
    decoding: Decoding | None
    is_reversed: bool

    def take(self, stored: np.dtype[Any], ids: Ids, out: Array) -> None:
        own = dtype_from_text(self.stored)
        target = out.transpose(0, *range(out.ndim - 1, 0, -1)) if self.is_reversed else out
        rows = np.empty(target.shape, own)
        self.part.take(own, ids, rows)
        try:
            target[...] = self.decoding.apply(rows) if self.decoding else rows
        except OverflowError as error:
            raise ConfigError(
                f"{self.name} {error}. Leave it out with `fields`, or set apply_attributes = false."
            ) from None


Part = Extent | Pieces | Chunked | Converted


def part_of(found: Found, unpacker: Unpacker, index: IndexBuilder) -> Part:
    """Return a reader of a dataset's rows in the form in which they are served."""
    part = _stored_part(found, unpacker, index)
    if isinstance(part, Pieces):
        return part
    if found.sample_axis == "first":
        assert isinstance(part, Extent)
        part = Extent(part.file, part.offset, found.served.shape[0], fortran=True)
    if found.decoding or found.sample_axis == "last":
        name, stored = f"{found.dataset} in {found.item}", dtype_to_text(found.stored.dtype)
        return Converted(part, part.rows, name, stored, found.decoding, found.sample_axis == "last")
    return part


@lru_cache(maxsize=32)
def _kept_open(file: File) -> Any:
    return open_file(file.item)


def _read(dataset: Any, member: str | None, start: int, count: int) -> Array:
    """Read `count` rows from `start`. Items of varying length are returned as bytes."""
    rows: Array = dataset[start : start + count]
    rows = rows[member] if member else rows
    if items := item_dtype(dataset.dtype[member].base if member else dataset.dtype.base):
        return np.fromiter((row.astype(items).tobytes() for row in rows), object, len(rows))
    return np.ascontiguousarray(rows)


def _stored_part(found: Found, unpacker: Unpacker, index: IndexBuilder) -> Extent | Pieces | Chunked:
    item, name, member, (dtype, shape, _), *_ = found
    rows, width = shape[0], math.prod(shape[1:]) * dtype.itemsize
    with reading(item, name), open_file(item) as file:
        dataset = file[name]
        sources = [item, *_other_files(dataset, item)]
        if not rows * width or (len(sources) == 1 and not dtype.hasobject and not member and _is_plain(dataset)):
            return Extent(File.at(item.path), dataset.id.get_offset() or 0, rows)
        _note_unwritten(dataset, item, index)
        band = min((dataset.chunks or [max(1, 65536 // width)])[0], max(1, _LARGEST_BLOCK // width))
        step = band * max(1, (_ROWS_OF_TEXT if dtype.hasobject else _BLOCK // width) // band)

        def blocks() -> Iterator[bytes]:
            lengths = []
            for start in range(0, rows, step):
                with reading(item, name):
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
            if found.sample_axis == "first":
                raise ConfigError(f"{name} of {item} must be unpacked to be read by row, but {reason}.") from None
            _read(dataset, member, 0, 1)  # a missing filter should stop the start
            index.note(chunks.cost_warning(name.rpartition("/")[2], reason, band * width))
            return Chunked([File.at(source.path) for source in sources], name, member, rows, band)
    return Pieces(entry, rows) if dtype.hasobject else Extent(entry, 0, rows)


def _is_plain(dataset: Any) -> bool:
    """Whether a dataset's bytes in the file are exactly those of the array that h5py would return."""
    is_stored = dataset.id.get_offset() is not None and dataset.id.get_storage_size() == dataset.nbytes
    return bool(is_stored and dataset.id.get_type() == h5py().h5t.py_create(dataset.dtype, logical=True))


def _other_files(dataset: Any, item: Item) -> list[Item]:
    """Return the other files that a linked, external or virtual dataset reads from.

    A missing one is an error here, because HDF5 would silently serve fill values for it.
    """
    holder = Path(dataset.file.filename)
    names = [source.file_name for source in dataset.virtual_sources()] if dataset.is_virtual else []
    names += [name for name, _, _ in dataset.external or []]
    paths = dict.fromkeys([holder, *(holder.parent / name for name in names if name != ".")])
    if missing := [path for path in paths if not path.is_file()]:
        raise ConfigError(f"{dataset.name} in {item} draws on {missing[0]}, which does not exist.")
    for source in dataset.virtual_sources() if dataset.is_virtual else []:
        with open_file(local_item(holder if source.file_name == "." else holder.parent / source.file_name)) as file:
            if source.dset_name not in file:
                raise ConfigError(f"{dataset.name} in {item} draws on {source.dset_name}, which {file.filename} lacks.")
    return [local_item(path) for path in paths if path != item.path]


def _note_unwritten(dataset: Any, item: Item, index: IndexBuilder) -> None:
    """Warn if part of a dataset was never written, as when its writer was stopped. HDF5 returns fill values there."""
    if dataset.is_virtual:
        if None in dataset.maxshape:  # an unlimited selection has no size
            return
        written = sum(source.vspace.get_select_npoints() for source in dataset.virtual_sources()) / dataset.size
    elif dataset.chunks:
        count = math.prod(-(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True))
        written = dataset.id.get_num_chunks() / count
    else:
        written = 1 if dataset.external or dataset.id.get_storage_size() else 0
    if written < 1:
        index.note(
            f"about {math.ceil(100 - 100 * written)}% of {dataset.name} in {item.name} was never written, and is "
            "served as its fill value. Was the file written to its end?"
        )
