"""The `arrays` source, which serves rows of .npy and .npz files. Nothing is unpickled."""

import math
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, printable, some
from batchwell_workers.order.permutation import Ids
from batchwell_workers.sources import named_arrays, stored
from batchwell_workers.sources.npy_files import BLOCK, Saved, member_blocks, member_start, read_outlines
from batchwell_workers.sources.rows import RowParams, RowSource
from batchwell_workers.sources.shard_names import Shard, ShardNames
from batchwell_workers.sources.stored import Stored
from batchwell_workers.storage import chunks, files, layout, listing
from batchwell_workers.storage.cache_folder import NoRoom
from batchwell_workers.storage.folders import Span, local_item
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.storage.mapped import Extent, File
from batchwell_workers.storage.passes import SourceFile
from batchwell_workers.storage.unpack import Unpacker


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
        shards = named_arrays.as_shards(
            [shard for contents in folders.values() for shard in named_arrays.as_shards(contents)]
        )
        _refuse_sparse(shards[0], self.params.fields)
        if len(shards) == 1:
            shards = self._numbered(shards[0])
        named = [(str(next(iter(s.values())).path), {name: saved.outline for name, saved in s.items()}) for s in shards]
        if len(shards) == 1 and len(items) > 1:
            named = [(str(items[0].folder), named[0][1])]
        chosen, lengths = named_arrays.join_shards(named, self.params.fields, index)
        self._shards = [sorted({shard[name].path for name in chosen.values()}) for shard in shards]
        names = {item.path: item.name for item in items}
        ShardNames.save(
            index, [Shard([names[p] for p in own], n) for own, n in zip(self._shards, lengths, strict=True)]
        )
        unpacker, fields = Unpacker(index, self.params.unpack), {}
        chunk = chunks.chunk_size(sum(saved.member.file_size for s in shards for saved in s.values() if saved.member))
        for new, name in chosen.items():
            dtype, shape, _ = shards[0][name].outline
            if holders := [shard[name].path for shard in shards if shard[name].outline.dtype.hasobject]:
                raise ConfigError(
                    f"{name!r} in {holders[0]} holds Python objects, which only unpickling could read, "
                    "and that can run code. Save numbers or fixed-width text, or leave it out with `fields`."
                )
            named_arrays.check_dtype(dtype, name, index)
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
        self._names = ShardNames(index)

    def describe(self, id: int) -> str:
        return self._names.describe(int(self.first_rows(np.array([id]))[0]))

    def whereabouts(self, id: int) -> dict[str, Any]:
        return self._names.whereabouts(int(self.first_rows(np.array([id]))[0]))

    def gather_rows(self, rows: Ids, only: str | None = None) -> Any:
        return {name: array.gather(rows) for name, array in self._fields.items()}


def _refuse_sparse(arrays: dict[str, Saved], fields: named_arrays.Fields) -> None:
    """Refuse the arrays in which scipy.sparse.save_npz stores a matrix, unless `fields` asks for them."""
    has_positions = any(name in arrays for name in ("indptr", "row", "coords", "offsets"))
    if fields is None and has_positions and arrays.keys() >= {"format", "shape", "data"}:
        path = str(arrays["data"].path)
        raise ConfigError(
            f"{path} is a SciPy sparse matrix, whose arrays are not its rows. Save it dense, with "
            f"`numpy.save('dense.npy', scipy.sparse.load_npz({path!r}).toarray())`, "
            'or read it with type = "dataset".'
        )


def _part(saved: Saved, unpacker: Unpacker, chunk: int, index: IndexBuilder) -> Extent | _Deflated:
    path, member, rows = saved.path, saved.member, saved.outline.shape[0]
    if member is None:
        return Extent(File.at(path), saved.header_size, rows, saved.fortran)
    start = member_start(path, member)
    if member.compress_type == zipfile.ZIP_STORED:
        return Extent(File.at(path), start + saved.header_size, rows, saved.fortran)
    try:
        entry = unpacker.unpacked(
            [local_item(path)], member.filename, member.file_size, lambda: member_blocks(path, member)
        )
    except NoRoom as reason:
        if saved.fortran or member.compress_type != zipfile.ZIP_DEFLATED:
            raise ConfigError(
                f"{member.filename} of {path} must be unpacked to be read by row, but {reason}."
            ) from None
        for done, _ in enumerate(member_blocks(path, member)):  # to check its checksum
            index.progress(f"checking {printable(path.name)}", done * BLOCK, member.file_size)
        index.note(chunks.cost_warning(f"the compressed {member.filename}", reason, chunk))
        return _Deflated(File.at(path), start, member.compress_size, saved.header_size, rows, chunk)
    return Extent(entry, saved.header_size, rows, saved.fortran)
