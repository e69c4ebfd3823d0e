"""Masks, keypoints, boxes and captions in files beside the images, or in a folder that mirrors theirs."""

import contextlib
import io
import json
import os
import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, printable
from batchwell_workers.batches.columns import Padding
from batchwell_workers.formats.annotations import known_classes, voc
from batchwell_workers.formats.annotations.objects import Objects, save_names
from batchwell_workers.formats.images import decode, pairing, reader, yolo
from batchwell_workers.formats.images.number_rows import parse_rows
from batchwell_workers.formats.images.reader import ImageReader
from batchwell_workers.storage import files, layout, listing, placeholders
from batchwell_workers.storage.files import Stamp
from batchwell_workers.storage.folders import Folder, Item, Span, is_url
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.storage.listing import Listed
from batchwell_workers.storage.text import decode_text
from batchwell_workers.usercode.context import Context

FIELDS = {
    "masks": "mask",
    "keypoints": "keypoints",
    "boxes": "boxes",
    "captions": "caption",
}  # config key -> field name
_TEXT = {".txt", ".csv"}
_ROWS = {".npy", ".json", *_TEXT}
_SUFFIXES: dict[str, list[Collection[str]]] = {  # a folder's files of a later kind count only if it has no earlier
    "masks": [layout.IMAGE_SUFFIXES | {".npy"}],
    "keypoints": [_ROWS],
    "boxes": [_ROWS, {".xml"}],
    "captions": [{".txt", ".caption"}],
}
_ABSENT = Stamp(-1, 0)


class Annotated(reader.ImageKeys, Protocol):
    """The config keys of a source that may have annotation files. They include keys of FIELDS."""

    @property
    def masks(self) -> str | None: ...
    @property
    def boxes(self) -> str | None: ...
    @property
    def yolo(self) -> yolo.KindWithPoses | None: ...
    def folder(self, text: str) -> Folder: ...


def _given(params: Annotated) -> dict[str, str]:
    return {key: getattr(params, key) for key in FIELDS if getattr(params, key, None)}


def image_reader(params: Annotated, context: Context, index: Index, more: Sequence[str] = ()) -> ImageReader:
    """Create the reader for the images and masks of a source with these keys, and with `more` fields from elsewhere."""
    fields = ["image", *(FIELDS[key] for key in _given(params)), *more]
    return ImageReader(params, context, fields, index, masks=["mask"])


def suffixes_beside(params: Annotated) -> set[str]:
    """Return the suffixes of the annotation files that lie beside the images."""
    return {layout.suffix(pattern) for pattern in _given(params).values() if "{stem}" in pattern}


def _beside(pattern: str, name: str) -> str:
    folder, base = posixpath.split(name)
    return posixpath.normpath(posixpath.join(folder, pattern.replace("{stem}", posixpath.splitext(base)[0])))


def claimed(params: Annotated, context: Context, root: Folder, names: Sequence[str]) -> set[str]:
    """Return the names that are masks, and so must not be served as images."""
    pattern = params.masks
    if not pattern:
        return set()
    if "{stem}" not in pattern:
        folder, ending = _mirror(params, context, pattern)
        inside = posixpath.relpath(str(folder), str(root))
        if ending and inside == ".":
            return {name for name in names if name.endswith(ending)}
        return {name for name in names if name.startswith(f"{inside}/")}
    masks = {mask for name in names if (mask := _beside(pattern, name)) != name}
    if "/" not in pattern and not re.match(r"\{stem\}\.\w+$", pattern):  # also a mask whose image is gone
        is_mask = re.compile(re.escape(pattern).replace(re.escape("{stem}"), ".+")).fullmatch
        masks |= {name for name in names if is_mask(posixpath.basename(name))}
    return masks


def _mirror(params: Annotated, context: Context, text: str) -> tuple[Folder, str]:
    """Return the folder that a key names, and the ending that it gives for the files."""
    text, ending = pairing.split_ending(text)
    return params.folder(text if is_url(text) else os.path.abspath(context.path(text))), ending


