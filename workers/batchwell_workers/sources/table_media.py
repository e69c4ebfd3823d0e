"""The columns of a table that hold images or audio: as encoded bytes, or as the paths of files."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, suggest
from batchwell_workers.batches import tree
from batchwell_workers.batches.columns import Ragged
from batchwell_workers.formats.audio.encoded import Encoded
from batchwell_workers.formats.audio.reader import (
    AudioReader,
    choose_rate,
    expect_clips,
    inspected_clips,
)
from batchwell_workers.formats.images import decode, reader
from batchwell_workers.formats.images.hints import Hint
from batchwell_workers.formats.tables.params import TableParams
from batchwell_workers.order.permutation import Ids
from batchwell_workers.sources.base import UNREAD, placeholder
from batchwell_workers.sources.named_files import existing, list_named, root_folder
from batchwell_workers.storage import files, layout
from batchwell_workers.storage.folders import Folder
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.storage.listed import Listed
from batchwell_workers.usercode.context import Context

_INSPECTED_ROWS = 16
_AUDIO_STARTS = (b"RIFF", b"fLaC", b"OggS", b"ID3", b"\xff\xfb", b"\xff\xf3")

Place = str | Listed  # the field that holds a column's bytes, or else its files


class MediaScan:
    """Finds the media columns, and stores where each lies in the index's "images" and "audio".

    `cells` returns the values of a field in some rows. `beside` is the folder of the table's files.
    """

    def __init__(
        self,
        params: TableParams,
        context: Context,
        index: IndexBuilder,
        rows: int,
        cells: Callable[[Ids, str], Sequence[Any] | Array],
        beside: Folder,
    ) -> None:
        self._params, self._context, self._index = params, context, index
        self._rows, self._cells, self._beside = rows, cells, beside
        self._looked_at = np.array(files.evenly(rows, _INSPECTED_ROWS))

    def run(self, columns: Mapping[str, Mapping[str, str]]) -> None:
        """`columns` gives the kind of each leaf of each column, by the leaf's path inside its column."""
        # A stream that needs only some columns, as one with `pack` does, has not read the others.
        unread, meta = self._index.scan_result.unread, self._index.scan_result.meta
        images = self._params.images and [name for name in self._params.images if name not in unread]
        audio = [name for name in self._params.audio or () if name not in unread]
        for key, named in (("images", images or []), ("audio", audio)):
            if unknown := [name for name in named if name not in columns]:
                raise ConfigError(f"{key} names {unknown[0]!r}, which is no field. {suggest(unknown[0], columns)}")
        image_reader = reader.ImageReader(self._params, self._context, columns, self._index.opened())
        sizes: set[tuple[int, int] | None] = set()
        for name in images if images is not None else (name for name in columns if name not in audio):
            if images is not None or self._holds_images(name, columns[name]):
                sizes = self._scan_images(name, self._leaf("images", name, columns[name]), image_reader)
        if len(meta["images"]) == 1 and len(sizes - {None}) > 1:
            (self._index.scan_result.uneven_image,) = meta["images"]
        if audio:
            clips = [
                clip for name in audio for clip in self._scan_audio(name, self._leaf("audio", name, columns[name]))
            ]
            choose_rate(self._params, clips, self._index)

    def _leaf(self, key: str, name: str, leaves: Mapping[str, str]) -> str:
        if leaves.keys() == {"bytes", "path"}:  # as Hugging Face stores an image, or a sound
            return f"{name}/bytes" if any(self._cells(self._looked_at, f"{name}/bytes")) else f"{name}/path"
        if leaves in ({"": "bytes"}, {"": "text"}):
            return name
        raise ConfigError(f"{key} names {name!r}, which holds neither bytes nor paths.")

    def _examples(self, leaf: str) -> list[Any]:
        return [cell for cell in self._cells(self._looked_at, leaf) if cell]

    def _holds_images(self, name: str, leaves: Mapping[str, str]) -> bool:
        """Return whether a column that no key names is Hugging Face's image. Its audio is decoded only on request."""
        cells = self._examples(self._leaf("images", name, leaves)) if leaves.keys() == {"bytes", "path"} else []
        if any(map(_is_image, cells)):
            return True
        if any(map(_is_audio, cells)):
            self._index.note(f'{name!r} is audio, and is served as it is stored. To decode it, set audio = ["{name}"].')
        return False

    def _listed(self, name: str, leaf: str, noun: str) -> Listed:
        root = self._params.root
        folder = root_folder(self._params, root, self._context) if root else self._beside

        def names_of(rows: Ids) -> list[str]:
            return [(cell or "").strip() for cell in self._cells(rows, leaf)]

        return list_named(self._index, self._params, folder, name, noun, self._rows, names_of)

    def _scan_images(self, name: str, leaf: str, image_reader: reader.ImageReader) -> set[tuple[int, int] | None]:
        """Inspect a column of images, and return the sizes of a few."""
        cells, places = self._examples(leaf), reader.inspected(self._rows)
        if has_paths := any(isinstance(cell, str) for cell in cells):
            listed = self._listed(name, leaf, "image")
            items = (listed[row] for row in self._looked_at)
            cells = [item.whole().read() for item in items if 0 <= item.stamp.size <= decode.MAX_FILE]
            image_reader.inspect_files(name, [listed[row] for row in places], self._index)
        else:  # as many as a scan may read, assuming that they are about as large as the examples
            chosen = [places[at] for at in reader.within_limits([max(map(len, cells), default=0)] * len(places))]
            image_reader.inspect(name, list(filter(None, self._cells(np.array(chosen, np.int64), leaf))), self._index)
        self._index.scan_result.meta["images"][name] = None if has_paths else leaf
        return set(map(decode.image_size, cells))

    def _scan_audio(self, name: str, leaf: str) -> Iterator[tuple[str, Encoded]]:
        """Record where a column of audio lies, and yield a few of its clips with their names."""
        has_paths = any(isinstance(cell, str) for cell in self._examples(leaf))
        self._index.scan_result.meta["audio"][name] = None if has_paths else leaf
        if has_paths:
            yield from inspected_clips(self._listed(name, leaf, "clip"))
        else:
            for row, cell in zip(self._looked_at, self._cells(self._looked_at, leaf), strict=True):
                yield f"{name} in row {row}", Encoded.of(cell or b"")


