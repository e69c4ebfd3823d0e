"""Resolves a source's `path` to its files. The path is a file, a folder, a glob or a brace pattern, local or remote."""

import heapq
import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Annotated, Any

import msgspec

from batchwell.errors import ConfigError, some, suggest
from batchwell_workers.protocol.units import parse_duration, parse_size
from batchwell_workers.storage import data_files, files, layout, placeholders
from batchwell_workers.storage.cache_folder import DEFAULT_BUDGET
from batchwell_workers.storage.folders import DEFAULT_RETRY, Folder, Item, LocalFolder, Span, is_url
from batchwell_workers.storage.index import IndexBuilder
from batchwell_workers.storage.locations import folder_at
from batchwell_workers.storage.pinned import FilesFound
from batchwell_workers.usercode.context import Context

MAX_NAMES = 1_000_000  # the most names that a brace pattern may expand to
MAX_PATHS = 100_000  # in a `path` that is a list
_PIECE = 4096
_REMOTE_HEADS = 8  # remote files of one source that are checked for being placeholders


class Located(msgspec.Struct, frozen=True, kw_only=True, dict=True):
    """The keys that say where a source's files are, and how they are reached."""

    path: str | Annotated[list[str], msgspec.Meta(min_length=1, max_length=MAX_PATHS)]
    split: str | None = None
    options: dict[str, Any] = {}
    retry: float | str = DEFAULT_RETRY
    unpack: int | str = DEFAULT_BUDGET

    def __post_init__(self) -> None:
        parse_duration("retry", self.retry)
        parse_size("unpack", self.unpack)

    @property
    def paths(self) -> list[str]:
        return [self.path] if isinstance(self.path, str) else self.path

    def folder(self, text: str) -> Folder:
        """Open a folder. A source's folders with the same URL scheme share one store and its prefetched reads."""
        opened = vars(self).setdefault("opened", {})
        scheme, _, path = text.partition("://")
        if is_url(text) and scheme in opened:
            folder: Folder = opened[scheme].beside(path)
            return folder
        opened[scheme] = folder = folder_at(text, self.options, parse_duration("retry", self.retry))
        return folder

    def as_folder(self, context: Context) -> Folder:
        if not isinstance(self.path, str):
            raise ConfigError("this type takes one folder as its path. To serve several, make a mix of streams.")
        return self.folder(self.path if is_url(self.path) else str(context.path(self.path)))


def find(
    where: Located,
    context: Context,
    index: IndexBuilder,
    suffixes: Collection[str],
    remote: bool = False,
    stem_suffix: str = "",
) -> list[Item]:
    """Return a source's files: for each of its paths in turn, in the natural order of their names.

    If a path is a folder, `suffixes` filter its files. If it does not exist, `stem_suffix` may complete it.
    """
    if context.pinned:
        items = context.pinned.items(_root(where, context))
        for note in items[0].folder.notes:
            index.note(note)
        return items
    found = []
    for path in where.paths:
        is_stem = (
            stem_suffix
            and not os.path.exists(context.locate(path))
            and os.path.exists(context.locate(path + stem_suffix))
        )
        found.append(_of_split(where, path + stem_suffix if is_stem else path, context, index, suffixes, remote))
    items = found[0] if len(found) == 1 else _in_one_folder(where, list(itertools.chain.from_iterable(found)))
    _refuse_placeholders(items, index)
    if context.only_lists:
        raise FilesFound(items)
    for note in items[0].folder.notes:
        index.note(note)
    return items


def _root(where: Located, context: Context) -> Folder:
    """Return the folder from which `find` names the files, without listing it."""
    bases = []
    for path in where.paths:
        base, pattern = layout.split_pattern(path if is_url(path) else str(context.locate(path)))
        parent, name = layout.split_name(base)
        if is_url(base):
            is_file = not pattern and layout.may_be_file(base) and any(where.folder(parent).stamps([name]))
        else:
            is_file = not pattern and not os.path.isdir(base)
        bases.append(parent if is_file else base)
    if len(bases) == 1:
        return where.folder(bases[0])
    return where.folder("/".join(_shared_parts(set(map(_absolute, bases)))) or "/")


def _absolute(folder: str) -> str:
    return folder if is_url(folder) else os.path.abspath(folder)


def _shared_parts(folders: Collection[str]) -> Sequence[str]:
    shared = os.path.commonprefix([text.rstrip("/").split("/") for text in folders])  # noqa: RUF071
    if len(shared) < (3 if any(map(is_url, folders)) else 1):
        one, *_, other = sorted(folders)
        raise ConfigError(f"the paths lie in different places, {one} and {other}. Serve them as a mix of streams.")
    return shared


def _in_one_folder(where: Located, items: list[Item]) -> list[Item]:
    """Name the files of several paths from the deepest folder that holds them all."""
    folders = {folder: _absolute(str(folder)) for folder in {item.folder for item in items}}
    shared = _shared_parts(folders.values())
    top = where.folder("/".join(shared) or "/")
    items = [
        Item(top, "/".join([*folders[i.folder].rstrip("/").split("/")[len(shared) :], i.name]), i.stamp) for i in items
    ]
    if twice := [name for name, count in Counter(item.name for item in items).items() if count > 1]:
        raise ConfigError(f"the paths name {top.show(twice[0])} twice. List it once; a mix can give it more weight.")
    return items


