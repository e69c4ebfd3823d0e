"""Pairs images with their annotation files in a folder that mirrors theirs."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Sequence

from batchwell.errors import ConfigError, some
from batchwell_workers.storage import layout
from batchwell_workers.storage.files import Stamp
from batchwell_workers.storage.folders import Folder

Pair = tuple[str, Stamp] | None  # an image's annotation file, if it has one

_SEPARATOR = re.compile(r"[_.-]")


def split_ending(text: str) -> tuple[str, str]:
    """Split `gtFine/*_labelIds.png` into the folder and the ending of its files. A plain folder has the ending ""."""
    found = re.fullmatch(r"(?:(.*?)/)??(?:\*\*/)?\*([^/*]+)", text)
    return (found[1] or ".", found[2]) if found and not os.path.isdir(text) else (text, "")


def pair(folder: Folder, ending: str, key: str, kinds: Sequence[Collection[str]], names: Sequence[str]) -> list[Pair]:
    """Return the file in `folder` for each image in `names`.

    Without an `ending`, that is the file with the image's stem. Its suffix is one of the first of `kinds` that gives
    any pair. If none does, the files may share an ending such as `_mask.png`.
    """
    stems = [posixpath.splitext(name)[0] for name in names]
    if ending:
        return _by_ending(_listed(folder, {layout.suffix(f"name{ending}")}), ending, stems)
    for suffixes in kinds:
        if any(pairs := _by_stem(folder, files := _listed(folder, suffixes), key, stems)):
            return pairs
        if len(endings := _usual_endings(files, stems)) > 1:
            raise ConfigError(
                f"{folder} has several files for an image, which end in {some(endings, 8)}. Choose one, as in "
                f'{key} = "{folder}/*{endings[-1]}".'
            )
        if endings:
            return _by_ending(files, endings[0], stems)
    return [None] * len(names)


def _listed(folder: Folder, suffixes: Collection[str]) -> dict[str, Stamp]:
    return {item.name: item.stamp for item in folder.all_items(lambda name: layout.suffix(name) in suffixes)}


def _by_stem(folder: Folder, files: dict[str, Stamp], key: str, stems: list[str]) -> list[Pair]:
    found: dict[str, tuple[str, Stamp]] = {}
    for name, stamp in files.items():
        if (other := found.setdefault(posixpath.splitext(name)[0], (name, stamp))[0]) != name:
            raise ConfigError(f"{folder} holds both {other} and {name}. Remove one, or give {key} a pattern.")
    return [found.get(stem) for stem in stems]


def _by_ending(files: dict[str, Stamp], ending: str, stems: list[str]) -> list[Pair]:
    for tail in _shared_tails(stems):
        names = [stem.removesuffix(tail) + ending for stem in stems]
        if any(name in files for name in names):
            return [(name, files[name]) if name in files else None for name in names]
    return [None] * len(stems)


def _usual_endings(files: Collection[str], stems: list[str]) -> list[str]:
    """Return the endings with which more than half of the images have a file."""
    for tail in _shared_tails(stems):
        starts = {stem.removesuffix(tail) for stem in stems}
        cuts = ((name, found.start()) for name in files for found in _SEPARATOR.finditer(name, name.rfind("/") + 2))
        counts = Counter(name[cut:] for name, cut in cuts if name[:cut] in starts)
        if endings := sorted(ending for ending, count in counts.items() if 2 * count > len(stems)):
            return endings
    return []


def _shared_tails(stems: list[str]) -> list[str]:
    """Return "", and then each ending such as `_leftImg8bit` that all these stems have, from short to long."""
    first = posixpath.basename(stems[0])
    tails = [first[found.start() :] for found in _SEPARATOR.finditer(first, 1)]
    return ["", *(tail for tail in reversed(tails) if all(stem.endswith(tail) for stem in stems))]
