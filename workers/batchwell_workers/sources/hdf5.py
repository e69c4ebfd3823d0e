"""The `hdf5` source, which serves rows of HDF5 datasets. NetCDF-4 and MATLAB 7.3 files are HDF5 too."""

import fnmatch
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from batchwell.errors import ConfigError, printable, some, suggest
from batchwell_workers.batches import tree
from batchwell_workers.batches.columns import Ragged
from batchwell_workers.formats.hdf5 import datasets
from batchwell_workers.formats.hdf5.datasets import Found, SampleAxis
from batchwell_workers.formats.hdf5.library import h5py, open_file, reading
from batchwell_workers.formats.hdf5.parts import Part, part_of
from batchwell_workers.order.permutation import Ids
from batchwell_workers.sources import named_arrays, stored
from batchwell_workers.sources.rows import RowParams, RowSource
from batchwell_workers.sources.shard_names import Shard, ShardNames
from batchwell_workers.sources.stored import Stored
from batchwell_workers.storage import files, layout, listing
from batchwell_workers.storage.folders import Item
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.storage.passes import SourceFile
from batchwell_workers.storage.unpack import Unpacker


class Hdf5Params(RowParams, frozen=True, kw_only=True):
    group: str = ""
    apply_attributes: bool | None = None  # None acts as false, but gives a warning
    matlab_samples: SampleAxis | None = None


class _Field(msgspec.Struct):
    path: list[str]
    row_shape: list[int]
    items: str | None
    parts: list[tuple[Part, str]]


class Hdf5Source(RowSource[Hdf5Params]):
    Params = Hdf5Params

    def scan_rows(self, index: IndexBuilder) -> Sequence[int]:
        items = listing.find(self.params, self.context, index, layout.HDF5_SUFFIXES)
        listing.add_to_fingerprint(index, items)
        groups = [group for item in files.counted(index, "reading", items) for group in self._groups(item, index)]
        shards = named_arrays.as_shards([found for _, found in groups])
        names = [name for name, _ in groups] if len(shards) == len(groups) else [str(items[0].folder)]
        shards = [self._as_served(shard, index) for shard in shards]
        named = [(name, {key: found.served for key, found in s.items()}) for name, s in zip(names, shards, strict=True)]
        chosen, lengths = named_arrays.join_shards(
            named, datasets.expand_groups(self.params.fields, list(shards[0])), index
        )
        unpacker = Unpacker(index, self.params.unpack)
        fields = [self._field(new, name, [s[name] for s in shards], unpacker, index) for new, name in chosen.items()]
        index.scan_result.meta["fields"] = msgspec.msgpack.encode(fields)
        self._shards = [[shard[name] for name in chosen.values()] for shard in shards]
        ShardNames.save(index, list(map(self._named, self._shards, lengths)))
        self._form = [
            (field.path, field.row_shape, field.items, sorted({kind for _, kind in field.parts})) for field in fields
        ]
        return lengths

    def _named(self, shard: list[Found], rows: int) -> Shard:
        depth = len([part for part in self.params.group.split("/") if part])
        group = "/".join(shard[0].dataset.split("/")[: depth + 1])
        return Shard(list(dict.fromkeys(found.item.name for found in shard)), rows, group)

    def describe_shard(self, shard: int, rows: range, samples: int) -> SourceFile:
        found = self._shards[shard]
        read_as = [
            (each.dataset, each.member, each.sample_axis, msgspec.msgpack.encode(each.decoding)) for each in found
        ]
        return SourceFile.of(list(dict.fromkeys(each.item for each in found)), samples, read_as, self._form)

    def _as_served(self, shard: dict[str, Found], index: IndexBuilder) -> dict[str, Found]:
        """Return the datasets of a shard that can be served, each with its sample axis and its decoding."""
        shard = datasets.without_structures(shard, self.params.fields, index)
        fields = datasets.expand_groups(self.params.fields, list(shard))
        if fields is None:
            shard = datasets.without_coordinates(shard, index)
        shard = datasets.with_matlab_axes(shard, set(fields.values() if fields else shard), self.params.matlab_samples)
        if self.params.apply_attributes:
            shard |= {name: f._replace(decoding=f.attributes.decoding) for name, f in shard.items() if f.attributes}
        return shard

    def _field(self, new: str, name: str, shards: list[Found], unpacker: Unpacker, index: IndexBuilder) -> _Field:
        """Build the field called `new` from the dataset called `name` in each shard."""
        dtype, shape, ragged = shards[0].served
        if not dtype.hasobject:
            named_arrays.check_dtype(dtype, name, index)
        elif (ragged and len(shape) > 1) or ragged == "":
            raise ConfigError(
                f"{name} holds references or nested lists, which a batch cannot hold. Leave it out with `fields`."
            )
        _note_attributes(name, shards, self.params.apply_attributes, index)
        _check_enum(name, shards, index)
        parts = [(part_of(found, unpacker, index), stored.dtype_to_text(found.served.dtype)) for found in shards]
        index.add_to_fingerprint(new, name, parts[0][1], str(shape[1:]))
        # `apply_attributes` and `matlab_samples` enter the fingerprint only if they change what is served.
        if any(found.decoding or found.sample_axis != "stored" for found in shards):
            index.add_to_fingerprint(msgspec.msgpack.encode([(found.decoding, found.sample_axis) for found in shards]))
        return _Field(printable(new).split("/"), list(shape[1:]), ragged, parts)

    def _groups(self, item: Item, index: IndexBuilder) -> list[tuple[str, dict[str, Found]]]:
        """Return each group of a file that the `group` key matches, with its datasets by relative path."""
        with reading(item), open_file(item) as file:
            groups = [file]
            for pattern in filter(None, self.params.group.split("/")):
                inside = {name: group.get(name) for group in groups[:1] for name in group}
                groups = [
                    group[name]
                    for group in groups
                    for name in sorted(group, key=files.natural)
                    if fnmatch.fnmatchcase(name, pattern) and isinstance(group.get(name), h5py().Group)
                ]
                if not groups:
                    raise ConfigError(f"{item} has no group {self.params.group!r}. {suggest(pattern, inside)}")
            return [(f"{item} {g.name}".removesuffix(" /"), datasets.find(item, g, index)) for g in groups]

    def open_rows(self, index: Index) -> None:
        fields = msgspec.msgpack.decode(index.meta["fields"], type=list[_Field])
        self._fields = [(field, Stored(field.parts, field.row_shape)) for field in fields]
        self.ragged = ["/".join(field.path) for field in fields if field.items]
        self._names = ShardNames(index)

    def describe(self, id: int) -> str:
        return self._names.describe(int(self.first_rows(np.array([id]))[0]))

    def whereabouts(self, id: int) -> dict[str, Any]:
        return self._names.whereabouts(int(self.first_rows(np.array([id]))[0]))

    def gather_rows(self, rows: Ids, only: str | None = None) -> Any:
        columns = []
        for field, array in self._fields:
            column = array.gather(rows, bytes if field.items else _text)
            if field.items:
                column = Ragged([np.frombuffer(row, field.items) for row in column.rows], np.dtype(field.items))
            columns.append((field.path, column))
        return tree.nest(columns)


