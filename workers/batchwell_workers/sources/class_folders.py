"""The classes of a data set that has a folder for each."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np

from batchwell.errors import ConfigError, counted, printable, some, suggest
from batchwell_workers.storage import layout
from batchwell_workers.storage.folders import Folder
from batchwell_workers.storage.index import IndexBuilder
from batchwell_workers.storage.pinned import Pinned

Classes = list[str] | bool  # the key `classes`


def check_classes(given: Classes) -> None:
    if isinstance(given, list) and (twice := [name for name, count in Counter(given).items() if count > 1]):
        raise ConfigError(f"classes lists {twice[0]!r} twice.")


def choose_classes(
    given: Classes,
    root: Folder,
    counts: Mapping[str, int],
    loose: list[str],
    noun: str,
    index: IndexBuilder,
    pinned: Pinned | None,
) -> list[str] | None:
    """Return the classes in the order of their labels, or None to serve no labels.

    `counts` gives the samples in each folder directly under `root`, and `loose` names those in no folder. `noun` is
    what messages call a sample.
    """
    if pinned and given is True:
        return pinned.classes(counts, lambda: _find_classes(given, root, counts, loose, noun, index))
    return _find_classes(given, root, counts, loose, noun, index)


def _find_classes(
    given: Classes, root: Folder, counts: Mapping[str, int], loose: list[str], noun: str, index: IndexBuilder
) -> list[str] | None:
    filed, found = sum(counts.values()), set(counts)
    if given is False or (given is True and not filed):
        return None
    if len(loose) >= filed:
        raise ConfigError(
            f"{root} has {counted(len(loose), noun)} of its own and {filed:,} in folders, so they cannot all be "
            "labelled. Put each in its class's folder, or set classes = false to serve all without labels."
        )
    if loose:
        index.note(f"left out {some(loose)}: not in a class folder. classes = false would serve them.")
    if isinstance(given, list):
        if unknown := sorted(found - set(given)):
            raise ConfigError(f"the folder {unknown[0]!r} is not in classes. {suggest(unknown[0], given)}")
        return given
    if parts := layout.splits(root) or (sorted(found) if all(map(layout.split_of, found)) else []):
        raise ConfigError(
            f"{root} holds the splits {', '.join(parts)}, which would be taken for classes. Give one of them, as "
            f"in {os.path.join(str(root), parts[0])}. If they are classes, list them in `classes`."
        )
    classes = class_list(root, index)
    if len(found) == 1 and not found <= set(classes):
        index.note(f"served without labels: its one folder, {found.pop()!r}, is no class of the training split.")
        return None
    if empty := [name for name in classes if name not in found]:
        index.note(f"no {noun}s of class {some(empty)}; the classes keep their numbers.")
    return classes


def save_labels(index: IndexBuilder, classes: list[str], names: Iterable[str], repeats: int | list[int] = 1) -> None:
    """Store the stream's classes, and as "labels" the number of each of `names`, which stands for `repeats` samples."""
    numbers = {name: label for label, name in enumerate(classes)}
    index.add("labels", np.repeat(np.array([numbers[name] for name in names], np.int64), repeats))
    index.scan_result.classes = [printable(name) for name in classes]


def class_list(root: Folder, index: IndexBuilder) -> list[str]:
    """Return the names of the class folders.

    Splits share one list: the classes of `train` come first, and then those that only other splits have.
    """
    is_split = root.name.lower() in layout.TRAIN_NAMES + layout.HELD_OUT_NAMES
    parts = [root.at("..").at(part) for part in layout.splits(root.at(".."))] if is_split else []
    train, *others = (part.subfolders() for part in [*parts, root])
    spelt, in_train = {_plain(name): name for name in train}, set(train)
    # A split with one folder of another name, such as `test/images`, has no labels.
    extra = dict.fromkeys(name for names in others if len(names) > 1 for name in names if name not in in_train)
    for name in [name for names in others for name in names if name not in in_train]:
        if _plain(name) in spelt:
            raise ConfigError(
                f"the splits of {root.at('..')} spell a class both {spelt[_plain(name)]!r} and {name!r}, which would "
                "get two labels. Rename one."
            )
    if extra:
        index.note(f"the training split has no folder {some(list(extra))}; those classes are numbered last.")
    return [*train, *extra]


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFC", name).casefold())
