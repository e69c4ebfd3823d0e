"""The keys of an `audio` source."""

from batchwell_workers.formats.audio.reader import Channels, Rate
from batchwell_workers.sources.class_folders import Classes, check_classes
from batchwell_workers.storage import listing
from batchwell_workers.storage.text import check_encoding


class AudioParams(listing.Located, frozen=True, kw_only=True):
    rate: Rate | None = None
    channels: Channels = 1
    classes: Classes = True
    encoding: str | None = None
    quotes: bool | None = None
    root: str | None = None
    fields: list[str] = []  # noqa: RUF012 (msgspec copies it)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_classes(self.classes)
        check_encoding(self.encoding)
