"""Rows of .npy and .npz files. Nothing is unpickled."""

import math
import os
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec
import numpy as np

from batchwell.errors import ConfigError, printable
from batchwell_workers import files, layout
from batchwell_workers.index import Index, IndexBuilder
from batchwell_workers.mapped import Extent, File
from batchwell_workers.order import Ids
from batchwell_workers.sources import stored
from batchwell_workers.sources.base import ColumnSource
from batchwell_workers.sources.stored import Fields, Outline, Stored
from batchwell_workers.unpack import DEFAULT_BUDGET, NoRoom, Unpacker

_ZIP_ENTRY = struct.Struct("<26xHH")  # a local header ends with the sizes of the name and of the extra field
_DAMAGED = (ValueError, EOFError, OSError, zipfile.BadZipFile, zlib.error, struct.error, RuntimeError)


class ArraysParams(msgspec.Struct, frozen=True):
    path: str
    fields: Fields = None
    unpack: int | str = DEFAULT_BUDGET


class _Saved(NamedTuple):
    """One array in a file."""

    path: Path
    member: zipfile.ZipInfo | None
    outline: Outline
    fortran: bool
    header_size: int


class _Field(msgspec.Struct):
    row_shape: list[int]
    parts: list[tuple[Extent, str]]


class ArraysSource(ColumnSource[ArraysParams]):
    Params = ArraysParams

    def scan(self, index: IndexBuilder) -> int:
        root = self.context.path(self.params.path)
        paths = _list(root)
        files.cover_files(index, paths)
        shards = _shards([_read_outlines(path) for path in files.counted(index, "reading", paths)])
        outlines = [{name: saved.outline for name, saved in shard.items()} for shard in shards]
        chosen = stored.choose_arrays(outlines[0], self.params.fields, str(root), index)
        names, rows = list(chosen.values()), 0
        for shard, outline in zip(shards, outlines, strict=True):
            pair = f"{next(iter(shards[0].values())).path} and {next(iter(shard.values())).path}"
            rows += stored.check_shard(outlines[0], outline, names, pair)
        if not rows:
            raise ConfigError(f"the arrays of {root} have no rows.")
        if len(shards) > 1:
            index.note(f"the rows of {len(shards)} files are joined, in the order of their names.")
        unpacker, fields = Unpacker(index, self.params.unpack), {}
        for new, name in chosen.items():
            dtype, shape = outlines[0][name]
            if dtype.hasobject:
                raise ConfigError(
                    f"{name!r} in {shards[0][name].path} holds Python objects, which only unpickling could read, "
                    "and that can run code. Save numbers or fixed-width text, or leave it out with `fields`."
                )
            stored.check_dtype(dtype, name, index)
            parts = [(_extent(s[name], unpacker), stored.dtype_to_text(s[name].outline.dtype)) for s in shards]
            fields[printable(new)] = _Field(list(shape[1:]), parts)
            index.cover(new, parts[0][1], str(shape[1:]))
        index.survey.meta["fields"] = msgspec.msgpack.encode(fields)
        return rows

    def open(self, index: Index) -> None:
        self._fields = {
            name: Stored([(part, stored.dtype_from_text(dtype)) for part, dtype in field.parts], field.row_shape)
            for name, field in msgspec.msgpack.decode(index.meta["fields"], type=dict[str, _Field]).items()
        }

    def gather(self, ids: Ids) -> Any:
        return {name: array.gather(ids) for name, array in self._fields.items()}


def _list(root: Path) -> list[Path]:
    if not root.is_dir():
        return [root]
    names = [entry.name for entry in files.entries(root) if layout.suffix(entry.name) in layout.ARRAY_SUFFIXES]
    if not names:
        raise ConfigError(f"{root} holds no .npy or .npz file directly.")
    return [root / name for name in sorted(names, key=files.natural)]


def _shards(contents: list[dict[str, _Saved]]) -> list[dict[str, _Saved]]:
    """Files with different arrays are fields side by side; files with the same arrays are shards."""
    merged = {name: saved for content in contents for name, saved in content.items()}
    return [merged] if len(merged) == sum(map(len, contents)) else contents


def _read_outlines(path: Path) -> dict[str, _Saved]:
    try:
        with open(path, "rb") as file:
            if os.pread(file.fileno(), 2, 0) != b"PK":
                return {path.stem: _read_header(file, path, None, os.fstat(file.fileno()).st_size)}
            found = {}
            with zipfile.ZipFile(file) as archive:
                for member in archive.infolist():
                    if member.filename.endswith(".npy"):
                        with archive.open(member) as inside:
                            found[member.filename[:-4]] = _read_header(inside, path, member, member.file_size)
            if not found:
                raise ValueError("it is a zip file with no array in it")
            return found
    except _DAMAGED as error:
        raise ConfigError(f"{path} is not a whole .npy or .npz file: {error}. Save or copy it again.") from None


def _read_header(file: IO[bytes], path: Path, member: zipfile.ZipInfo | None, size: int) -> _Saved:
    format = np.lib.format
    version = format.read_magic(file)
    read = format.read_array_header_1_0 if version == (1, 0) else format.read_array_header_2_0
    shape, fortran, dtype = read(file, max_header_size=1 << 20)
    if version >= (3, 0) and dtype.names:  # the same as 2.0, but with names in UTF-8
        dtype.names = tuple(name.encode("latin-1").decode() for name in dtype.names)
    needed = file.tell() + math.prod(shape) * dtype.itemsize
    if size < needed and not dtype.hasobject:
        raise ValueError(f"{member.filename if member else 'it'} is truncated, at {size} of {needed} bytes")
    return _Saved(path, member, Outline(dtype, shape), fortran, file.tell())


def _extent(saved: _Saved, unpacker: Unpacker) -> Extent:
    path, member, start = saved.path, saved.member, 0
    if member and member.compress_type == zipfile.ZIP_STORED:
        with open(path, "rb") as file:
            sizes = _ZIP_ENTRY.unpack(os.pread(file.fileno(), _ZIP_ENTRY.size, member.header_offset))
        start = member.header_offset + _ZIP_ENTRY.size + sum(sizes)
    elif member:
        try:
            path = unpacker.unpacked(path, member.filename, member.file_size, lambda: _blocks(saved.path, member))
        except NoRoom as reason:
            raise ConfigError(f"{member.filename} of {path} is compressed and cannot be unpacked: {reason}.") from None
    return Extent(File.at(path), start + saved.header_size, saved.outline.shape[0], saved.fortran)


def _blocks(path: Path, member: zipfile.ZipInfo) -> Iterator[bytes]:
    try:
        with zipfile.ZipFile(path) as archive, archive.open(member) as file:
            while block := file.read(1 << 22):
                yield block
    except _DAMAGED as error:
        raise ConfigError(f"{member.filename} in {path} is damaged: {error}. Save or copy it again.") from None
