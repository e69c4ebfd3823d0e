"""The keys of a `table` source."""

from typing import Annotated, Literal

import msgspec

from batchwell.errors import ConfigError
from batchwell_workers.formats.audio.reader import Channels, Rate, check_audio_keys
from batchwell_workers.formats.images.reader import Decode, Orientation
from batchwell_workers.sources.rows import RowParams
from batchwell_workers.storage.text import check_encoding

MAX_COLUMNS = 16_384
DELIMITED_KEYS = ("separator", "decimal", "header", "skip_rows", "subheader", "footer", "quotes", "escape", "missing")

Character = Annotated[str, msgspec.Meta(min_length=1, max_length=1)]
Rows = Annotated[int, msgspec.Meta(ge=0, le=10_000)]


class TableParams(RowParams, frozen=True, kw_only=True):
    images: list[str] | None = None
    audio: list[str] | None = None
    rate: Rate | None = None
    channels: Channels = 1
    root: str | None = None
    decode: Decode = None
    orientation: Orientation = None
    types: dict[str, Literal["text", "number", "json", "fields"]] = {}  # noqa: RUF012 (msgspec copies it)
    encoding: str | None = None
    records: str | bool | None = None
    separator: Character | None = None
    decimal: Literal[".", ","] | None = None
    header: bool | list[str] | None = None
    skip_rows: Rows | None = None
    subheader: Rows | None = None
    footer: Rows | None = None
    quotes: bool | None = None
    escape: Character | None = None
    missing: list[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.records is True:
            raise ConfigError('records is true; name the array that holds the samples, as in records = "data".')
        if {self.separator, self.escape} & {'"', "\n", "\r"} or (self.escape and self.escape == self.separator):
            raise ConfigError("separator and escape must differ from each other, from a quote and from a line's end.")
        if self.audio and self.window:
            raise ConfigError("clips differ in length, so they make no window. Remove audio or window.")
        check_audio_keys(self, self.audio)
        check_encoding(self.encoding)
