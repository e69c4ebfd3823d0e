"""The `arrays` source, which serves rows of .npy and .npz files. Nothing is unpickled."""

import math
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, counted, printable, some
from batchwell_workers.formats import array_formats, npy
from batchwell_workers.order.permutation import Ids
from batchwell_workers.sources import stored
from batchwell_workers.sources.rows import RowParams, RowSource
from batchwell_workers.sources.stored import Outline, Stored
from batchwell_workers.storage import chunks, files, layout, listing
from batchwell_workers.storage.cache_folder import NoRoom
from batchwell_workers.storage.folders import Span, local_item
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.storage.mapped import Extent, File
from batchwell_workers.storage.passes import SourceFile
from batchwell_workers.storage.unpack import Unpacker

_ZIP_ENTRY = struct.Struct("<26xHH")  # a local header ends with the sizes of the name and of the extra field
_BLOCK = 4 << 20
_NO_HEADER = (
    "is not a whole .npy or .npz file: it has no header, like a file that numpy.memmap wrote. If it holds tokens, "
    'as those of OLMo and Dolma do, use type = "tokens" with a dtype. Otherwise save its array with numpy.save'
)
_DAMAGED = (ValueError, EOFError, OSError, zipfile.BadZipFile, zlib.error, struct.error, RuntimeError)


class Saved(NamedTuple):
    """The location and the header of one array in a .npy or .npz file."""

    path: Path
    member: zipfile.ZipInfo | None
    outline: Outline
    fortran: bool
    header_size: int


class _Deflated(msgspec.Struct, array_like=True, tag=True, dict=True):
    """Rows that stay compressed in their .npz file."""

    file: File
    start: int
    size: int
    offset: int
    rows: int
    chunk: int

    def __post_init__(self) -> None:
        self._stream = chunks.Inflated(Span(self.file.item, self.start, self.size), chunks.RAW, self.chunk)

    def take(self, stored: np.dtype[Any], ids: Ids, out: Array) -> None:
        width = math.prod(out.shape[1:]) * stored.itemsize
        for at in np.argsort(ids).tolist():
            out[at] = np.ndarray(out.shape[1:], stored, self._stream.read(self.offset + int(ids[at]) * width, width))
        self.file.check()


class _Field(msgspec.Struct):
    row_shape: list[int]
    parts: list[tuple[Extent | _Deflated, str]]


class ArraysSource(RowSource[RowParams]):
    Params = RowParams

    def scan_rows(self, index: IndexBuilder) -> Sequence[int]:
        items = listing.find(self.params, self.context, index, layout.ARRAY_SUFFIXES)
        listing.add_to_fingerprint(index, items)
        folders: dict[Path, list[dict[str, Saved]]] = {}
        for item in files.counted(index, "reading", items):
            folders.setdefault(item.path.parent, []).append(read_outlines(item.path, index))
        shards = stored.as_shards([shard for contents in folders.values() for shard in stored.as_shards(contents)])
        _refuse_sparse(shards[0], self.params.fields)
        if len(shards) == 1:
            shards = self._numbered(shards[0])
        named = [(str(next(iter(s.values())).path), {name: saved.outline for name, saved in s.items()}) for s in shards]
        if len(shards) == 1 and len(items) > 1:
            named = [(str(items[0].folder), named[0][1])]
        chosen, lengths = stored.join_shards(named, self.params.fields, index)
        self._shards = [sorted({shard[name].path for name in chosen.values()}) for shard in shards]
        unpacker, fields = Unpacker(index, self.params.unpack), {}
        chunk = chunks.chunk_size(sum(saved.member.file_size for s in shards for saved in s.values() if saved.member))
        for new, name in chosen.items():
            dtype, shape, _ = shards[0][name].outline
            if holders := [shard[name].path for shard in shards if shard[name].outline.dtype.hasobject]:
                raise ConfigError(
                    f"{name!r} in {holders[0]} holds Python objects, which only unpickling could read, "
                    "and that can run code. Save numbers or fixed-width text, or leave it out with `fields`."
                )
            stored.check_dtype(dtype, name, index)
            parts = [
                (_part(s[name], unpacker, chunk, index), stored.dtype_to_text(s[name].outline.dtype)) for s in shards
            ]
            fields[printable(new)] = _Field(list(shape[1:]), parts)
            index.add_to_fingerprint(new, parts[0][1], str(shape[1:]))
        index.scan_result.meta["fields"] = msgspec.msgpack.encode(fields)
        self._form = [
            (new, name, field.row_shape, sorted({kind for _, kind in field.parts}))
            for (new, name), field in zip(chosen.items(), fields.values(), strict=True)
        ]
        return lengths

    def describe_shard(self, shard: int, rows: range, samples: int) -> SourceFile:
        return SourceFile.of(list(map(local_item, self._shards[shard])), samples, self._form)

    def _numbered(self, arrays: dict[str, Saved]) -> list[dict[str, Saved]]:
        """Group numbered .npy files into shards.

        If the path is a pattern, x_0.npy and x_1.npy are shards of the field x. In a folder they could also be two
        fields, so they are refused unless `fields` is set.
        """
        shards: dict[str, dict[str, Saved]] = {}
        for name, saved in arrays.items():
            if saved.member or not (parts := re.fullmatch(r"(.*?)[-_. ]*([0-9]+)", name)):
                return [arrays]
            shards.setdefault(parts[2], {})[parts[1] or "data"] = saved
        path = self.params.path
        if len(shards) > 1 and (isinstance(path, list) or layout.split_pattern(str(self.context.locate(path)))[1]):
            return list(shards.values())
        if len(shards) > 1 and self.params.fields is None:
            raise ConfigError(
                f"{some(list(arrays))} may be shards or fields. To join them, end the path in /*.npy. To serve "
                'them side by side, name them in `fields`. If each is one sample, read them with type = "dataset".'
            )
        return [arrays]

    def open_rows(self, index: Index) -> None:
        fields = msgspec.msgpack.decode(index.meta["fields"], type=dict[str, _Field])
        self._fields = {name: Stored(field.parts, field.row_shape) for name, field in fields.items()}

    def gather_rows(self, rows: Ids, only: str | None = None) -> Any:
        return {name: array.gather(rows) for name, array in self._fields.items()}


