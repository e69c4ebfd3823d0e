"""The clips in a folder: with class folders, or with LibriSpeech's transcripts."""

import os
import posixpath
import re
from collections import Counter
from typing import Any

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, counted
from batchwell_workers.formats.audio.reader import WHOLE, Part
from batchwell_workers.order.permutation import Ids
from batchwell_workers.sources.audio.params import AudioParams
from batchwell_workers.sources.base import AHEAD
from batchwell_workers.sources.class_folders import choose_classes, save_labels
from batchwell_workers.storage import files, layout, listing, placeholders
from batchwell_workers.storage.folders import Item
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.storage.listed import Listed
from batchwell_workers.storage.passes import SourceFile
from batchwell_workers.storage.text import encoding_of
from batchwell_workers.usercode.context import Context

MAX_TRANSCRIPTS = 256 << 20  # bytes in one file of them

_PROBED = 64  # files of transcripts that are looked for, before a folder is taken to have none


class FolderClips:
    def __init__(self, params: AudioParams, context: Context) -> None:
        if params.root or params.fields:
            raise ConfigError("root and fields are about a manifest. Give its file as the path, or leave them out.")
        self._params, self._context = params, context

    def scan(self, index: IndexBuilder) -> Listed:
        items = listing.find(self._params, self._context, index, layout.AUDIO_SUFFIXES, remote=True)
        named = [item for item in items if layout.suffix(item.folder.plain_name(item.name)) in layout.AUDIO_SUFFIXES]
        items, root = named or items, items[0].folder  # a pattern may also match the transcripts
        texts = self._transcripts(items, index)
        given = False if texts is not None and self._params.classes is True else self._params.classes
        counts = Counter(item.name.partition("/")[0] for item in items if "/" in item.name)
        loose = [item.name for item in items if "/" not in item.name]
        if (classes := choose_classes(given, root, counts, loose, "clip", index, self._context.pinned)) is not None:
            items = [item for item in items if "/" in item.name]
            save_labels(index, classes, (item.name.partition("/")[0] for item in items))
        if texts is not None:
            if lacking := [item.name for item in items if item.name not in texts]:
                clips = counted(len(lacking), "clip has", "clips have")
                index.note(f"{clips} no transcript, which makes a bad sample. The first is {lacking[0]}.")
            index.add("has text", np.array([item.name in texts for item in items]))
            index.add_texts("texts", [texts.get(item.name, "").encode() for item in items])
        listing.add_to_fingerprint(index, items)
        Listed.save_items(items, index)
        return Listed(index.opened(), self._params)

    def _transcripts(self, items: list[Item], index: IndexBuilder) -> dict[str, str] | None:
        """Return the transcripts by their clip's name, or None if there are no files of them.

        That of 19-198-0001.flac is a line of 19-198.trans.txt.
        """
        clips: dict[str, dict[str, str]] = {}  # by the file of transcripts, and then by the id in there
        for item in items:
            stem = posixpath.splitext(item.name)[0]
            if "-" in (id := posixpath.basename(stem)):
                clips.setdefault(stem.rpartition("-")[0] + layout.TRANSCRIPTS, {})[item.name] = id
        root, names = items[0].folder, list(clips)
        if not any(root.stamps([names[at] for at in files.evenly(len(names), _PROBED)])):
            return None
        found = [Item(root, name, stamp) for name, stamp in zip(names, root.stamps(names), strict=True) if stamp]
        texts: dict[str, str] = {}
        unused = []
        for at, item in enumerate(files.counted(index, "reading the transcripts in", found)):
            if at % AHEAD == 0:
                root.expect(each.whole() for each in found[at : at + AHEAD] if each.stamp.size <= MAX_TRANSCRIPTS)
            lines = self._lines(item)
            texts |= {name: lines[id] for name, id in clips[item.name].items() if id in lines}
            unused += sorted(lines.keys() - clips[item.name].values())
        if unused:
            transcripts = counted(len(unused), "transcript has", "transcripts have")
            index.note(f"{transcripts} no clip among these files. The first is {unused[0]}.")
        return texts

    def _lines(self, item: Item) -> dict[str, str]:
        if item.stamp.size > MAX_TRANSCRIPTS:
            raise ConfigError(
                f"{item} has {item.stamp.size:,} bytes; the limit for transcripts is {MAX_TRANSCRIPTS:,}."
            )
        data = item.whole().read()
        if stand_in := placeholders.describe(data):
            raise ConfigError(f"{item} {stand_in}.")
        try:
            text = data.decode(encoding := encoding_of(data, self._params.encoding))
        except UnicodeDecodeError:
            raise ConfigError(
                f"{item} is not {encoding.removesuffix('-sig').upper()}. Save it as UTF-8, or name its encoding, as in "
                'encoding = "cp1252".'
            ) from None
        lines: dict[str, str] = {}
        for number, line in enumerate(re.split(r"\r*\n|\r", text.rstrip("\x1a")), 1):
            id, words = [*line.lstrip("\ufeff").strip().split(None, 1), "", ""][:2]
            if id and lines.setdefault(id, words) != words:
                raise ConfigError(f"line {number} of {item} gives {id!r:.80} a second, different text. Remove one.")
        return lines

    def open(self, index: Index) -> Listed:
        self._files, self._labels = Listed(index, self._params), index.get("labels")
        self._has_text, self._texts = index.get("has text"), index.texts("texts") if "texts" in index else None
        return self._files

    def _fields(self, id: int) -> dict[str, Any]:
        fields: dict[str, Any] = {} if self._labels is None else {"label": int(self._labels[id])}
        if self._texts is not None and self._has_text is not None:
            fields["text"] = self._texts[id].decode() if self._has_text[id] else None
        return fields

    def entry(self, id: int) -> tuple[Part, dict[str, Any]]:
        """Return which part of its file a sample is, and its fields apart from the audio and the path."""
        if (fields := self._fields(id)).get("text", "") is None:
            chapter = os.path.basename(self._files.name(id)).rpartition("-")[0]
            raise ValueError(f"it has no transcript: no line of {chapter}{layout.TRANSCRIPTS} starts with its name")
        return WHOLE, fields

    def types(self) -> dict[str, str]:
        return {} if self._texts is None else {"text": "a transcript"}

    def files(self, version: object) -> list[SourceFile]:
        return [
            SourceFile.of([self._files[id]], 1, self._files.name(id), self._fields(id), version)
            for id in range(len(self._files))
        ]

    def labels(self, ids: Ids, field: str) -> Array:
        if self._labels is None or field != "label":
            raise ConfigError("clips in a folder are balanced by `label`, which needs a folder for each class.")
        return self._labels[ids]
