"""The members of all shards, grouped into samples and put into the index."""

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, printable, some
from batchwell_workers.formats.shards import members
from batchwell_workers.formats.shards.shard import Contents
from batchwell_workers.sources.named_arrays import Fields, named_fields
from batchwell_workers.storage.folders import Item
from batchwell_workers.storage.index import IndexBuilder

MAX_FIELDS = 256
KEY = "__key__"
SHARD, EXTENSION, START, SIZE = range(4)  # columns of a member's location; SHARD is -1 for a missing member


class Grouping:
    def __init__(self) -> None:
        self._keys: list[bytes] = []
        self._numbers: dict[str, int] = {}  # a number for each extension
        self._parts: list[Array] = []  # a row for each member: its key's number, and then its location

    def add(self, contents: Contents, at: int) -> None:
        names = [name.decode("utf-8", "backslashreplace") for name in contents.extensions]
        numbers = np.array([self._numbers.setdefault(name, len(self._numbers)) for name in names], np.int64)
        key, extension, start, size = contents.members.T
        self._parts.append(np.stack([key + len(self._keys), np.full_like(key, at), numbers[extension], start, size], 1))
        self._keys += contents.keys

    def save(self, fields: Fields, items: list[Item], index: IndexBuilder) -> int:
        found, extensions = np.concatenate(self._parts), list(self._numbers)
        self._parts.clear()
        if not len(found):
            raise ConfigError(f"{items[0]} holds no files.")
        counts = np.bincount(found[:, 1 + EXTENSION])
        chosen = self._choose(fields, dict(zip(extensions, counts.tolist(), strict=True)), str(items[0]), index)
        index.scan_result.meta["key"] = next((name for name, kinds in chosen.items() if kinds == [KEY]), None)
        chosen.pop(index.scan_result.meta["key"], None)
        if not 0 < len(chosen) <= MAX_FIELDS:
            dots = _advice_on_dots(list(chosen))
            raise ConfigError(f"a sample would have {len(chosen)} members; it must be from 1 to {MAX_FIELDS}.{dots}")
        places = np.zeros((len(self._keys), len(chosen), 4), np.int64)
        places[..., SHARD] = -1
        for at, kinds in enumerate(chosen.values()):
            for kind in reversed(kinds):  # so that the first extension listed wins
                rows = found[found[:, 1 + EXTENSION] == self._numbers.get(kind, -1)]
                places[rows[:, 0], at] = rows[:, 1:]
        self._join_halves(places, index)
        held = places[..., SHARD] >= 0
        kept = np.flatnonzero(held.any(1))
        if (broken := kept[~held[kept].all(1)]).size:
            field, where = list(chosen)[int(held[broken[0]].argmin())], items[places[broken[0], :, SHARD].max()]
            key = self._keys[broken[0]].decode(errors="replace")
            lack = f"{len(broken)} of {len(kept)} samples lack a member: {key!r} in {where} has no {field}"
            if fields is None:
                raise ConfigError(
                    f'{lack}. Name what to serve in `fields`, as in {{ image = "jpg;png", label = "cls" }}; a sample '
                    'that then lacks one is a bad sample, which on_error = "skip" passes over.'
                    + _advice_on_dots(list(chosen))
                )
            index.note(f"{lack}. They are bad samples.")
        index.scan_result.meta |= {"fields": [printable(name) for name in chosen], "extensions": extensions}
        index.add("places", places[kept] if len(kept) < len(places) else places)
        index.add_texts("keys", [self._keys[key] for key in kept.tolist()])
        return len(kept)

    def _choose(self, fields: Fields, counts: dict[str, int], where: str, index: IndexBuilder) -> dict[str, list[str]]:
        """Return the extensions of each field. A sample needs a member with any one of them."""
        if fields is None:
            # Rare extensions, such as a README's, are not fields. Images are kept even if they are rare.
            most = max(counts.values())
            fields = [
                name
                for name, count in counts.items()
                if name and (count * 2 > most or members.kind_of(name) == "image")
            ]
            if rare := [f"{count} .{name}" for name, count in counts.items() if name not in fields]:
                index.note(f"left out members that few samples have: {some(rare, 5)}.")
        named = fields if isinstance(fields, dict) else {name: name for name in fields}
        chosen = {name: kinds.lower().split(";") for name, kinds in named.items()}
        for kinds in chosen.values():
            if not any(kind in counts or kind == KEY for kind in kinds):
                named_fields(kinds, counts, where)
            if members.kind_of(kinds[0]) in members.PICKLES:
                index.note(f"the .{kinds[0]} members are served as bytes: unpickling them could run code.")
        return chosen

    def _join_halves(self, places: Array, index: IndexBuilder) -> None:
        """Join samples that a shard boundary has cut in two. Otherwise the same key in two shards is two samples."""
        held = places[..., SHARD] >= 0
        keys = np.flatnonzero(held.any(1))
        ends = np.flatnonzero(np.diff(places[keys, :, SHARD].max(1)))
        for last, first in zip(keys[ends].tolist(), keys[ends + 1].tolist(), strict=True):
            if self._keys[last] == self._keys[first] and not (held[last] & held[first]).any():
                places[first, held[last]], places[last, :, SHARD] = places[last, held[last]], -1
                held[first] |= held[last]
                index.note("samples that a shard's end has cut in two are joined.")


def _advice_on_dots(extensions: list[str]) -> str:
    """Return advice for shards whose sample names contain dots, which turns part of each name into a field."""
    dotted = [extension for extension in extensions if "." in extension.removesuffix(".gz")]
    if len(dotted) < 2:
        return ""
    return (
        f" A sample's key ends at the first dot of a member's name, so these are taken as extensions: {some(dotted)}. "
        "If those dots belong to the samples' names, pack the shards again with another character in their place."
    )