def _refuse_placeholders(items: Sequence[Item], index: IndexBuilder) -> None:
    """Raise ConfigError if a file is a placeholder for data that was never downloaded.

    Images, videos and audio are left to their decoders, since `on_error` may skip a bad one. The readers of other
    formats open every file anyway, so one more short read costs little on a disk. For a remote file it costs a request,
    so only the smallest are read: a placeholder is nearly always smaller than real data.
    """
    decoded = layout.IMAGE_SUFFIXES | layout.VIDEO_SUFFIXES | layout.AUDIO_SUFFIXES
    suspects = [
        item
        for item in items
        if 0 < item.stamp.size <= placeholders.MAX_SIZE and layout.suffix(item.name) not in decoded
    ]
    if suspects and not isinstance(items[0].folder, LocalFolder):
        suspects = heapq.nsmallest(_REMOTE_HEADS, suspects, key=lambda item: item.stamp.size)
        items[0].folder.expect(Span(item, 0, min(placeholders.HEAD_SIZE, item.stamp.size)) for item in suspects)
    for item in files.counted(index, "checking", suspects):
        with files.reading(item):
            description = placeholders.describe(item.head(placeholders.HEAD_SIZE))
        if description:
            raise ConfigError(f"{item} {description}.")


def _of_split(
    where: Located, text: str, context: Context, index: IndexBuilder, suffixes: Collection[str], remote: bool
) -> list[Item]:
    if is_url(text) and not remote:
        raise ConfigError(
            "this type reads this machine's files only. Copy or mount them; images, tar, table and text take URLs."
        )
    base, pattern = layout.split_pattern(text if is_url(text) else str(context.locate(text)))
    if not is_url(text) and (not pattern or not text.strip()):
        context.path(text)  # raises if there is no such path
    if pattern:
        items = _matching(where.folder(base), pattern)
    else:
        parent, name = layout.split_name(base)
        folder = where.folder(parent)
        stamp = folder.stamps([name])[0] if layout.may_be_file(base) else None
        items = [Item(folder, name, stamp)] if stamp else data_files.in_folder(where.folder(base), suffixes, index)
    splits = [layout.split_of(item.plain_name) for item in items]
    found = sorted(set(filter(None, splits)))
    if where.split:
        if where.split not in found:
            raise ConfigError(
                f"no file of {base} is named for the split {where.split!r}. {suggest(where.split, found)}"
            )
        if unnamed := [item.name for item, split in zip(items, splits, strict=True) if not split]:
            index.note(f"left out files that are named for no split: {some(unnamed)}.")
        return [item for item, split in zip(items, splits, strict=True) if split == where.split]
    if len(found) > 1 and not pattern:
        raise ConfigError(
            f"{base} holds files of the splits {', '.join(found)}, which would be mixed. Choose one, as in "
            f'split = "{found[0]}", or take all with a path that ends in /*.'
        )
    return items


def _matching(folder: Folder, pattern: str) -> list[Item]:
    names = []
    for each in expand(pattern):
        is_glob = layout.split_pattern(folder.show(each))[1]
        matches = sorted(folder.glob(each), key=files.natural) if is_glob else [each]
        if not matches:
            raise ConfigError(f"no file matches {folder.show(each)}.")
        names += [name for name in matches if not is_glob or not any(map(files.is_clutter, name.split("/")))]
    names = list(dict.fromkeys(names))
    stamps = folder.stamps(names)
    if missing := [name for name, stamp in zip(names, stamps, strict=True) if stamp is None]:
        if description := placeholders.describe_absent(folder.show(missing[0])):
            raise ConfigError(f"{folder.show(missing[0])} {description}.")
        raise ConfigError(f"{folder} lacks {some(missing)}, which the path names. Fetch it, or fix the pattern.")
    return [Item(folder, name, stamp) for name, stamp in zip(names, stamps, strict=True) if stamp]


def expand(pattern: str) -> Iterator[str]:
    """Expand `{000..002}` and `{a,b}` as a shell does. A range is padded to the width of its first number."""
    choices: list[Sequence[int] | Sequence[str]] = []
    widths = []
    for at, part in enumerate(re.split(r"\{([^{}]*)\}", pattern)):
        ends = re.fullmatch(r"([0-9]{1,18})\.\.([0-9]{1,18})", part) if at % 2 else None
        choices.append(range(int(ends[1]), int(ends[2]) + 1) if ends else part.split(",") if at % 2 else [part])
        widths.append(len(ends[1]) if ends else 0)
    if not 0 < (count := math.prod(map(len, choices))) <= MAX_NAMES:
        raise ConfigError(f"{pattern} stands for {count} names; it must be from 1 to {MAX_NAMES}.")
    for parts in itertools.product(*choices):
        yield "".join(str(part).zfill(width) for part, width in zip(parts, widths, strict=True))


def add_bytes_to_fingerprint(index: IndexBuilder, items: Sequence[Item], pieces: int) -> None:
    """Put a fixed sample of these files' bytes into the fingerprint."""
    spans = [span for item in items for span in item.pieces(pieces, _PIECE)]
    items[0].folder.expect(spans)
    for span in spans:
        with files.reading(span.item):
            index.add_to_fingerprint(span.read())


def add_to_fingerprint(index: IndexBuilder, items: Sequence[Item]) -> None:
    """Put the names and sizes of all these files, and a sample of the bytes of some, into the fingerprint."""
    index.add_to_fingerprint(repr([(item.name.partition("?")[0], item.stamp.size) for item in items]))
    sampled = [items[at] for at in files.evenly(len(items), 32)]
    add_bytes_to_fingerprint(index, sampled, 512 // len(sampled))
