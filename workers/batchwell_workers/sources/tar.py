"""The `tar` source, which serves WebDataset shards. They are indexed once, so samples can be read in any order."""

import contextlib
import gzip
import itertools
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from hashlib import blake2b
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from batchwell.errors import ConfigError, counted, suggest
from batchwell_workers.formats.audio.encoded import Encoded
from batchwell_workers.formats.audio.reader import (
    INSPECTED_CLIPS,
    AudioReader,
    Channels,
    Rate,
    check_audio_keys,
    choose_rate,
)
from batchwell_workers.formats.images import decode, reader
from batchwell_workers.formats.images.hints import Hint
from batchwell_workers.formats.images.reader import Decode, ImageReader, Orientation
from batchwell_workers.formats.shards import members, shard
from batchwell_workers.formats.shards.grouping import EXTENSION, SHARD, SIZE, START, Grouping
from batchwell_workers.formats.shards.shard import Contents
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.rng import Draws
from batchwell_workers.sources.base import UNREAD, Source, placeholder, runs_by
from batchwell_workers.sources.named_arrays import Fields
from batchwell_workers.storage import chunks, compressed, files, layout, listing
from batchwell_workers.storage.cache_folder import NoRoom
from batchwell_workers.storage.folders import Item, LocalFolder, Span
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.storage.listed import Listed
from batchwell_workers.storage.passes import SourceFile
from batchwell_workers.storage.unpack import Unpacker

_SLACK = 16 << 10  # members at most this many bytes apart are fetched in one read
# The ways to read a shard: as it lies, from an unpacked copy in the cache, or by inflating parts of it.
_PLAIN, _UNPACKED, _GZIP = range(3)


class TarParams(listing.Located, frozen=True, kw_only=True):
    fields: Fields = None
    decode: Decode = None
    orientation: Orientation = None
    audio: list[str] | None = None
    rate: Rate | None = None
    channels: Channels = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        check_audio_keys(self, self.audio)


