"""The files of a table with their surveys, and what is decided about their columns."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import TypeVar

import msgspec

from batchwell.errors import ConfigError, printable, suggest
from batchwell_workers.formats.tables.params import MAX_COLUMNS, TableParams
from batchwell_workers.formats.tables.survey import Survey
from batchwell_workers.sources.named_arrays import named_fields
from batchwell_workers.storage.folders import Item
from batchwell_workers.usercode.context import Needed

D = TypeVar("D", bound=msgspec.Struct)


class Columns:
    """The argument of `Reader.unify`, which records its decisions here."""

    def __init__(
        self, items: Sequence[Item], surveys: Sequence[Survey], params: TableParams, needed: Needed | None
    ) -> None:
        self.items, self._surveys, self.params, self._needed = items, surveys, params, needed
        self.notes = dict.fromkeys(note for survey in surveys for note in survey.notes)
        self.unread: list[str] = []
        self.is_corrected = False  # whether release 0.1.0 gave other values in the same fields
        self.classes: dict[str, list[str]] = {}  # by column
        self.shapes: dict[str, list[int]] = {}  # of the columns whose rows are stored flat
        self.size = 0  # of the values without compression, if the format states it
        self.is_mapped = False  # whether the rows can be read where they lie

    def note(self, text: str) -> None:
        self.notes[text] = None

    def details(self, kind: type[D]) -> Iterator[tuple[Item, D]]:
        decoder = msgspec.msgpack.Decoder(kind)
        return ((item, decoder.decode(survey.details)) for item, survey in zip(self.items, self._surveys, strict=True))

    def wanted(self, names: list[str]) -> list[str]:
        """Check the keys that name columns, and return the columns to read."""
        where = str(self.items[0])
        if len(names) > MAX_COLUMNS:
            raise ConfigError(f"{where} has {len(names)} columns; the limit is {MAX_COLUMNS}.")
        if unknown := [name for name in self.params.types if name not in names]:
            raise ConfigError(f"types names {unknown[0]!r}, which {where} lacks. {suggest(unknown[0], names)}")
        fields, counts = named_fields(self.params.fields, names, where), Counter(names)
        if twice := [name for name in fields.values() if counts[name] > 1]:
            raise ConfigError(
                f"{where} has two columns named {twice[0]!r}. Rename one, or leave both out with `fields`."
            )
        # If a field that an op needs is missing, all are read, so that the op's error can list them.
        if self._needed and all(_holders(fields, [name]) for name in self._needed.required):
            kept = _holders(fields, [*self._needed.required, *self._needed.optional])
            self.unread = [printable(field) for field in fields if field not in kept]
            fields = {field: fields[field] for field in kept}
        return list(dict.fromkeys(fields.values()))

    def check_same(self, first: Sequence[str], item: Item, names: Sequence[str], wanted: Sequence[str]) -> None:
        """Refuse a file whose columns, `names`, differ from those of the first file."""
        is_chosen = self.params.fields or self.unread
        odd = set(wanted) - set(names) if is_chosen else set(first) ^ set(names)
        if odd or any(count > 1 and name in wanted for name, count in Counter(names).items()):
            raise ConfigError(
                f"{self.items[0]} and {item} differ in their columns{f': only one has {min(odd)!r}' if odd else ''}. "
                "Serve them apart, or name the columns that they share in `fields`."
            )


def _holders(fields: Collection[str], names: Collection[str]) -> list[str]:
    """Return the top-level fields that are, or that hold, one of the fields `names`."""
    return [field for field in fields if any(f"{name}/".startswith(f"{field}/") for name in names)]