class MediaColumns:
    """Decodes the media columns that `MediaScan` has found. `fields` names all of the table's columns."""

    def __init__(self, params: TableParams, context: Context, index: Index, fields: Collection[str]) -> None:
        self._context = context
        self._images, self.audio = (
            {name: leaf or Listed(index, params, f"{name}/") for name, leaf in index.meta[key].items()}
            for key in ("images", "audio")
        )
        self._image_reader = reader.ImageReader(params, context, fields, index)
        self._audio_reader = AudioReader(params, index) if self.audio else None
        self._places: list[Place] = [*self._images.values(), *self.audio.values()]

    def __bool__(self) -> bool:
        return bool(self._places)

    def versions(self, rows: range) -> list[object]:
        """Return values that change whenever the media of these rows may have, apart from the table itself."""
        found: list[object] = [place.versions(rows) if isinstance(place, Listed) else place for place in self._places]
        return found + ([self._audio_reader.version] if self._audio_reader else [])

    def file_of(self, row: int) -> str | None:
        """Return the name of a row's first media file, if the table names files."""
        return next((place.name(row) for place in self._places if isinstance(place, Listed)), None)

    def expect(self, rows: list[int]) -> None:
        for listed in self._images.values():
            if isinstance(listed, Listed):
                images = (listed[row] for row in rows)
                listed.folder.expect(item.whole() for item in images if 0 <= item.stamp.size <= decode.MAX_FILE)
        for listed in self.audio.values():
            if isinstance(listed, Listed):
                expect_clips(listed, rows)

    def decode(self, columns: dict[str, Any], rows: list[int], hint: Hint | None) -> None:
        """Replace the media in the columns of one sample, which has these rows, with arrays."""
        annotated, pictures = None, {}
        for name, place in self._images.items():
            cells = _image_cells(place, columns, rows)
            images = [self._image_reader.read(name, cell, hint if name == "image" else None) for cell in cells]
            pictures[name] = images[0]
            if name == self._context.annotated:
                annotated = cells[0]
            columns[name] = images[0][None] if len(images) == 1 else np.stack(images)
        if annotated:
            self._image_reader.check_masks(annotated, reader.picture_size(pictures[self._context.annotated]), pictures)
        for name, place in self.audio.items():
            assert self._audio_reader
            samples = self._audio_reader.read(_clip(place, columns, rows[0], is_needed_whole=True))
            columns[name] = Ragged([samples], samples.dtype)

    def skim(self, columns: dict[str, Any], row: int, field: str) -> Any:
        """Return a row's columns with a placeholder for `field` if that is media, or UNREAD. See `Source.skim`."""
        if field in self.audio and self._audio_reader:
            clip = _clip(self.audio[field], columns, row, is_needed_whole=False)
            return {field: placeholder(1, self._audio_reader.length(clip))}
        if field in self._images:
            size = self._image_reader.size_of(field, _image_cells(self._images[field], columns, [row])[0])
            return {field: placeholder(1, *size, 3)} if size else UNREAD
        return columns


def _image_cells(place: Place, columns: Any, rows: list[int]) -> list[bytes]:
    if isinstance(place, Listed):
        return [decode.read_image(existing(place[row])) for row in rows]
    return [cell or b"" for cell in tree.get(columns, tree.path_to(columns, place)).rows]


def _clip(place: Place, columns: Any, row: int, is_needed_whole: bool) -> Encoded:
    if isinstance(place, Listed):
        return Encoded.at(existing(place[row]).whole(), is_needed_whole)
    return Encoded.of(tree.get(columns, tree.path_to(columns, place)).rows[0] or b"")


def _is_image(cell: str | bytes) -> bool:
    if isinstance(cell, str):
        return layout.suffix(cell) in layout.IMAGE_SUFFIXES
    return decode.image_size(cell) is not None


def _is_audio(cell: str | bytes) -> bool:
    return layout.suffix(cell) in layout.AUDIO_SUFFIXES if isinstance(cell, str) else cell.startswith(_AUDIO_STARTS)
