"""The members of all shards, grouped into samples and put into the index."""

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, printable, some
from batchwell_workers.formats.shards import members
from batchwell_workers.formats.shards.shard import Contents
from batchwell_workers.sources.stored import Fields, named_fields
from batchwell_workers.storage.folders import Item
from batchwell_workers.storage.index import IndexBuilder

MAX_FIELDS = 256
KEY = "__key__"
SHARD, EXTENSION, START, SIZE = range(4)  # of a place; the shard is -1 where a sample lacks the member


class Grouping:
    def __init__(self) -> None:
        self._keys: list[bytes] = []
        self._numbers: dict[str, int] = {}  # of the extensions
        self._parts: list[Array] = []  # a member's key, and then its place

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
            for kind in reversed(kinds):  # so that the first wins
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
        """Each field's extensions, of which a sample needs one."""
        if fields is None:
            # Beside the samples lie a README and the like. A rare kind of image is no such thing.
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
        """One key in two shards is two samples, unless a shard's end has cut one in two."""
        held = places[..., SHARD] >= 0
        keys = np.flatnonzero(held.any(1))
        ends = np.flatnonzero(np.diff(places[keys, :, SHARD].max(1)))
        for last, first in zip(keys[ends].tolist(), keys[ends + 1].tolist(), strict=True):
            if self._keys[last] == self._keys[first] and not (held[last] & held[first]).any():
                places[first, held[last]], places[last, :, SHARD] = places[last, held[last]], -1
                held[first] |= held[last]
                index.note("samples that a shard's end has cut in two are joined.")


def _advice_on_dots(extensions: list[str]) -> str:
    """For shards whose samples have dots in their names, which makes a field of each name."""
    dotted = [extension for extension in extensions if "." in extension.removesuffix(".gz")]
    if len(dotted) < 2:
        return ""
    return (
        f" A sample's key ends at the first dot of a member's name, so these are taken as extensions: {some(dotted)}. "
        "If those dots belong to the samples' names, pack the shards again with another character in their place."
    )