def _refuse_sparse(arrays: dict[str, Saved], fields: stored.Fields) -> None:
    """Refuse the arrays in which scipy.sparse.save_npz stores a matrix, unless `fields` asks for them."""
    has_positions = any(name in arrays for name in ("indptr", "row", "coords", "offsets"))
    if fields is None and has_positions and arrays.keys() >= {"format", "shape", "data"}:
        path = str(arrays["data"].path)
        raise ConfigError(
            f"{path} is a SciPy sparse matrix, whose arrays are not its rows. Save it dense, with "
            f"`numpy.save('dense.npy', scipy.sparse.load_npz({path!r}).toarray())`, "
            'or read it with type = "dataset".'
        )


def read_outlines(path: Path, index: IndexBuilder) -> dict[str, Saved]:
    """Return the arrays of a .npy or .npz file by name. Only their headers are read."""
    try:
        with open(path, "rb") as file:
            head = os.pread(file.fileno(), array_formats.HEAD_SIZE, 0)
            if head and not head.startswith((b"PK", npy.MAGIC[: len(head)])):
                raise ConfigError(f"{path} {array_formats.describe(head, path) or _NO_HEADER}.")
            if not head.startswith(b"PK"):
                return {path.stem: _read_npy(file, path, index)}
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
        if re.search("descriptor: '.(f1|g2)'", str(error)):  # what libraries that add dtypes to NumPy write
            raise ConfigError(f"{path} holds float8 or bfloat16, which NumPy lacks. Save it as float32.") from None
        raise ConfigError(f"{path} is not a whole .npy or .npz file: {error}. Save or copy it again.") from None


def _read_npy(file: IO[bytes], path: Path, index: IndexBuilder) -> Saved:
    size = os.fstat(file.fileno()).st_size
    saved = _read_header(file, path, None, size)
    dtype, shape, _ = saved.outline
    if not dtype.hasobject and (extra := size - saved.header_size - math.prod(shape) * dtype.itemsize):
        index.note(
            f"left out the last {counted(extra, 'byte')} of {path.name}, after its array of shape {shape}. If arrays "
            "were appended to the file, only the first is served: save each in a file of its own."
        )
    return saved


def _read_header(file: IO[bytes], path: Path, member: zipfile.ZipInfo | None, size: int) -> Saved:
    header = npy.read_header(file, size, member.filename if member else "it")
    return Saved(path, member, Outline(header.dtype, header.shape), header.is_fortran, header.size)


def _part(saved: Saved, unpacker: Unpacker, chunk: int, index: IndexBuilder) -> Extent | _Deflated:
    path, member, rows = saved.path, saved.member, saved.outline.shape[0]
    if member is None:
        return Extent(File.at(path), saved.header_size, rows, saved.fortran)
    with open(path, "rb") as file:
        sizes = _ZIP_ENTRY.unpack(os.pread(file.fileno(), _ZIP_ENTRY.size, member.header_offset))
    start = member.header_offset + _ZIP_ENTRY.size + sum(sizes)
    if member.compress_type == zipfile.ZIP_STORED:
        return Extent(File.at(path), start + saved.header_size, rows, saved.fortran)
    try:
        entry = unpacker.unpacked([local_item(path)], member.filename, member.file_size, lambda: _blocks(path, member))
    except NoRoom as reason:
        if saved.fortran or member.compress_type != zipfile.ZIP_DEFLATED:
            raise ConfigError(
                f"{member.filename} of {path} must be unpacked to be read by row, but {reason}."
            ) from None
        for done, _ in enumerate(_blocks(path, member)):  # read it all, since the checksum is checked at the end
            index.progress(f"checking {printable(path.name)}", done * _BLOCK, member.file_size)
        index.note(chunks.cost_warning(f"the compressed {member.filename}", reason, chunk))
        return _Deflated(File.at(path), start, member.compress_size, saved.header_size, rows, chunk)
    return Extent(entry, saved.header_size, rows, saved.fortran)


def _blocks(path: Path, member: zipfile.ZipInfo) -> Iterator[bytes]:
    try:
        with zipfile.ZipFile(path) as archive, archive.open(member) as file:
            while block := file.read(_BLOCK):
                yield block
    except _DAMAGED as error:
        raise ConfigError(f"{member.filename} in {path} is damaged: {error}. Save or copy it again.") from None
