"""The `text` source, which serves each .txt or .md file as one document."""

from typing import Any

from batchwell_workers.formats.images.hints import Hint
from batchwell_workers.order.rng import Draws
from batchwell_workers.sources.base import Source
from batchwell_workers.storage import layout, listing
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.storage.listed import Listed
from batchwell_workers.storage.passes import SourceFile
from batchwell_workers.storage.text import check_encoding, encoding_of

MAX_FILE = 256 << 20


class TextParams(listing.Located, frozen=True, kw_only=True):
    encoding: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_encoding(self.encoding)


class TextSource(Source[TextParams]):
    Params = TextParams

    def scan(self, index: IndexBuilder) -> int:
        items = listing.find(self.params, self.context, index, layout.TEXT_SUFFIXES, remote=True)
        listing.add_to_fingerprint(index, items)
        Listed.save_items(items, index)
        return len(items)

    def open(self, index: Index) -> None:
        self._files, self._count = Listed(index, self.params), index.samples

    def files(self) -> list[SourceFile]:
        return [SourceFile.of([self._files[id]], 1, self._files.name(id)) for id in range(self._count)]

    def expect(self, ids: list[int]) -> None:
        self._files.folder.expect(item.whole() for id in ids if (item := self._files[id]).stamp.size <= MAX_FILE)

    def read(self, id: int, draws: Draws, hint: Hint | None) -> Any:
        item = self._files[id]
        if item.stamp.size > MAX_FILE:
            raise ValueError(f"it has {item.stamp.size:,} bytes; the limit for a document is {MAX_FILE:,}. Split it")
        data = item.whole().read()
        encoding = encoding_of(data, self.params.encoding)
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise ValueError(
                f"line {line} is not {encoding.removesuffix('-sig').upper()}. Save the file as UTF-8, or name its "
                'encoding, as in encoding = "cp1252"'
            ) from None
        if "\0" in text:
            raise ValueError("it holds zero bytes, so it is not text")
        # As Python's own `open` reads text, so that the system that saved a file does not change its tokens.
        return {"text": text.replace("\r\n", "\n").replace("\r", "\n"), "path": self._files.name(id)}

    def locate(self, id: int) -> str:
        return self._files.name(id)