def scan(params: Annotated, context: Context, root: Folder, names: Sequence[str], index: IndexBuilder) -> None:
    """Find the annotation files of each image in `names`, and add them to the index."""
    for key, pattern in _given(params).items():
        folder, own, stamps = _find(params, context, root, key, pattern, names)
        present = [at for at, stamp in enumerate(stamps) if stamp != _ABSENT]
        if len(present) < len(names):
            first = stamps.index(_ABSENT)
            example = f"{printable(names[first])} has no {printable(folder.show(own[first]))}"
            if not present:
                usual = "{stem}.txt" if key == "captions" else "{stem}_mask.png"
                raise ConfigError(f'no file of {key} is found: {example}. Write it like "{usual}", or name a folder.')
            outcome = "have no boxes" if key == "boxes" else "are bad samples"
            index.note(f"{len(names) - len(present)} files lack their {key}, and {outcome}: {example}.")
        Listed.save(index, folder, list(map(os.fsencode, own)), np.array(stamps), f"{key}/")
        looked_at = [Item(folder, own[present[at]], stamps[present[at]]) for at in files.evenly(len(present), 128)]
        listing.add_bytes_to_fingerprint(index, looked_at, 4)
        if key == "masks":
            pictures = [item for item in looked_at if layout.suffix(item.name) != ".npy"]
            image_reader(params, context, index.opened()).inspect_files("mask", pictures, index)
            if classes := known_classes.mask_classes(str(looked_at[0])):
                save_names(index, "mask classes", classes)
        if key == "boxes" and layout.suffix(looked_at[0].name) == ".xml":
            if params.yolo:
                raise ConfigError(f"yolo is set, but {looked_at[0]} is XML. Leave yolo out.")
            items = [Item(folder, name, stamp) for name, stamp in zip(own, stamps, strict=True)]
            voc.scan(items, getattr(params, "box_classes", None), context.pinned is not None, index)
        elif key == "boxes":
            filled = [at for at in present if stamps[at].size]  # an image with no objects has an empty file
            sample = [Item(folder, own[filled[at]], stamps[filled[at]]) for at in reader.inspected(len(filled))]
            _scan_boxes(params, sample, index)


def _find(
    params: Annotated, context: Context, root: Folder, key: str, pattern: str, names: Sequence[str]
) -> tuple[Folder, list[str], list[Stamp]]:
    """Return the folder of a key's files, and the name and the stamp of each image's file, which may be absent."""
    if "{stem}" in pattern:
        own = [_beside(pattern, name) for name in names]
        return root, own, [stamp or _ABSENT for stamp in root.stamps(own)]
    folder, ending = _mirror(params, context, pattern)
    pairs = zip(names, pairing.pair(folder, ending, key, _SUFFIXES[key], names), strict=True)
    found = [pair or (posixpath.splitext(name)[0] + (ending or ".*"), _ABSENT) for name, pair in pairs]
    return folder, [name for name, _ in found], [stamp for _, stamp in found]


def _scan_boxes(params: Annotated, items: list[Item], index: IndexBuilder) -> None:
    """Find whether these files are YOLO's labels, and of which kind."""
    contents, kind = [], params.yolo
    texts = [item for item in items if layout.suffix(item.name) in _TEXT]
    for item in texts:
        with contextlib.suppress(ValueError, OSError):  # the error is reported when a batch needs the file
            contents.append(_rows(item, "boxes", even=False))
    rows = [row for own in contents if yolo.are_labels(own) for row in own]
    is_txt = any(layout.suffix(item.name) == ".txt" for item in texts)
    is_plain = is_txt and any(len(own[0]) == 5 for own in contents if own)
    if kind is None and (rows or is_plain):
        kind = yolo.kind_of(rows, str(texts[0].folder))
    index.scan_result.meta["yolo"] = kind
    has_more = any(len(row) > 5 for row in rows)
    if kind and (has_more or not is_plain):  # release 0.1.0 read only five columns in .txt files as YOLO's
        index.add_to_fingerprint(f"YOLO {kind}")
    if kind == "boxes" and has_more:
        index.note(
            "the YOLO labels have further numbers after each box, which are left out. If they are keypoints, "
            'yolo = "poses" on an `images` source serves them.'
        )
    if kind == "poses":
        shape = getattr(params, "keypoint_shape", None) or yolo.keypoint_shape(rows, f"the files of {params.boxes}")
        index.scan_result.meta["keypoint shape"] = list(shape)
        index.add_to_fingerprint(repr(tuple(shape)))
    if classes := getattr(params, "box_classes", None):
        if not kind and any(contents):
            raise ConfigError("box_classes is set, but these boxes have no classes, as YOLO's labels and XML have.")
        save_names(index, "box classes", dict(enumerate(classes)))


