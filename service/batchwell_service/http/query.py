"""Parses query parameters. A parameter that is unknown, malformed or out of range makes the request a 400."""

import contextlib
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from batchwell._wire.address import MAX_POSITION, Address, Position, Series, check_choice, whole_number
from batchwell._wire.compression import CODEC
from batchwell._wire.history import show
from batchwell.errors import ConfigError, RequestError, StreamChanged, no_address, suggest
from batchwell_service.streams.generator_feed import GeneratorFeed
from batchwell_service.streams.served_stream import ServedStream
from batchwell_service.streams.subscription import AddressRange
from batchwell_workers.protocol.view import MAX_VIEW_ROWS, PARTS, ViewRequest

MAX_CREDIT = 1_000_000

ADDRESS = ("batch_size", "rank", "world_size", "seed", "shuffle", "last", "fingerprint", "compress")
POSITION = ("epoch", "offset")
VIEW = ("part", "row", "rows", "field", "start")
START_AND_STOP = (*POSITION, "start_step", "steps", "epochs")

_FLAGS = {"true": True, "1": True, "false": False, "0": False}


def int_or_text(text: str) -> int | str:
    """Return the whole number that `text` spells, or else `text` itself, which a later check can then show."""
    return int(text) if re.fullmatch(r"-?[0-9]{1,24}", text) else text


def to_number(name: str, text: str, high: int = MAX_POSITION - 1) -> int:
    return whole_number(name, int_or_text(text), 0, high)


class Query:
    """A request's query parameters. The methods raise ConfigError, which `as_bad_request` turns into a 400."""

    def __init__(self, items: Iterable[tuple[str, str]], known: Collection[str]) -> None:
        self._values: dict[str, str] = {}
        for name, value in items:
            if name not in known:
                raise ConfigError(f"the parameter {name!r:.80} is unknown here. {suggest(name[:80], known)}")
            if self._values.setdefault(name, value) != value:
                raise ConfigError(f"the parameter {name!r} is given twice, with different values.")

    def number(self, name: str, high: int = MAX_POSITION - 1) -> int | None:
        return to_number(name, self._values[name], high) if name in self._values else None

    def flag(self, name: str) -> bool | None:
        text = self._values.get(name)
        if text is not None and text.lower() not in _FLAGS:
            raise ConfigError(f"{name} is {text!r:.80}; it must be true or false.")
        return None if text is None else _FLAGS[text.lower()]

    def one_of(self, name: str, values: Collection[str]) -> str | None:
        text = self._values.get(name)
        if text is not None and text not in values:
            raise ConfigError(f"{name} is {text!r:.80}; it must be one of: {', '.join(values)}.")
        return text

    def frames(self) -> str:
        """Return the requested frame format: the compression codec, or "frame" for uncompressed frames."""
        return self.one_of("compress", [CODEC]) or "frame"

    def view(self) -> ViewRequest:
        """Return what a request with `format=view` asks for."""
        text, field, rows = self.one_of("part", PARTS), self._values.get("field"), self.number("rows")
        part = next((part for part in PARTS if part == text), PARTS[0])
        if (field is None) != (part in ("rows", "row")):
            raise ConfigError(f"part={part} {'needs a' if field is None else 'takes no'} field.")
        if rows is not None and part != "rows":
            raise ConfigError(f"rows is for part=rows, not for part={part}.")
        rows = whole_number("rows", MAX_VIEW_ROWS if rows is None else rows, 1, MAX_VIEW_ROWS)
        return ViewRequest(part, self.number("row") or 0, rows, field, self.number("start") or 0)

    def _choices(self, stream: ServedStream) -> dict[str, Any]:
        expected = self._values.get("fingerprint", stream.plan.fingerprint)
        if all(period.fingerprint != expected for period in stream.history.periods):
            raise StreamChanged(
                f"stream {stream.name!r} has fingerprint {stream.plan.fingerprint}, not {expected!r:.80}: its data, "
                "code or definition has changed. Serve the original, or start a new loader."
            )
        choices: dict[str, Any] = {"shuffle": self.flag("shuffle"), "last": self._values.get("last")}
        for name in ("batch_size", "rank", "world_size", "seed"):
            text = self._values.get(name)
            choices[name] = text and int_or_text(text)
        return {name: check_choice(name, value) for name, value in choices.items() if value is not None}

    def series(self, stream: ServedStream) -> Series:
        choices = self._choices(stream)
        if "rank" not in choices and choices.get("world_size", 1) != 1:
            raise ConfigError("world_size is given without rank, so all ranks would get the same batches. Add rank.")
        return stream.series(choices)

    def series_for_ids(self, stream: ServedStream) -> Series:
        """Return the seed and the rank for given ids. The world size only labels the trainer, so it may be left out."""
        choices = self._choices(stream)
        return stream.series({"world_size": choices.get("rank", 0) + 1, **choices, "last": "keep"})

    def generator_steps(self, feed: GeneratorFeed) -> int | None:
        """Check the parameters for a generator stream, and return the number of steps to send, or None for all.

        Each batch goes to only one subscriber, so the stream is not split by rank. A generator has one epoch.
        """
        choices, steps = self._choices(feed.stream), self.number("steps")
        if any(self.number(name) for name in (*POSITION, "start_step")):
            raise no_address(feed.stream.name, "start at a position")
        if choices.get("seed", feed.stream.plan.spec.seed) != feed.stream.plan.spec.seed:
            raise ConfigError("a generator runs once for all its subscribers, so its seed is set in the config alone.")
        feed.check_shape(choices.get("batch_size"), choices.get("last"))
        return 0 if self.number("epochs") == 0 else steps

    def address(self, stream: ServedStream, step: int | None, follows_changes: bool) -> Address:
        """Return the address of `step` if it is given, or else that of the epoch and offset parameters."""
        series, epoch, offset = self.series(stream), self.number("epoch"), self.number("offset")
        if step is not None and (epoch, offset) != (None, None):
            raise ConfigError("start_step contradicts epoch and offset. Give one or the other.")
        history, position = stream.history, Position(epoch or 0, offset or 0)
        address = history.address(series, position) if step is None else history.address_of(series, step)
        self.check_fingerprint(stream, address, follows_changes)
        address.series.check_position(address.position)
        return address

    def check_fingerprint(self, stream: ServedStream, address: Address, follows_changes: bool) -> None:
        """Raise StreamChanged if the client expects another fingerprint than the one just before the address."""
        history = stream.history
        if (expected := self._values.get("fingerprint")) not in (None, history.before(address.position)):
            assert expected
            stream.check_unchanged(address, self.only(follows_changes))
            raise StreamChanged(
                f"stream {stream.name!r} has fingerprint {history.before(address.position)} before "
                f"{show(address.position)}, not {expected}: {history.explain(expected, address.position)}."
            )

    def only(self, follows_changes: bool) -> str | None:
        """Return the fingerprint that every batch must have, if the client sends one and cannot follow a change."""
        return None if follows_changes else self._values.get("fingerprint")

    def address_range(self, stream: ServedStream, follows_changes: bool) -> AddressRange:
        start = self.address(stream, self.number("start_step"), follows_changes)
        steps, epochs = self.number("steps"), self.number("epochs")
        if steps is not None and epochs is not None:
            raise ConfigError("steps contradicts epochs. Give one or the other.")
        return AddressRange(*start, steps, epochs, self.only(follows_changes))


@contextlib.contextmanager
def as_bad_request() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise RequestError(str(error)) from None
