"""Reading a source's images as its keys `decode` and `orientation` ask, and warning of what would be lost."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, suggest
from batchwell_workers.formats.images import decode, jpeg, tiff
from batchwell_workers.formats.images.hints import Hint
from batchwell_workers.formats.images.stored_values import decode_stored
from batchwell_workers.runtime import notes
from batchwell_workers.storage import files, placeholders
from batchwell_workers.storage.folders import Item, LocalFolder
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.usercode.context import Context

DecodeMode = Literal["rgb", "stored"]
Decode = DecodeMode | dict[str, DecodeMode] | None  # for all image fields, or for each by name
Orientation = Literal["upright", "stored"] | None

INSPECTED_IMAGES = 128
INSPECTED_BYTES = 32 << 20

_HEAD = 128 << 10  # bytes that hold the header of nearly any JPEG
_UNDO_TURN = {6: 8, 8: 6}  # every other EXIF orientation undoes itself


class ImageKeys(Protocol):
    @property
    def decode(self) -> Decode: ...
    @property
    def orientation(self) -> Orientation: ...


class ImageReader:
    """Decodes the image fields of one source.

    A source calls `inspect` while it scans, so that most warnings come at start-up. `read` gives the same warnings
    for images that the inspection did not see.
    """

    def __init__(
        self, keys: ImageKeys, context: Context, fields: Collection[str], index: Index, masks: Collection[str] = ()
    ) -> None:
        """`fields` names every field of a sample. `masks` names fields that are masks regardless of `annotations`."""
        self._keys, kinds = keys, context.annotations
        self._masks = [name for name in fields if name in masks or kinds.get(name) == "mask"]
        self._is_annotated = any(name.partition("/")[0] in fields for name in (*kinds, *masks))
        self._given_at_start = index.meta.get("image warnings", [])
        for name in keys.decode if isinstance(keys.decode, dict) else ():
            if name not in fields:
                raise ConfigError(f"decode names {name!r}, which is no field. {suggest(name, fields)}")

    def inspect(self, field: str, images: Iterable[bytes], index: IndexBuilder) -> None:
        """Inspect some of a field's images: give warnings, and add the way they are read to the fingerprint.

        The keys themselves stay out of the fingerprint, so that setting one to end a warning keeps saved states valid.
        """
        mode, changes, stand_ins = self._mode(field), set(), []
        for data in images:
            stand_ins.append(placeholders.describe(data))
            for warning in self._warnings(field, data):
                index.note(warning)
                index.scan_result.meta.setdefault("image warnings", []).append(warning)
            # Release 0.1.0 served these images differently, so a state that it saved must not resume silently.
            if mode is None and tiff.is_tiff(data) and tiff.beyond_one_picture(data):
                changes.add("refuses a TIFF's lost pages and bands")
            if not self._is_mask(field) and jpeg.is_turned_by_xmp(data):
                changes.add("turns by XMP")
        if stand_ins and all(stand_ins):
            raise ConfigError(f"every image of {field!r} that was looked at {stand_ins[0]}.")
        if mode == "stored":
            changes.add("stored values")
        if self._keys.orientation == "stored":
            changes.add("stored orientation")
        index.add_to_fingerprint(*(f"{field}: {change}" for change in sorted(changes)))

    def inspect_files(self, field: str, items: Sequence[Item], index: IndexBuilder) -> None:
        """Call `inspect` on as many of these files as the limits allow."""
        chosen = [items[at] for at in within_limits([item.stamp.size for item in items])]
        if chosen:
            chosen[0].folder.expect(item.whole() for item in chosen)
        self.inspect(field, filter(None, map(_contents, chosen)), index)

    def read(self, field: str, data: bytes, hint: Hint | None = None, out: Array | None = None) -> Array:
        """Decode one image of a field. `hint` and `out` are as for `decode_image`."""
        for warning in self._warnings(field, data):
            if warning not in self._given_at_start:
                notes.add(warning)
        mode = self._mode(field)
        turn = decode.orientation_of(data) if self._keys.orientation == "stored" else 1
        if mode == "stored":
            pixels = decode_stored(data)
        elif self._is_mask(field):
            pixels = decode.decode_mask(data, lossy=mode == "rgb")
        else:
            pixels = decode.decode_image(data, hint if turn == 1 else None, out, lossy=mode == "rgb")
        if turn == 1:
            return pixels
        back = _UNDO_TURN.get(turn, turn)
        return jpeg.upright_pages(pixels, back) if pixels.ndim == 4 else jpeg.upright(pixels, back)

    def size_of(self, field: str, data: bytes) -> tuple[int, int] | None:
        """Return the height and width that `read` would give, if the header alone makes that certain."""
        if jpeg.is_jpeg(data):
            size = jpeg.size(data)
        else:
            stored = decode.image_size(data) if data.startswith((b"\x89PNG", b"RIFF")) else None
            size = stored and (stored[1], stored[0])
        if size is None or self._mode(field) == "stored" or size[0] * size[1] > decode.MAX_PIXELS:
            return None
        is_turned = self._keys.orientation != "stored" and decode.orientation_of(data) >= 5
        return (size[1], size[0]) if is_turned else size

    def size_of_file(self, field: str, item: Item) -> tuple[int, int] | None:
        """Like `size_of`. A JPEG on a disk is not read to its end; a remote file has been prefetched whole anyway."""
        head = item.head(_HEAD) if isinstance(item.folder, LocalFolder) else b""
        return self.size_of(field, head if jpeg.size(head) else decode.read_image(item))

    def check_masks(self, data: bytes, size: tuple[int, ...], fields: Mapping[str, Any]) -> None:
        """Raise a ValueError if a mask among `fields` fits its image only in the other orientation.

        `data` is the encoded image, and `size` is its height and width as it was read.
        """
        for name in self._masks:
            shape = np.shape(fields.get(name, ()))
            sizes = (shape[:2], shape[-2:])
            if size not in sizes and size[::-1] in sizes and (advice := self.advise_turn(data, "the mask was")):
                raise ValueError(f"{name!r} has shape {shape}, and its image {size}. {advice}.")

    def advise_turn(self, data: bytes, subject: str = "its annotations were") -> str:
        """Explain why an image's annotations have its sides swapped, or return "" if it has no tag that turns it."""
        if (turn := decode.orientation_of(data)) < 5:
            return ""
        other = "upright" if self._keys.orientation == "stored" else "stored"
        return (
            f"The image has the EXIF tag Orientation = {turn}, and {subject} drawn on its {other} pixels. "
            f'Set orientation = "{other}" on the source'
        )

    def _mode(self, field: str) -> DecodeMode | None:
        given = self._keys.decode
        return given.get(field) if isinstance(given, dict) else given

    def _is_mask(self, field: str) -> bool:
        return field in self._masks

    def _warnings(self, field: str, data: bytes) -> list[str]:
        warnings = []
        if self._mode(field) is None and (loss := self._loss(field, data)):
            warnings.append(
                f'{field!r} has {loss}. For the stored values, set decode = {{ "{field}" = "stored" }} on the source; '
                '"rgb" in its place ends this warning.'
            )
        if self._is_mask(field):
            if self._mode(field) is None and jpeg.is_jpeg(data):
                warnings.append(
                    f"the masks of {field!r} include JPEG files, whose compression makes up class numbers along every "
                    f'edge. Save them as PNG. decode = {{ "{field}" = "stored" }} on the source ends this warning.'
                )
        elif self._is_annotated and self._keys.orientation is None and decode.orientation_of(data) > 1:
            warnings.append(
                f"some images of {field!r} are turned upright by their EXIF Orientation tag, and their annotations are "
                'not. If those were drawn on the stored pixels, set orientation = "stored" on the source; if on the '
                'upright picture, orientation = "upright" ends this warning.'
            )
        return warnings

    def _loss(self, field: str, data: bytes) -> str | None:
        if jpeg.is_jpeg(data):  # the common case, and a JPEG has no frames or bits to lose
            return None
        if decode.frame_count(data) > 1:
            return "animated images, of which only the first frame is served"
        if decode.bit_depth(data) > 8 and not (self._is_mask(field) and decode.band_count(data) == 1):
            return "16-bit images, which are reduced to 8-bit RGB"
        return None


def picture_size(pixels: Array) -> tuple[int, ...]:
    """Return the height and width of an array that `ImageReader.read` returned."""
    return pixels.shape[1:3] if pixels.ndim == 4 else pixels.shape[:2]


def inspected(count: int) -> list[int]:
    """Return the indices of the images that a scan inspects, out of `count`."""
    return files.evenly(count, INSPECTED_IMAGES)


def within_limits(sizes: Sequence[int]) -> list[int]:
    """Return evenly spaced indices of as many images as a scan may read. A negative size marks a missing file."""
    present = [at for at, size in enumerate(sizes) if 0 <= size <= decode.MAX_FILE]
    total = max(sum(sizes[at] for at in present), 1)
    return [present[at] for at in files.evenly(len(present), max(2, len(present) * INSPECTED_BYTES // total))]


def _contents(item: Item) -> bytes | None:
    try:
        return item.whole().read()
    except OSError:  # the error is reported, with the sample's id, when a batch needs the file
        return None
