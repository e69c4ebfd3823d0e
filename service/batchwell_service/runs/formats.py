"""What a trainer may send to a run: lines of points, lines of entries, and pictures."""

import json
import re
import struct
from collections.abc import Callable
from typing import Annotated, Literal, TypeVar

import msgspec

from batchwell._wire.address import MAX_POSITION
from batchwell._wire.points import MAX_METRICS, MAX_RANGES, Point, check_name, check_point, place
from batchwell.errors import ConfigError, RequestError
from batchwell_workers.storage.text import decode_text

MAX_SIDE = 32_768
_PNG = struct.Struct(">16sII")

_T = TypeVar("_T")
_Count = Annotated[int, msgspec.Meta(ge=0, lt=MAX_POSITION)]
_Positive = Annotated[int, msgspec.Meta(ge=1, lt=MAX_POSITION)]
_Name = Annotated[str, msgspec.Meta(max_length=128)]


class LoaderRecord(msgspec.Struct, omit_defaults=True):
    """A loader as it was when a value was reported. `history` has its stream's periods."""

    stream: Annotated[str, msgspec.Meta(max_length=1024)]
    no_address: Literal["generator", "sampler", "read_ahead"] | None = None
    batch_size: _Positive | None = None
    world_size: _Positive = 1
    seed: _Name = "0"  # as text, since JavaScript's numbers cannot hold every seed
    shuffle: bool = True
    last: Literal["keep", "pad", "drop"] = "keep"
    history: list[tuple[_Count, _Count, _Name, _Positive]] = []
    changes: list[tuple[_Count, _Count, _Name]] = []  # the epoch, offset and kind of each


class Entry(msgspec.Struct, omit_defaults=True):
    """The values of one `log` call. Unknown keys are ignored, so that a later client may add some."""

    reporter: _Name = ""
    number: _Count | None = None  # rises with each entry of a reporter, so that one that is sent twice counts once
    values: Annotated[dict[str, int | float | Literal["nan", "inf", "-inf"]], msgspec.Meta(max_length=MAX_METRICS)] = {}
    step: _Count | None = None
    epoch: _Count | None = None
    count: _Count = 0  # the batches that the loader has yielded since these metrics' last values
    batches: Annotated[list[tuple[_Count, _Count, _Count, _Positive]], msgspec.Meta(max_length=MAX_RANGES)] = []
    loader: LoaderRecord | None = None
    loader_in: _Count | None = None  # the number of this reporter's entry that has the `loader`
    named_loader: bool = False  # whether the call named the loader, rather than taking the reporter's
    # The service sets the rest.
    reload: float | None = None
    covers: tuple[int, int] = (0, 0)  # the bytes of metrics.jsonl that hold the finite values

    def points(self) -> list[Point]:
        """Return the finite values, as metrics.jsonl holds them."""
        where = place(self.step, self.epoch)
        return [{"metric": name, "value": v, **where} for name, v in self.values.items() if not isinstance(v, str)]


decode_entry = msgspec.json.Decoder(Entry).decode


def encode_entry(entry: Entry, start: int, end: int) -> bytes:
    entry.covers = (start, end)
    return msgspec.json.encode(entry) + b"\n"


def parse_lines(body: bytes) -> list[Point]:
    return _parse(body, lambda line: check_point(json.loads(line)), '{"metric": "loss", "value": 0.5, "step": 1}')


def parse_entries(body: bytes) -> list[Entry]:
    return _parse(body, _check_entry, '{"values": {"loss": "nan"}, "step": 1}')


def _check_entry(line: str) -> Entry:
    try:
        entry = decode_entry(line)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{error!s:.200}.") from None
    if not entry.values or entry.reload is not None:
        raise ConfigError("an entry must have `values`, and no `reload`.")
    for name, value in entry.values.items():
        check_name("metric", name)
        if isinstance(value, int) and abs(value) >= 1e308:
            raise ConfigError(f"the value of {name!r} is too large for a float.")
    starts = [period[:2] for period in entry.loader.history] if entry.loader else []
    if starts and (starts[0] != (0, 0) or starts != sorted(starts)):
        raise ConfigError("a loader's `history` must start at epoch 0, offset 0, and rise.")
    return entry


def _parse(body: bytes, parse_line: Callable[[str], _T], example: str) -> list[_T]:
    found = []
    try:
        text = decode_text(body)
    except UnicodeDecodeError as error:
        number = body.count(b"\n", 0, error.start) + 1
        raise RequestError(f"line {number}: it is not UTF-8. Nothing of this request was stored.") from None
    for number, line in enumerate(re.split(r"\r*\n|\r", text), 1):
        try:
            found += [parse_line(line)] if line.strip() else []
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            reason = error if isinstance(error, ConfigError) else f"{line!r:.80} is not one JSON object."
            raise RequestError(f"line {number}: {reason} Nothing of this request was stored.") from None
    if not found:
        raise RequestError(f"the request is empty. Send lines such as {example}.")
    return found


def check_picture(png: bytes) -> None:
    start, *sides = _PNG.unpack(png[: _PNG.size].ljust(_PNG.size))
    if start != b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" or not png.endswith(b"IEND\xaeB`\x82") or max(sides) > MAX_SIDE:
        raise RequestError(f"a picture must be a whole PNG of at most {MAX_SIDE} pixels a side.")