def _note_attributes(name: str, shards: list[Found], apply: bool | None, index: IndexBuilder) -> None:
    described = [found.attributes for found in shards if found.attributes]
    if not described or apply is False:
        return
    differ = any(found.attributes != described[0] for found in shards)
    if unapplied := next((each.unapplied for each in described if each.unapplied), ""):
        index.note(
            f"{name} has {unapplied}, which cannot be turned into NumPy's times. It is served in those units"
            + (", which may differ between its shards." if differ else ".")
        )
    if not apply and any(each.decoding for each in described):
        index.note(
            f"{name} is served as stored, without its attributes: {'; '.join(described[0].listed)}."
            + (" They differ between its shards, so equal numbers do not mean equal values." if differ else "")
            + " Set apply_attributes = true to apply them as xarray does, or false to keep the stored numbers."
        )
    elif any(each.decoding and each.decoding.time for each in described):
        index.note(f"{name} holds times, and is served as int64 nanoseconds since 1970.")


def _check_enum(name: str, shards: list[Found], index: IndexBuilder) -> None:
    """Check that an enum's numbers mean the same in every shard, since only the numbers are served."""
    meanings: dict[tuple[str, int], Item] = {}
    for found in shards:
        for label, number in (h5py().check_enum_dtype(found.stored.dtype) or {}).items():
            meanings.setdefault((str(label), int(number)), found.item)
    by_label: dict[str, tuple[str, int]] = {}
    by_number: dict[int, tuple[str, int]] = {}
    for pair, item in meanings.items():
        for other in (by_label.setdefault(pair[0], pair), by_number.setdefault(pair[1], pair)):
            if other != pair:
                raise ConfigError(
                    f"the enum {name} has {other[0]} = {other[1]} in {meanings[other]}, but {pair[0]} = {pair[1]} in "
                    f"{item}. Number it alike in every shard, or leave it out with `fields`."
                )
    if meanings:
        listed = some([f"{label} = {number}" for _, (label, number) in sorted(by_number.items())], 10)
        index.note(f"{name} is an enum, and is served as its numbers: {listed}.")


def _text(data: bytes) -> str | bytes:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data