class TarSource(Source[TarParams]):
    Params = TarParams

    def scan(self, index: IndexBuilder) -> int:
        items = listing.find(self.params, self.context, index, layout.TAR_SUFFIXES, remote=True)
        listing.add_to_fingerprint(index, items)
        unpacker, indexer = Unpacker(index, self.params.unpack), Unpacker(index, None)
        found, ways, copies, size, reason = Grouping(), [], [], 0, None
        for at, item in enumerate(items):
            progress = partial(_report, index, items, at)
            way, copy = _PLAIN, item
            if codec := compressed.codec_of(item):
                try:
                    copy = unpacker.unpacked([item], "", None, partial(shard.blocks, item, progress)).item
                    way = _UNPACKED
                except NoRoom as error:
                    if codec is not gzip:
                        raise ConfigError(f"{item} must be unpacked to be read by sample, but {error}.") from None
                    way, reason = _GZIP, error
            contents = _contents(item, indexer, progress)
            found.add(contents, at)
            ways.append(way)
            copies.append(copy)
            size += contents.size if way == _GZIP else 0
        if reason:
            index.note(chunks.cost_warning("gzipped data", reason, chunks.chunk_size(size)))
        Listed.save_items(items, index)
        Listed.save_items(copies, index, "copies/", LocalFolder(Path("/")))
        index.add("ways", np.array(ways), in_fingerprint=False)
        index.scan_result.meta["chunk"] = chunks.chunk_size(size)
        count = found.save(self.params.fields, items, index)
        self.open(index.opened())
        self._scan_audio(count, index)
        index.scan_result.uneven_image = self._uneven_image(count)
        for at, field in enumerate(self._fields):
            if images := self._images_to_inspect(at, count):
                self._images.inspect(field, self._members(images), index)
        return count

    def _scan_audio(self, count: int, index: IndexBuilder) -> None:
        named = self.params.audio or []
        if unknown := [name for name in named if name not in self._fields]:
            raise ConfigError(f"audio names {unknown[0]!r}, which is no field. {suggest(unknown[0], self._fields)}")
        for field, kind in zip(self._fields, self._places[0, :, EXTENSION], strict=True):
            if f".{members.kind_of(self._extensions[kind])}" in layout.AUDIO_SUFFIXES and field not in named:
                index.note(f'{field!r} is audio, and is served as it is stored. To decode it, set audio = ["{field}"].')
        if named:
            choose_rate(self.params, self._clips_to_inspect(count, named), index)

    def _clips_to_inspect(self, count: int, fields: list[str]) -> Iterator[tuple[str, Encoded]]:
        for id, field in itertools.product(files.evenly(count, INSPECTED_CLIPS), fields):
            with contextlib.suppress(ValueError, zlib.error):  # the error is reported when a batch needs the member
                yield self.locate(id), self._clip(id, field)

    def _clip(self, id: int, field: str) -> Encoded:
        """Return a member of audio for a look at its header."""
        at, kind, start, size = self._places[id, self._fields.index(field)].tolist()
        is_plain = at >= 0 and self._ways[at] != _GZIP and not self._extensions[kind].endswith(".gz")
        if is_plain and isinstance((span := self._span(at, start, size)).item.folder, LocalFolder):
            return Encoded.at(span, is_needed_whole=False)
        return Encoded.of(members.unpacked(*self._members_of(id)[field]))

    def _images_to_inspect(self, field: int, count: int) -> list[list[int]]:
        places = self._places[reader.inspected(count), field].tolist()
        images = [p for p in places if p[SHARD] >= 0 and members.kind_of(self._extensions[p[EXTENSION]]) == "image"]
        return [images[at] for at in reader.within_limits([place[SIZE] for place in images])]

    def _members(self, places: list[list[int]]) -> Iterator[bytes]:
        plain = (place for place in places if self._ways[place[SHARD]] == _PLAIN)
        self._shards.folder.expect(Span(self._shards[at], start, size) for at, _, start, size in plain)
        for at, kind, start, size in places:
            with contextlib.suppress(ValueError, zlib.error):  # the error is reported when a batch needs the member
                yield members.unpacked(self._extensions[kind], self._read(at, start, size))

    def _uneven_image(self, count: int) -> str | None:
        images = [
            at
            for at, kind in enumerate(self._places[0, :, EXTENSION])
            if members.kind_of(self._extensions[kind]) == "image"
        ]
        if len(images) != 1:
            return None
        places = [self._places[id, images[0]].tolist() for id in files.evenly(count, 16)]
        places = [place for place in places if place[SHARD] >= 0 and place[SIZE] <= decode.MAX_FILE]
        sizes = {decode.image_size(self._read(at, start, size)) for at, _, start, size in places}
        return self._fields[images[0]] if len(sizes - {None}) > 1 else None

    def open(self, index: Index) -> None:
        self._shards, self._copies = Listed(index, self.params), Listed(index, self.params, "copies/")
        self._places, self._keys, self._ways = index["places"], index.texts("keys"), index["ways"]
        self._fields: list[str] = index.meta["fields"]
        self.costly, self.decoded = True, self._fields
        self._extensions: list[str] = index.meta["extensions"]
        self._key_field, self._chunk = index.meta["key"], index.meta["chunk"]
        self._images = ImageReader(self.params, self.context, self._fields, index)
        self._audio = AudioReader(self.params, index) if index.audio_rate else None
        self.ragged = self.params.audio or []
        self._inflated: dict[int, chunks.Inflated] = {}

    def types(self) -> dict[str, str]:
        return dict.fromkeys(self._fields, "a member")

    def files(self) -> list[SourceFile]:
        """Return a run for each shard, and one for each sample whose members lie in two."""
        shards = self._places[:, :, SHARD]
        spans = np.stack([np.where(shards < 0, len(self._shards), shards).min(1), shards.max(1)], 1)
        edges = [0, *(np.flatnonzero((spans[1:] != spans[:-1]).any(1)) + 1).tolist(), len(spans)]
        found = []
        for first, end in itertools.pairwise(edges):
            items = [self._shards[at] for at in range(spans[first, 0], spans[first, 1] + 1)]
            places = blake2b(self._places[first:end, :, [START, SIZE]].tobytes()).digest()
            facts = self._fields, self._key_field, places, self._audio and self._audio.version
            found.append(SourceFile.of(items, end - first, *facts))
        return found

    def _stretches(self, id: int) -> list[list[int]]:
        """Return the shard, start and size of each read that a sample needs. Adjacent members need only one read."""
        stretches: list[list[int]] = []
        for at, start, size in sorted(self._places[id][:, [SHARD, START, SIZE]].tolist()):
            if size > decode.MAX_FILE:
                raise ValueError(f"a member has {size} bytes; the limit is {decode.MAX_FILE}")
            if stretches and (last := stretches[-1])[0] == at and start - last[1] - last[2] <= _SLACK:
                last[2] = max(last[2], start + size - last[1])
            elif at >= 0:
                stretches.append([at, start, size])
        return stretches

    def expect(self, ids: list[int]) -> None:
        wanted = (id for id in ids if self._places[id, :, SIZE].max() <= decode.MAX_FILE)
        stretches = (stretch for id in wanted for stretch in self._stretches(id) if self._ways[stretch[0]] == _PLAIN)
        self._shards.folder.expect(Span(self._shards[at], start, size) for at, start, size in stretches)

    def _span(self, at: int, start: int, size: int) -> Span:
        return Span((self._copies if self._ways[at] == _UNPACKED else self._shards)[at], start, size)

    def _read(self, at: int, start: int, size: int) -> bytes:
        if self._ways[at] != _GZIP:
            return self._span(at, start, size).read()
        if at not in self._inflated:
            self._inflated[at] = chunks.Inflated(self._shards[at].whole(), chunks.GZIP, self._chunk)
        return self._inflated[at].read(start, size)

    def _members_of(self, id: int) -> dict[str, tuple[str, bytes]]:
        """Return the extension and the bytes of each of a sample's members, by field."""
        stretches = [(at, start, self._read(at, start, size)) for at, start, size in self._stretches(id)]
        found = {}
        for field, (at, kind, start, size) in zip(self._fields, self._places[id].tolist(), strict=True):
            if at < 0:
                raise ValueError(f"it has no member for the field {field!r}")
            _, first, data = next(part for part in reversed(stretches) if part[0] == at and part[1] <= start)
            found[field] = self._extensions[kind], data[start - first : start - first + size]
        return found

    def _decode(self, id: int, field: str, extension: str, member: bytes, hint: Hint | None) -> Any:
        try:
            if self._audio and field in self.ragged:
                return self._audio.read(Encoded.of(members.unpacked(extension, member)))
            read_image = partial(self._images.read, field, hint=hint if field == "image" else None)
            return members.decode(extension, member, read_image)
        except ConfigError:
            raise
        except Exception as error:
            raise ValueError(f"the member {self._key(id)}.{extension} cannot be decoded: {error}") from None

    def read(self, id: int, draws: Draws, hint: Hint | None) -> Any:
        found, annotated = self._members_of(id), self.context.annotated
        sample: dict[str, Any] = {self._key_field: self._key(id)} if self._key_field else {}
        sample |= {field: self._decode(id, field, *member, hint) for field, member in found.items()}
        if annotated in found and members.kind_of(found[annotated][0]) == "image":
            self._images.check_masks(found[annotated][1], reader.picture_size(sample[annotated]), sample)
        return sample

    def skim(self, id: int, field: str) -> Any:
        name = field.partition("/")[0]
        if name not in self._fields or (self._places[id, :, SHARD] < 0).any():
            return UNREAD
        if self._audio and name in self.ragged:
            return {name: placeholder(self._audio.length(self._clip(id, name)))}
        extension, member = self._members_of(id)[name]
        size = self._images.size_of(name, member) if members.kind_of(extension) == "image" else None
        return {name: placeholder(*size, 3) if size else self._decode(id, name, extension, member, None)}

    def _key(self, id: int) -> str:
        return self._keys[id].decode("utf-8", "backslashreplace")

    def _shard_name(self, id: int) -> str:
        return self._shards.name(int(self._places[id, :, SHARD].max())).partition("?")[0]

    def locate(self, id: int) -> str:
        return f"{self._shard_name(id)}: {self._key(id)}"

    def whereabouts(self, id: int) -> dict[str, Any]:
        return {"file": self._shard_name(id), "key": self._key(id)}

    def named_runs(self, samples: int) -> Iterator[tuple[str, range]]:
        return runs_by(self._shard_name, samples)

    def labels(self, ids: Ids, field: str) -> list[Any]:
        field = field or next((name for name in ("label", "cls") if name in self._fields), "")
        if field not in self._fields:
            raise ConfigError(f'name the field to balance by, as in "balanced:{self._fields[-1]}".')
        labels = []
        for id, (at, kind, start, size) in zip(ids, self._places[ids, self._fields.index(field)].tolist(), strict=True):
            try:
                labels.append(members.decode(self._extensions[kind], self._read(at, start, size)) if at >= 0 else None)
            except (ValueError, zlib.error, zipfile.BadZipFile) as error:
                raise ConfigError(f"the {field} of {self.locate(id)} cannot be decoded: {error}") from None
        return labels


def _report(index: IndexBuilder, items: list[Item], at: int, done: int) -> None:
    percent = min(done * 100 // items[at].stamp.size, 99)
    index.progress(f"indexing {counted(len(items), 'shard')}", at * 100 + percent, len(items) * 100)


def _contents(item: Item, indexer: Unpacker, progress: Callable[[int], None]) -> Contents:
    kept = indexer.kept([item], "index", lambda: msgspec.msgpack.encode(shard.list_contents(item, progress)))
    return msgspec.msgpack.decode(kept, type=Contents)
