"""A COCO file of objects: their boxes, segmentations and keypoints."""

import codecs
import re
from array import array
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, printable
from batchwell_workers.formats.annotations.coco_masks import RunLengths, Segmentation, to_masks
from batchwell_workers.formats.annotations.objects import Objects, ObjectsBuilder, Size, save_names
from batchwell_workers.formats.images.reader import ImageReader
from batchwell_workers.storage.folders import Item
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.storage.text import decode_text, encoding_of, not_utf8, read_checked

MAX_FILE = 8 << 30
MAX_KEYPOINTS = 4096  # of one object

CocoField = Literal["masks", "keypoints", "area"]

_Whole = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_Pixels = Annotated[float, msgspec.Meta(ge=-1e9, le=1e9)]
_NULL = msgspec.Raw(b"null")


class _Image(msgspec.Struct, gc=False):
    id: _Whole | str
    file_name: str = ""
    coco_url: str | None = None  # LVIS has this in place of a file name
    height: _Pixels | None = None
    width: _Pixels | None = None


class _Category(msgspec.Struct):
    id: _Whole
    name: str | int | None = None


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[msgspec.Raw] = []  # decoded one by one, since all at once take ten times the file's size
    categories: list[_Category] = []


class _Owned(msgspec.Struct, gc=False):
    image_id: _Whole | str


class _Annotation(_Owned, gc=False):
    category_id: _Whole
    bbox: tuple[_Pixels, _Pixels, _Pixels, _Pixels]
    id: _Whole | str | None = None
    iscrowd: _Whole | bool | None = 0
    area: float | None = None
    segmentation: msgspec.Raw = _NULL
    keypoints: msgspec.Raw = _NULL


# Not strict, since converters write numbers as "12" and whole ones as 12.0.
_decode_owner = msgspec.json.Decoder(_Owned, strict=False).decode
_decode_annotation = msgspec.json.Decoder(_Annotation, strict=False).decode
_decode_segmentation = msgspec.json.Decoder(list[list[float]] | RunLengths | None, strict=False).decode
_decode_keypoints = msgspec.json.Decoder(list[_Pixels] | None, strict=False).decode
_unpack_segmentation = msgspec.msgpack.Decoder(Segmentation).decode