class Sidecars:
    def __init__(self, index: Index, params: Annotated, images: ImageReader) -> None:
        self._files = {key: Listed(index, params, f"{key}/") for key in _given(params)}
        self._images = images
        self._yolo: yolo.KindWithPoses | None = index.meta.get("yolo")
        self._keypoint_shape, self._classes = index.meta.get("keypoint shape"), len(index.meta.get("box classes", ()))
        self._objects = Objects(index) if "boxes" in self._files and "object fields" in index.meta else None
        self.ragged = ["boxes", "box_labels"] if "boxes" in self._files else []
        self.ragged += ["difficult"] if self._objects else ["keypoints"] if self._keypoint_shape else []

    def spans(self, places: Sequence[int]) -> Iterator[Span]:
        unread = (listed for key, listed in self._files.items() if key != "boxes" or not self._objects)
        items = (listed[at] for listed in unread for at in places)
        return (item.whole() for item in items if 0 <= item.stamp.size <= decode.MAX_FILE)

    def versions(self, at: int) -> list[object]:
        """Return values that change whenever an image's annotations may have."""
        found: list[object] = [self._yolo, *((str(listed[at]), listed[at].stamp) for listed in self._files.values())]
        if self._objects:
            return [*found, self._objects.digest(at)]
        return [*found, self._keypoint_shape, self._classes] if self._keypoint_shape or self._classes else found

    def _item(self, key: str, at: int) -> Item | None:
        item = self._files[key][at]
        if item.stamp == _ABSENT and key != "boxes":
            raise ValueError(f"{item} did not exist when the service started")
        return None if item.stamp == _ABSENT else item

    def read(self, at: int, size: tuple[int, ...], image: Item) -> dict[str, Any]:
        """Return the annotation fields of image number `at`. `image` is its file, and `size` its height and width."""
        fields: dict[str, Any] = {}
        for key in self._files:
            item = self._item(key, at)
            if key == "boxes" and self._objects:
                fields |= self._objects.read(at, size, image, self._images, item)
                continue
            try:
                if key == "captions" and item:
                    fields["caption"] = _caption(item)
                    continue
                if key == "boxes" and self._yolo:
                    fields |= self._from_yolo(_rows(item, key, even=False) if item else [], self._yolo, size)
                    continue
                array = self._load(item, key) if item else np.zeros(0)
                if key == "masks" and size not in (array.shape[:2], array.shape[-2:]):
                    self._images.check_masks(decode.read_image(image), size, {"mask": array})
                fields |= self._checked(key, array, size)
            except ValueError as error:
                raise ValueError(f"{item}: {error}") from None
        return fields

    def _from_yolo(self, rows: yolo.Rows, kind: yolo.KindWithPoses, size: tuple[int, ...]) -> dict[str, Array]:
        fields = yolo.to_boxes(rows, kind, size)
        if self._classes and (odd := [at for at, row in enumerate(rows) if not 0 <= row[0] < self._classes]):
            raise ValueError(
                f"its row {odd[0] + 1} has the class {rows[odd[0]][0]:.0f}, and box_classes names those from 0 to "
                f"{self._classes - 1}"
            )
        if self._keypoint_shape:
            fields["keypoints"] = yolo.to_keypoints(rows, self._keypoint_shape, size)
        return fields

    def read_video(self, at: int, frames: Array, count: int, size: tuple[int, ...]) -> list[dict[str, Array]]:
        """Return the annotation fields for each of `frames`, in a video that has `count` frames."""
        rows: list[dict[str, Array]] = [{} for _ in frames]
        for key in self._files:
            item = self._item(key, at)
            array = np.load(item.path, "r", allow_pickle=False) if item else np.zeros((count, 0))
            if array.shape[:1] != (count,):
                raise ValueError(f"{item} has shape {array.shape}, and its video has {count} frames")
            for row, own in zip(rows, np.array(array[frames]), strict=True):
                if key == "boxes" and self._yolo:
                    row |= yolo.to_boxes(own.reshape(-1, own.shape[-1] or 5).tolist(), self._yolo, size)
                else:
                    row |= self._checked(key, own, size)
            if item:
                item.check()
        return rows

    def _checked(self, key: str, array: Array, size: tuple[int, ...]) -> dict[str, Array]:
        if key == "masks":
            if size not in (array.shape[:2], array.shape[-2:]):
                raise ValueError(f"the mask has shape {array.shape}, which does not match its image's {size}")
            return {"mask": array}
        columns = 2 if key == "keypoints" else 4
        rows = np.atleast_2d(array).astype(np.float32) if array.size else np.zeros((0, columns), np.float32)
        if rows.shape[-1] < columns:
            raise ValueError(f"it has {rows.shape[-1]} numbers a row, and {key} need {columns}")
        if key == "keypoints" and rows.shape[-1] > (4 if len(rows) > 1 else 3):
            raise ValueError(f"it has {rows.shape[-1]} numbers in a row; give each keypoint a row of its own")
        if key == "boxes" and rows.ndim == 2 and rows.shape[-1] > 4 and yolo.are_labels(rows.tolist()):
            raise ValueError('it holds YOLO\'s labels. Set yolo = "boxes" or yolo = "polygons" on the source')
        return {FIELDS[key]: rows}

    def _load(self, item: Item, key: str) -> Array:
        if layout.suffix(item.name) == ".npy":
            return _array(item)
        if key == "masks":
            return self._images.read("mask", decode.read_image(item))
        return np.array(_rows(item, key), np.float32)


