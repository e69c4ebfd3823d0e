"""Masks, keypoints and boxes in files beside the images, or in a folder that mirrors theirs."""

import io
import json
import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from batchwell.errors import ConfigError, printable
from batchwell.frame import Array
from batchwell_workers.batches.columns import Padding
from batchwell_workers.context import Context
from batchwell_workers.images import decode
from batchwell_workers.index import Index, IndexBuilder
from batchwell_workers.storage import files, layout, listing
from batchwell_workers.storage.files import Stamp
from batchwell_workers.storage.folders import Folder, Item, Span, is_url
from batchwell_workers.storage.listing import Listed

FIELDS = {"masks": "mask", "keypoints": "keypoints", "boxes": "boxes"}  # by key
_ROWS = {".npy", ".json", ".txt", ".csv"}
_SUFFIXES = {"masks": layout.IMAGE_SUFFIXES | {".npy"}, "keypoints": _ROWS, "boxes": _ROWS}
_HEADERS = {"keypoints": r"x y\b", "boxes": r"(x[01] y[01] x[12] y[12]|xmin ymin xmax ymax|left top right bottom)\b"}
_ABSENT = Stamp(-1, 0)


class Annotated(Protocol):
    """A source's keys, with those of FIELDS among them."""

    @property
    def masks(self) -> str | None: ...
    def folder(self, text: str) -> Folder: ...


def _given(params: Annotated) -> dict[str, str]:
    return {key: getattr(params, key) for key in FIELDS if getattr(params, key)}


def _beside(pattern: str, name: str) -> str:
    folder, base = posixpath.split(name)
    return posixpath.normpath(posixpath.join(folder, pattern.replace("{stem}", posixpath.splitext(base)[0])))


def claimed(params: Annotated, context: Context, root: Folder, names: Sequence[str]) -> set[str]:
    """Those of `names` that are masks, and so no images."""
    pattern = params.masks
    if not pattern:
        return set()
    if "{stem}" not in pattern:
        inside = posixpath.relpath(str(_mirror(params, context, pattern)), str(root))
        return {name for name in names if name.startswith(f"{inside}/")}
    masks = {mask for name in names if (mask := _beside(pattern, name)) != name}
    if "/" not in pattern and not re.match(r"\{stem\}\.\w+$", pattern):  # also a mask whose image is gone
        is_mask = re.compile(re.escape(pattern).replace(re.escape("{stem}"), ".+")).fullmatch
        masks |= {name for name in names if is_mask(posixpath.basename(name))}
    return masks


def _mirror(params: Annotated, context: Context, text: str) -> Folder:
    return params.folder(text if is_url(text) else os.path.abspath(context.path(text)))


def scan(params: Annotated, context: Context, root: Folder, names: Sequence[str], index: IndexBuilder) -> None:
    """Find the file of each kind for each of `names`."""
    for key, pattern in _given(params).items():
        folder = root if "{stem}" in pattern else _mirror(params, context, pattern)
        if folder is root:
            own = [_beside(pattern, name) for name in names]
            stamps = [stamp or _ABSENT for stamp in root.stamps(own)]
        else:
            own, stamps = _mirrored(folder, key, names)
        present = [at for at, stamp in enumerate(stamps) if stamp != _ABSENT]
        if len(present) < len(names):
            first = stamps.index(_ABSENT)
            example = f"{printable(names[first])} has no {printable(folder.show(own[first]))}"
            if not present:
                raise ConfigError(
                    f'no file of {key} is found: {example}. Write it like "{{stem}}_mask.png", or name a folder.'
                )
            outcome = "have no boxes" if key == "boxes" else "are bad samples"
            index.note(f"{len(names) - len(present)} files lack their {key}, and {outcome}: {example}.")
        Listed.save(index, folder, list(map(os.fsencode, own)), np.array(stamps), f"{key}/")
        looked_at = [Item(folder, own[present[at]], stamps[present[at]]) for at in files.evenly(len(present), 128)]
        listing.cover_bytes(index, looked_at, 4)
        if key == "boxes":
            index.survey.meta["yolo"] = layout.suffix(looked_at[0].name) == ".txt" and any(
                map(_has_five_columns, looked_at)
            )


def _mirrored(folder: Folder, key: str, names: Sequence[str]) -> tuple[list[str], list[Stamp]]:
    found: dict[str, tuple[str, Stamp]] = {}
    for prefix, entries in folder.walk(lambda name: layout.suffix(name) in _SUFFIXES[key]):
        for name, stamp in entries:
            if (
                stamp
                and (other := found.setdefault(prefix + posixpath.splitext(name)[0], (prefix + name, stamp)))[0]
                != prefix + name
            ):
                raise ConfigError(
                    f"{folder} holds both {other[0]} and {prefix + name}. Remove one, or give {key} a pattern."
                )
    stems = [posixpath.splitext(name)[0] for name in names]
    pairs = [found.get(stem, (f"{stem}.*", _ABSENT)) for stem in stems]
    return [name for name, _ in pairs], [stamp for _, stamp in pairs]


def _has_five_columns(item: Item) -> bool:
    first = item.head(4096).strip().splitlines()[:1]
    return len(b"".join(first).split()) == 5