class CocoScan:
    """Parses a COCO file. `names` are the file names of its entries, and `save` stores the objects."""

    def __init__(self, item: Item, fields: Sequence[CocoField], index: IndexBuilder) -> None:
        self._item, self._fields, self._index = item, fields, index
        index.progress(f"reading {printable(item.name)}", 0, None)
        self._file = file = _parse(item)
        self.names = [image.file_name or (image.coco_url or "").rpartition("/")[2] for image in file.images]
        for noun, listed in (("images", file.images), ("categories", file.categories)):
            if twice := [id for id, count in Counter(str(each.id) for each in listed).items() if count > 1]:
                raise ConfigError(f"{item} has two {noun} with the id {twice[0]:.80}. Give each an id of its own.")
        self._entries = {str(image.id): entry for entry, image in enumerate(file.images)}
        self._classes = {each.id: str(each.id if each.name is None else each.name) for each in file.categories}
        self._objects = ObjectsBuilder(len(file.images), "box_labels", "iscrowd")
        self._objects.sizes[:] = np.reshape([(each.height or 0, each.width or 0) for each in file.images], (-1, 2))
        self._places, self._areas = array("q"), array("f")  # of each object; a place is an index in "annotations"
        self._segmentations, self._segmentation_starts = bytearray(), array("q", [0])
        self._keypoints, self._keypoint_starts = array("f"), array("q", [0])
        self._has_segmentations, self._ids = False, set[int | str]()

    def save(self, entries: Array) -> None:
        """Store the objects. `entries` gives each sample's place in `names`."""
        index, annotations = self._index, self._file.annotations
        for place in range(len(annotations)):
            if not place % 16384:
                index.progress(f"reading {printable(self._item.name)}", place, len(annotations))
            self._take(place, annotations[place])
        if annotations and not self._places:
            raise ConfigError(
                f"{self._item} has no annotation with a known image_id, a known category_id and a bbox. "
                f"{next(iter(self._objects.bad.values()), self._name(0))}."
            )
        annotations.clear()  # which frees the file's bytes
        self._objects.save(index, entries, lambda entry, number: self._name(self._places[number], entry))
        ids = [image.id for image in self._file.images]
        if all(isinstance(id, int) for id in ids):
            index.add("coco/ids", np.array(ids, np.int64), in_fingerprint=False)
        else:
            index.add_texts("coco/text ids", [str(id).encode() for id in ids], in_fingerprint=False)
        save_names(index, "box classes", self._classes)
        self._save_fields()
        saved = CocoObjects(index.opened(), self._fields, str(self._item))
        index.add_to_fingerprint(b"".join(map(saved.digest, range(len(entries)))))

    def _save_fields(self) -> None:
        index, counts = self._index, np.diff(self._keypoint_starts) // 3
        for field, is_there in (("masks", self._has_segmentations), ("keypoints", counts.any())):
            if field in self._fields and self._places and not (is_there or self._objects.bad):
                raise ConfigError(f"no annotation in {self._item} has {field}. Take {field!r} out of coco_fields.")
        if "masks" in self._fields:
            index.add("coco/segmentations", np.frombuffer(self._segmentations, np.uint8), in_fingerprint=False)
            index.add("coco/segmentations/starts", np.array(self._segmentation_starts), in_fingerprint=False)
            self._segmentations = bytearray()  # they are nearly as large as the file
        if "keypoints" in self._fields:
            index.add("coco/keypoints", np.frombuffer(self._keypoints, np.uint8), in_fingerprint=False)
            byte_starts = np.array(self._keypoint_starts) * self._keypoints.itemsize
            index.add("coco/keypoints/starts", byte_starts, in_fingerprint=False)
            index.scan_result.meta["keypoints"] = int(counts.max(initial=0))
        if "area" in self._fields:
            index.add("coco/area", np.array(self._areas, np.float32), in_fingerprint=False)

    def _name(self, place: int, entry: int | None = None) -> str:
        return f"annotations[{place}] in {self._item}" + ("" if entry is None else f", of {self.names[entry]:.200}")

    def _take(self, place: int, raw: msgspec.Raw) -> None:
        """Add one annotation. A faulty one makes its image a bad sample, since the image would lack an object."""
        try:
            annotation = _decode_annotation(raw)
            if (entry := self._entry_of(place, annotation)) is not None:
                self._add(place, entry, annotation)
        except ValueError as error:
            try:
                entry = self._entry_of(place, _decode_owner(raw))
            except msgspec.ValidationError as owner_error:
                raise ConfigError(f"{self._name(place)} belongs to no image: {owner_error}.") from None
            if entry is not None:
                self._objects.bad.setdefault(entry, f"{self._name(place, entry)}: {error}")

    def _entry_of(self, place: int, annotation: _Owned) -> int | None:
        if (entry := self._entries.get(str(annotation.image_id))) is None:
            example = f"{self._name(place)} has the image_id {annotation.image_id!r:.80}"
            self._objects.faults.add("annotations of an image that the file does not list, which are left out", example)
        return entry

    def _add(self, place: int, entry: int, annotation: _Annotation) -> None:
        left, top, width, height = annotation.bbox
        if width < 0 or height < 0:
            raise ValueError(f"its bbox {list(annotation.bbox)} has a negative width or height")
        if annotation.category_id not in self._classes:
            raise ValueError(f"its category_id {annotation.category_id} is not among the file's categories")
        keypoints = (_decode_keypoints(annotation.keypoints) or []) if "keypoints" in self._fields else []
        if len(keypoints) % 3 or len(keypoints) > 3 * MAX_KEYPOINTS:
            raise ValueError(
                f"its keypoints have {len(keypoints)} numbers, not three for each of up to {MAX_KEYPOINTS}"
            )
        if "masks" in self._fields:
            self._segmentations += msgspec.msgpack.encode(self._segmentation(place, entry, annotation))
            self._segmentation_starts.append(len(self._segmentations))
        self._keypoints.extend(keypoints)
        self._keypoint_starts.append(len(self._keypoints))
        self._areas.append(width * height if annotation.area is None else annotation.area)
        self._places.append(place)
        corners = (left, top, left + width, top + height)
        self._objects.add(entry, corners, annotation.category_id, int(annotation.iscrowd or 0))
        if annotation.id in self._ids:
            self._objects.faults.add("annotations that repeat an id, which are all served", self._name(place, entry))
        elif annotation.id is not None:
            self._ids.add(annotation.id)

    def _segmentation(self, place: int, entry: int, annotation: _Annotation) -> Segmentation:
        found: Segmentation = _decode_segmentation(annotation.segmentation) or []
        self._has_segmentations |= bool(found)
        if isinstance(found, RunLengths):
            return found
        if not found:
            self._objects.faults.add("objects with no segmentation, whose masks are empty", self._name(place, entry))
        whole = [polygon for polygon in found if len(polygon) >= 6 and not len(polygon) % 2]
        if len(whole) < len(found):
            kind = "polygons with under three points or with half a point, which are left out"
            self._objects.faults.add(kind, self._name(place, entry), len(found) - len(whole))
        return whole