def _contents(item: Item) -> bytes:
    data = decode.read_image(item)
    if stand_in := placeholders.describe(data):
        raise ValueError(f"it {stand_in}")
    return data


def _caption(item: Item) -> str:
    try:
        return "\n".join(decode_text(_contents(item)).rstrip("\x1a").strip().splitlines())
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8. Save it as UTF-8") from None


def _array(item: Item) -> Array:
    array: Array = np.load(io.BytesIO(_contents(item)), allow_pickle=False)
    return array


def _rows(item: Item, key: str, even: bool = True) -> list[list[float]]:
    suffix = layout.suffix(item.name)
    if suffix == ".npy":
        array = _array(item)
        return np.atleast_2d(array).tolist() if array.size else []
    data = _contents(item)
    text = decode_text(data).rstrip("\x1a")
    if suffix != ".json":
        return parse_rows(text, key, even)
    rows = json.loads(text)
    rows = rows.get(key, rows) if isinstance(rows, dict) else rows
    if not isinstance(rows, list) or any(isinstance(row, dict) for row in rows):
        raise ValueError(f"it must hold a list of rows of numbers, alone or under the key {key!r}")
    return rows


def stacked(frames: list[dict[str, Array]]) -> dict[str, Array]:
    """Stack the annotations of a window's frames. Boxes are padded to the largest count, with NaN and the label -1."""
    fields = {}
    for name in frames[0]:
        rows = [frame[name] for frame in frames]
        if name in ("boxes", "box_labels", "difficult"):
            fields[name] = Padding(np.nan if name == "boxes" else -1, 1, False).stack(rows)
        elif len({row.shape for row in rows}) > 1:
            raise ValueError(f"its frames differ in the shape of {name}: {[row.shape for row in rows]}")
        else:
            fields[name] = np.stack(rows)
    return fields
