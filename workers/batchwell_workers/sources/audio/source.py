"""The `audio` source, which serves clips from a folder, or those that a manifest lists."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.formats.audio.encoded import Encoded
from batchwell_workers.formats.audio.reader import AudioReader, choose_rate, expect_clips, inspected_clips
from batchwell_workers.formats.images.hints import Hint
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.rng import Draws
from batchwell_workers.sources.audio.folder import FolderClips
from batchwell_workers.sources.audio.manifest import ManifestClips
from batchwell_workers.sources.audio.params import AudioParams
from batchwell_workers.sources.base import UNREAD, Source, placeholder
from batchwell_workers.sources.named_files import existing
from batchwell_workers.storage import layout
from batchwell_workers.storage.cache_folder import EntryWriter
from batchwell_workers.storage.folders import is_url
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.storage.passes import SourceFile
from batchwell_workers.usercode.context import Context

_MANIFEST_SUFFIXES = {".json", ".jsonl", ".ndjson", ".tsv", ".csv"}


class AudioSource(Source[AudioParams]):
    Params = AudioParams
    costly = True
    ragged = ("audio",)

    def __init__(self, params: AudioParams, context: Context) -> None:
        super().__init__(params, context)
        path = params.path if isinstance(params.path, str) else params.path[0]
        suffix = layout.suffix(layout.without_query(path))
        if suffix in (layout.TAR_SUFFIXES | layout.TABLE_SUFFIXES | layout.ARROW_SUFFIXES) - _MANIFEST_SUFFIXES:
            kind, field = ("tar", "flac") if suffix in layout.TAR_SUFFIXES else ("table", "audio")
            raise ConfigError(f'for such files, write type = "{kind}", and name the field, as in audio = ["{field}"].')
        self._clips: FolderClips | ManifestClips
        if suffix in _MANIFEST_SUFFIXES:
            self._clips = ManifestClips(params, context, suffix)
        elif manifest := self._common_voice_manifest():
            self._clips = ManifestClips(msgspec.structs.replace(params, path=manifest, split=None), context, ".tsv")
        else:
            self._clips = FolderClips(params, context)

    def _common_voice_manifest(self) -> str | None:
        """Return the manifest of the chosen split, if the path is a folder of Common Voice."""
        path, split = self.params.path, self.params.split
        if not isinstance(path, str) or layout.split_pattern(path)[1]:
            return None
        if is_url(path):
            is_folder = not (layout.may_be_file(path) and layout.suffix(path))
        else:
            is_folder = self.context.path(path).is_dir()
        if not is_folder:
            return None
        if not (splits := layout.common_voice_splits(folder := self.params.as_folder(self.context))):
            return None
        if split is None:
            raise ConfigError(f'{folder} is laid out as Common Voice. Choose its part, as in split = "{splits[0]}".')
        return os.path.join(path, f"{split}.tsv")

    def scan(self, index: IndexBuilder) -> int:
        listed = self._clips.scan(index)
        choose_rate(self.params, inspected_clips(listed), index)
        return len(listed)

    def open(self, index: Index) -> None:
        self._files, self._reader = self._clips.open(index), AudioReader(self.params, index)

    def do_job(
        self, kind: str, index: Index, report: Callable[[float], None], pieces: Array, out: EntryWriter
    ) -> bytes:
        assert isinstance(self._clips, ManifestClips)
        return self._clips.table.do_job(kind, index, report, pieces, out)

    def types(self) -> dict[str, str]:
        return (self._clips.table if isinstance(self._clips, ManifestClips) else self._clips).types()

    def files(self) -> Sequence[SourceFile]:
        return self._clips.files(self._reader.version)

    def expect(self, ids: list[int]) -> None:
        expect_clips(self._files, ids)

    def read(self, id: int, draws: Draws, hint: Hint | None) -> Any:
        part, fields = self._clips.entry(id)
        encoded = Encoded.at(existing(self._files[id]).whole(), is_needed_whole=part.offset is None)
        return {"audio": self._reader.read(encoded, part), **fields, "path": self._files.name(id)}

    def skim(self, id: int, field: str) -> Any:
        part, fields = self._clips.entry(id)
        encoded = Encoded.at(existing(self._files[id]).whole(), is_needed_whole=False)
        if field == "audio":
            return {"audio": placeholder(self._reader.length(encoded, part))}
        return fields | {"path": self._files.name(id)} if field in (*fields, "path") else UNREAD

    def locate(self, id: int) -> str:
        return self._files.name(id)

    def whereabouts(self, id: int) -> dict[str, Any]:
        listed = self._clips.table.whereabouts(id) if isinstance(self._clips, ManifestClips) else {}
        return listed | {"file": self._files.name(id)} | ({"manifest": listed["file"]} if listed else {})

    def named_runs(self, samples: int) -> Iterator[tuple[str, range]]:
        yield from ((self._files.name(id), range(id, id + 1)) for id in range(samples))
        if isinstance(self._clips, ManifestClips):
            yield from self._clips.table.named_runs(samples)

    def describe(self, id: int) -> str:
        line = self._clips.table.describe(id) if isinstance(self._clips, ManifestClips) else None
        return ", from ".join(filter(None, [self._files.name(id), line]))

    def labels(self, ids: Ids, field: str) -> Sequence[Any] | Array:
        return self._clips.labels(ids, field or "label")