def _parse(item: Item) -> _File:
    data = read_checked(item, MAX_FILE, "a COCO file")
    try:
        if encoding_of(data) not in ("utf-8", "utf-8-sig"):
            data = decode_text(data).encode()
        data = data.removeprefix(codecs.BOM_UTF8).rstrip(b"\x1a")
        return msgspec.json.decode(data, type=_File, strict=False)
    except UnicodeDecodeError:
        raise not_utf8(item) from None
    except (msgspec.ValidationError, RecursionError) as error:
        raise ConfigError(
            f"{item} is not a COCO file, with `images`, `annotations` and `categories`: {error}."
        ) from None
    except msgspec.DecodeError as error:
        at = int(found[1]) if (found := re.search(r"\(byte (\d+)\)", str(error))) else len(data)
        near = data[max(at - 40, 0) : at + 20].decode(errors="replace")
        raise ConfigError(f"{item} is not valid JSON: {error}, near {near!r}.") from None


class CocoObjects:
    """Reads what a CocoScan has stored."""

    def __init__(self, index: Index, fields: Sequence[CocoField], file: str) -> None:
        self._objects, self._file = Objects(index), file
        self._ids = index["coco/ids"] if "coco/ids" in index else index.texts("coco/text ids")
        self._segmentations = index.texts("coco/segmentations") if "masks" in fields else None
        self._keypoints = index.texts("coco/keypoints") if "keypoints" in fields else None
        self._keypoint_count = index.meta.get("keypoints", 0)
        if "area" in fields:
            self._objects.columns["area"] = index["coco/area"]
        self.ragged = list({**self._objects.columns, **dict.fromkeys(fields)})

    def image_id(self, id: int) -> int | str:
        found = self._ids[self._objects.entries[id]]
        return found.decode() if isinstance(found, bytes) else int(found)

    def read(self, id: int, size: Size, image: Item, images: ImageReader) -> dict[str, Any]:
        """Return the fields of a sample whose image has this size."""
        fields, own = self._objects.read(id, size, image, images, self._file), self._objects.of(id).tolist()
        fields["image_id"] = self.image_id(id)
        if self._segmentations is not None:
            try:
                fields["masks"] = to_masks([_unpack_segmentation(self._segmentations[at]) for at in own], *size)
            except ValueError as error:
                raise ValueError(f"{self._file}, image_id {fields['image_id']}: {error}") from None
        if self._keypoints is not None:
            # An object with fewer keypoints than others is filled up with unlabelled ones.
            fields["keypoints"] = np.zeros((len(own), self._keypoint_count, 3), np.float32)
            for row, at in zip(fields["keypoints"], own, strict=True):
                points = np.frombuffer(self._keypoints[at], np.float32).reshape(-1, 3)
                row[: len(points)] = points
        return fields

    def digest(self, id: int) -> bytes:
        """Return a value that changes whenever a sample's fields do."""
        stored = [each for each in (self._segmentations, self._keypoints) if each is not None]
        parts = (each[at] for each in stored for at in self._objects.of(id).tolist())
        return self._objects.digest(id, ascii((self.image_id(id), self._keypoint_count)).encode(), *parts)
