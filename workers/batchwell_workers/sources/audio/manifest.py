"""The clips that a manifest lists, such as NeMo's JSON Lines or Common Voice's TSV. The `table` source reads it."""

import copy
import functools
import math
import os
import posixpath
from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, printable, some, suggest
from batchwell_workers.formats.audio.reader import WHOLE, Part
from batchwell_workers.formats.tables.params import TableParams
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.rng import Draws
from batchwell_workers.sources.audio.params import AudioParams
from batchwell_workers.sources.named_files import list_named, root_folder
from batchwell_workers.sources.table import TableSource
from batchwell_workers.storage import layout, listing
from batchwell_workers.storage.folders import Folder, is_url
from batchwell_workers.storage.index import Index, IndexBuilder, starts
from batchwell_workers.storage.listed import Listed
from batchwell_workers.storage.passes import SourceFile, key_of
from batchwell_workers.usercode.context import Context, Needed

# The columns that are looked for. Of each kind, the first that the manifest has is used.
_NEMO_PATH = "audio_filepath"
_PATHS = (_NEMO_PATH, "audio_filename", "audio_file", "file_name", "path")
_TEXTS = ("text", "sentence", "transcription", "transcript")
_MAX_SECONDS = 10**7


class ManifestClips:
    def __init__(self, params: AudioParams, context: Context, suffix: str) -> None:
        self._params, self._context = params, context
        if taken := {"audio", "path"} & {*params.fields}:
            raise ConfigError(f"fields names {min(taken)!r}, which every sample has already. Leave it out.")
        self._further = [*params.fields, *([context.buckets.by] if context.buckets else [])]
        own = copy.copy(context)
        own.needed = Needed((), (*_spellings(_PATHS), *_spellings(_TEXTS), *Part._fields, "label", *self._further))
        own.reads_once = False
        located = {key: getattr(params, key) for key in listing.Located.__struct_fields__}
        # Common Voice quotes no cells, and its sentences have quotation marks that are never closed.
        quotes = False if params.quotes is None and suffix == ".tsv" and self._is_beside_clips() else params.quotes
        self.table = TableSource(TableParams(**located, encoding=params.encoding, quotes=quotes, images=[]), own)

    def _is_beside_clips(self) -> bool:
        path = self._params.path if isinstance(self._params.path, str) else self._params.path[0]
        folder, pattern = layout.split_pattern(path if is_url(path) else str(self._context.locate(path)))
        folder = folder if pattern else layout.split_name(folder)[0]
        return (is_url(folder) or os.path.isdir(folder)) and "clips" in self._params.folder(folder).subfolders()

    def scan(self, index: IndexBuilder) -> Listed:
        rows = index.scan_result.samples = self.table.scan(index)
        self.table.open(index.opened())
        known = [*self.table.columns, *index.scan_result.unread]
        if unknown := [name for name in self._params.fields if name not in known]:
            raise ConfigError(f"fields names {unknown[0]!r}, which is no column. {suggest(unknown[0], known)}")
        if not (column := self._first_of(_PATHS)):
            raise ConfigError(
                f"the manifest has no column of audio files, which is one of {', '.join(_PATHS)}. It has "
                f'{some(known, 8)}. For another name, write type = "table" and audio = ["that name"].'
            )
        if (unread := index.scan_result.unread) and not (self._first_of((*_TEXTS, "label")) or self._params.fields):
            index.note(f"the manifest has no column `text` or `label`. `fields` can serve {some(unread, 8)}.")
        index.scan_result.unread = []
        if isinstance(self._params.classes, list):
            index.scan_result.classes = [printable(name) for name in self._params.classes]
        root = self._params.root
        folder = root_folder(self._params, root, self._context) if root else self.table.items_of(np.arange(1))[0].folder
        start_of = functools.cache(lambda manifest: "" if root else _start(folder, manifest, column))

        def names_of(rows: Ids) -> list[str]:
            cells = zip(self.table.field(rows, column), self.table.items_of(rows), strict=True)
            return [posixpath.join(start_of(item.name), str(cell or "").strip()) for cell, item in cells]

        return list_named(index, self._params, folder, "audio", "clip", rows, names_of)

    def _first_of(self, names: Sequence[str]) -> str | None:
        return next((name for name in _spellings(names) if name in self.table.columns), None)

    def open(self, index: Index) -> Listed:
        self.table.open(index)
        self._files, columns = Listed(index, self._params, "audio/"), self.table.columns
        self._text = self._first_of(_TEXTS)
        self._served = [name for name in ("label", *self._further) if name in columns and name not in ("audio", "path")]
        # In other tables, a duration alone only describes the file, often in other units or coarsely rounded.
        self._has_parts = _NEMO_PATH in columns or "offset" in columns
        given = self._params.classes
        self._labels = {name: label for label, name in enumerate(given)} if isinstance(given, list) else None
        return self._files

    def entry(self, id: int) -> tuple[Part, dict[str, Any]]:
        """Return which part of its file a sample is, and its fields apart from the audio and the path."""
        row = self.table.read(id, Draws(b""), None)
        fields = {name: row[name] for name in self._served}
        if self._text:
            fields["text"] = _as_text(row[self._text])
        if self._labels is not None and "label" in fields:
            if (name := str(fields["label"])) not in self._labels:
                raise ValueError(f"its label {name!r:.80} is not in classes")
            fields["label"] = self._labels[name]
        part = Part(*(_seconds(key, row.get(key)) for key in Part._fields)) if self._has_parts else WHOLE
        return part, fields

    def files(self, version: object) -> list[SourceFile]:
        manifests = self.table.files()
        edges = starts(manifest.samples for manifest in manifests).tolist()
        return [
            manifest._replace(key=key_of(manifest.key, self._files.versions(range(first, end)), version))
            for manifest, first, end in zip(manifests, edges, edges[1:], strict=False)
        ]

    def labels(self, ids: Ids, field: str) -> Sequence[Any] | Array:
        return self.table.labels(ids, field)


def _as_text(cell: Any) -> str | None:
    """A column of only numbers, or of only empty cells, has been read as numbers, with NaN for an empty cell."""
    if cell is None:
        return None
    return "" if cell != cell else str(cell)


def _spellings(names: Sequence[str]) -> list[str]:
    return [spelling for name in names for spelling in (name, name.capitalize(), name.title(), name.upper())]


def _start(folder: Folder, manifest: str, column: str) -> str:
    """Return where a manifest's relative paths start: in its own folder, or for Common Voice in `clips` beside it."""
    own = posixpath.dirname(manifest)
    return posixpath.join(own, "clips") if column.lower() == "path" and "clips" in folder.at(own).subfolders() else own


def _seconds(key: str, value: Any) -> float | None:
    try:
        seconds = math.nan if value is None else float(value)
    except (TypeError, ValueError):
        seconds = -1
    if seconds < 0 or seconds > _MAX_SECONDS:
        raise ValueError(f"its {key} is {value!s:.40}; it must be a number of seconds from 0 to {_MAX_SECONDS:,}")
    return None if math.isnan(seconds) else seconds
