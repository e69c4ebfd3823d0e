"""Masks, keypoints, boxes and captions in files beside the images, or in a folder that mirrors theirs."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from batchwell._wire.frame import Array
from batchwell_workers.batches.columns import Padding
from batchwell_workers.formats.annotations.objects import Objects
from batchwell_workers.formats.images import decode, reader, yolo
from batchwell_workers.formats.images.reader import ImageReader
from batchwell_workers.formats.images.sidecar_files import map_array, read_array, read_caption, read_rows
from batchwell_workers.storage import layout
from batchwell_workers.storage.files import Stamp
from batchwell_workers.storage.folders import Folder, Item, Span
from batchwell_workers.storage.index import Index
from batchwell_workers.storage.listed import Listed
from batchwell_workers.usercode.context import Context

# The field that each config key gives.
FIELDS = {"masks": "mask", "keypoints": "keypoints", "boxes": "boxes", "captions": "caption"}
ABSENT = Stamp(-1, 0)  # of a file that does not exist


class Annotated(reader.ImageKeys, Protocol):
    """The config keys of a source that may have annotation files. They include keys of FIELDS."""

    @property
    def masks(self) -> str | None: ...
    @property
    def boxes(self) -> str | None: ...
    @property
    def yolo(self) -> yolo.KindWithPoses | None: ...
    def folder(self, text: str) -> Folder: ...


def given_keys(params: Annotated) -> dict[str, str]:
    return {key: getattr(params, key) for key in FIELDS if getattr(params, key, None)}


def image_reader(params: Annotated, context: Context, index: Index, more: Sequence[str] = ()) -> ImageReader:
    """Create the reader for the images and masks of a source with these keys, and with `more` fields from elsewhere."""
    fields = ["image", *(FIELDS[key] for key in given_keys(params)), *more]
    return ImageReader(params, context, fields, index, masks=["mask"])


class Sidecars:
    """Reads the annotation files that `sidecar_scan.scan` has found."""

    def __init__(self, index: Index, params: Annotated, images: ImageReader) -> None:
        self._files = {key: Listed(index, params, f"{key}/") for key in given_keys(params)}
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
        if item.stamp == ABSENT and key != "boxes":
            raise ValueError(f"{item} did not exist when the service started")
        return None if item.stamp == ABSENT else item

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
                    fields["caption"] = read_caption(item)
                    continue
                if key == "boxes" and self._yolo:
                    fields |= self._from_yolo(read_rows(item, key, even=False) if item else [], self._yolo, size)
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
            array = map_array(item) if item else np.zeros((count, 0))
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
            return read_array(item)
        if key == "masks":
            return self._images.read("mask", decode.read_image(item))
        return np.array(read_rows(item, key), np.float32)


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