class Sidecars:
    def __init__(self, index: Index, params: Annotated) -> None:
        self._files = {key: Listed(index, params, f"{key}/") for key in _given(params)}
        self._is_yolo = index.meta.get("yolo", False)
        self.ragged = ["boxes", "box_labels"] if "boxes" in self._files else []

    def spans(self, places: Sequence[int]) -> Iterator[Span]:
        items = (listed[at] for listed in self._files.values() for at in places)
        return (item.whole() for item in items if 0 <= item.stamp.size <= decode.MAX_FILE)

    def _item(self, key: str, at: int) -> Item | None:
        item = self._files[key][at]
        if item.stamp == _ABSENT and key != "boxes":
            raise ValueError(f"{item} did not exist when the service started")
        return None if item.stamp == _ABSENT else item

    def read(self, at: int, size: tuple[int, ...]) -> dict[str, Array]:
        """The fields of one image, whose height and width are `size`."""
        fields: dict[str, Array] = {}
        for key in self._files:
            item = self._item(key, at)
            try:
                array = _load(item, key) if item else np.zeros(0)
                fields |= self._checked(key, array, size)
            except ValueError as error:
                raise ValueError(f"{item}: {error}") from None
        return fields

    def read_video(self, at: int, frames: Array, count: int, size: tuple[int, ...]) -> list[dict[str, Array]]:
        """The same for some of the `count` frames of a video."""
        rows: list[dict[str, Array]] = [{} for _ in frames]
        for key in self._files:
            item = self._item(key, at)
            array = np.load(item.path, "r", allow_pickle=False) if item else np.zeros((count, 0))
            if array.shape[:1] != (count,):
                raise ValueError(f"{item} has shape {array.shape}, and its video has {count} frames")
            for row, own in zip(rows, np.array(array[frames]), strict=True):
                row |= self._checked(key, own, size)
            if item:
                item.check()
        return rows

    def _checked(self, key: str, array: Array, size: tuple[int, ...]) -> dict[str, Array]:
        if key == "masks":
            if size not in (array.shape[:2], array.shape[-2:]):
                raise ValueError(f"the mask has shape {array.shape}, which does not match its image's {size}")
            return {"mask": array}
        columns = 2 if key == "keypoints" else 5 if self._is_yolo else 4
        rows = np.atleast_2d(array).astype(np.float32) if array.size else np.zeros((0, columns), np.float32)
        if rows.shape[-1] < columns or (key == "boxes" and self._is_yolo and rows.shape[-1] > columns):
            raise ValueError(f"it has {rows.shape[-1]} numbers a row, and {key} need {columns}")
        if key == "keypoints" and rows.shape[-1] > (4 if len(rows) > 1 else 3):
            raise ValueError(f"it has {rows.shape[-1]} numbers in a row; give each keypoint a row of its own")
        if key == "keypoints" or not self._is_yolo:
            return {FIELDS[key]: rows}
        if (rows[:, 0] % 1).any() or (np.abs(rows[:, 1:] - 0.5) > 0.55).any():
            raise ValueError("five columns are YOLO's: a class, then the centre and the size as shares of the image")
        centres, halves = rows[:, 1:3], rows[:, 3:] / 2
        corners = np.concatenate([centres - halves, centres + halves], 1) * np.array(size[::-1] * 2, np.float32)
        return {"boxes": corners, "box_labels": rows[:, 0].astype(np.int64)}


def _load(item: Item, key: str) -> Array:
    data, suffix = decode.read_image(item), layout.suffix(item.name)
    if suffix == ".npy":
        array: Array = np.load(io.BytesIO(data), allow_pickle=False)
        return array
    if key == "masks":
        return decode.decode_mask(data)
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig").rstrip("\x1a")
    if suffix != ".json":
        return _numbers(text, key)
    rows = json.loads(text)
    rows = rows.get(key, rows) if isinstance(rows, dict) else rows
    if not isinstance(rows, list) or any(isinstance(row, dict) for row in rows):
        raise ValueError(f"it must hold a list of rows of numbers, alone or under the key {key!r}")
    return np.array(rows, np.float32)


def _numbers(text: str, key: str) -> Array:
    rows: list[list[float]] = []
    for number, line in enumerate(text.splitlines(), 1):
        # Where a line has another separator, a comma between digits is a decimal mark.
        has_other = re.search(r"[;\t]|[^,\s] +[^,\s]", line.strip())
        cells = re.findall(r"[^\s;,\"]+", re.sub(r"(?<=\d),(?=\d)", ".", line) if has_other else line)
        if not cells or cells[0].startswith("#"):
            continue
        try:
            rows.append([float(cell) for cell in cells])
        except ValueError:
            if rows or any(cell[0] in "+-.0123456789" for cell in cells):
                raise ValueError(f"line {number} is not a row of numbers: {line!r:.80}") from None
            if not re.match(_HEADERS[key], re.sub(r"[\s;,]+", " ", re.sub(r'["_]', "", line)), re.IGNORECASE):
                wanted = "x, y" if key == "keypoints" else "x1, y1, x2, y2"
                raise ValueError(f"its header is {line!r:.80}, but its columns must start with {wanted}") from None
        if rows and len(rows[-1]) != len(rows[0]):
            raise ValueError(f"line {number} has {len(rows[-1])} numbers, and the first has {len(rows[0])}")
    return np.array(rows, np.float32)


def stacked(frames: list[dict[str, Array]]) -> dict[str, Array]:
    """The fields of a window. Boxes are padded to the fullest frame, with NaN and the label -1."""
    fields = {}
    for name in frames[0]:
        rows = [frame[name] for frame in frames]
        if name in ("boxes", "box_labels"):
            fields[name] = Padding(np.nan if name == "boxes" else -1, 1, False).stack(rows)
        elif len({row.shape for row in rows}) > 1:
            raise ValueError(f"its frames differ in the shape of {name}: {[row.shape for row in rows]}")
        else:
            fields[name] = np.stack(rows)
    return fields
