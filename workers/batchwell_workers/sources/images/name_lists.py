"""Finds the images that a file lists: a COCO file, a table of metadata, or a plain list of names."""

import functools
import posixpath
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

from batchwell.errors import ConfigError, counted, printable
from batchwell_workers.storage import layout, listing
from batchwell_workers.storage.folders import Folder, Item, is_url
from batchwell_workers.storage.index import IndexBuilder
from batchwell_workers.storage.text import read_text
from batchwell_workers.usercode.context import Context

MAX_LIST = 1 << 30  # bytes of a plain list


class Entries(NamedTuple):
    """What a file says about which images there are."""

    file: Item
    names: Sequence[str]  # an empty name stands for no image
    describe: Callable[[int], str]  # names an entry for a message, as in "line 3"


def named_file(where: listing.Located, key: str, text: str, context: Context) -> Item:
    """Return the file that a config key names."""
    parent, name = layout.split_name(text if is_url(text) else str(context.path(text).absolute()))
    folder = where.folder(parent)
    if not (stamp := folder.stamps([name])[0]):
        raise ConfigError(f"{key} must name a file, and {printable(folder.show(name))} is none.")
    return Item(folder, name, stamp)


def read_list(item: Item) -> Entries:
    """Read a text file that names an image on each line, as Pascal VOC's ImageSets and YOLO's train.txt do."""
    return Entries(item, read_text(item, MAX_LIST, "a list of images").splitlines(), lambda at: f"line {at + 1}")


class ImageFinder:
    """Looks up the images under `root` by the names that files give them. A name may lack its suffix."""

    def __init__(self, root: Folder, images: Sequence[str]) -> None:
        self._root, self._images = root, images

    def match(self, entries: Entries, index: IndexBuilder) -> dict[str, int]:
        """Return the entry of each image that has one. Entries whose image is missing are counted in a note."""
        file = entries.file
        names, found = self._find(entries)
        if not any(found):
            first = next((f"{entries.describe(at)} names {n!r:.200}" for at, n in enumerate(entries.names) if n), None)
            raise ConfigError(
                f"{file} names none of the images in {self._root}, such as {printable(self._images[0])}: "
                f"{first or 'it names no image at all'}. Set `path` to the folder of its images."
            )
        places: dict[str, int] = {}
        for at, images in enumerate(found):
            if len(images) > 1:
                raise ConfigError(
                    f"{entries.describe(at)} of {file} names {entries.names[at]!r:.200}, which may be "
                    f"{printable(images[0])} or {printable(images[1])}. Write its whole path, or remove one of them."
                )
            if images and (other := places.setdefault(images[0], at)) != at:
                raise ConfigError(
                    f"{file} names {printable(images[0])} twice, in {entries.describe(other)} and in "
                    f"{entries.describe(at)}. Keep one of them."
                )
        if missing := [at for at, name in enumerate(names) if name and not found[at]]:
            index.note(
                f"left out {counted(len(missing), 'missing image')} that {file} names. The first: "
                f"{entries.describe(missing[0])} names {entries.names[missing[0]]!r:.200}, which is not in "
                f"{self._root}."
            )
        return places

    def count(self, entries: Entries) -> int:
        """Return how many of the entries name an image."""
        return sum(map(bool, self._find(entries)[1]))

    def _find(self, entries: Entries) -> tuple[list[str], list[list[str]]]:
        """Return the names, without those of other splits, and the images that each may mean.

        All names of a file are understood in the same way, which is the first of these that finds any image: from
        `root`; from the file's own folder; and for the paths of another machine, from a folder that is named as `root`
        is, or without any folder.
        """
        names = [_plain(name) for name in entries.names]
        by_path = _by_name(self._images, _plain)
        if any(found := [by_path.get(name, []) for name in names]):
            return names, found
        own, root = str(entries.file.folder), posixpath.join(_plain(str(self._root)), "")
        inside = [_plain(posixpath.join(own, name)).removeprefix(root) if name else "" for name in names]
        if any(found := [by_path.get(name, []) for name in inside]):
            return self._without_other_splits(names), found
        names = self._without_other_splits(names)
        ends = [f"/{name}".rpartition(f"/{_plain(self._root.name)}/")[2] for name in names]
        if any(found := [by_path.get(name, []) for name in ends]):
            return names, found
        by_base = _by_name(self._images, lambda image: posixpath.basename(_plain(image)))
        return names, [by_base.get(posixpath.basename(name), []) for name in names]

    def _without_other_splits(self, names: list[str]) -> list[str]:
        """Blank the names that lie in the folder of another split, since one file may cover all splits."""
        own = _split(str(self._root))
        is_own = functools.cache(lambda folder: not own or _split(folder) in (None, own))
        return [name if is_own(posixpath.dirname(name)) else "" for name in names]


def _split(folder: str) -> str | None:
    """Return the split that one of the last two parts of a folder's path names, as in `train/images`.

    It is cut to three letters, since `val`, `valid` and `validation` are one split.
    """
    return next((name.lower()[:3] for name in folder.split("/")[:-3:-1] if layout.is_split(name)), None)


def _plain(name: str) -> str:
    """Undo what differs between systems: the slashes, a leading `./`, and how accents are composed."""
    name = unicodedata.normalize("NFC", name.strip()).replace("\\", "/")
    return posixpath.normpath(name) if name else ""


def _by_name(images: Sequence[str], name_of: Callable[[str], str]) -> dict[str, list[str]]:
    whole: dict[str, list[str]] = {}
    stems: dict[str, list[str]] = {}
    for image in images:
        whole.setdefault(name := name_of(image), []).append(image)
        stems.setdefault(posixpath.splitext(name)[0], []).append(image)
    return stems | whole
