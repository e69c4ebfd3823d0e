"""The fast JPEG decoder. It gives the same pixels as Pillow, and leaves unusual files to Pillow."""

import re
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image

from batchwell._wire.frame import Array
from batchwell_workers.formats.images.hints import Hint, Shrink

SCALED_FROM = 2_000_000  # pixels. Smaller images gain little, since reading the coefficients costs the same
_MARGIN = 2  # the resize must still shrink by this factor, so that its filter, not the DCT, decides the pixels
_EXIF, _RESTARTS, _SCAN = 0xE1, 0xDD, 0xDA
_SEQUENTIAL = (0xC0, 0xC1)
ORIENTATION = 0x0112
_XMP = b"http://ns.adobe.com/xap/1.0/\0"
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')
_TURNED = (5, 6, 7, 8)
_DAMAGE = ("premature end", "bad huffman", "bad arithmetic", "instead of rst")  # libjpeg fills these in grey
_UPRIGHT: dict[object, Callable[[Array], Array]] = {
    2: lambda pixels: pixels[:, ::-1],
    3: lambda pixels: pixels[::-1, ::-1],
    4: lambda pixels: pixels[::-1],
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: pixels.swapaxes(0, 1)[:, ::-1],
    7: lambda pixels: pixels.swapaxes(0, 1)[::-1, ::-1],
    8: lambda pixels: pixels.swapaxes(0, 1)[::-1],
}


class Damaged(ValueError):
    pass


class _Segments(NamedTuple):
    orientation: object
    height_at: int | None  # the byte offset of the height, if decoding this file can stop early
    is_from_xmp: bool  # whether the orientation came from the XMP tag


def is_jpeg(data: bytes) -> bool:
    return data.startswith(b"\xff\xd8")


def orientation_of(data: bytes) -> object:
    """Return the EXIF orientation tag. Like Pillow, fall back to the XMP tag if EXIF has none."""
    return _read_segments(data).orientation


def is_turned_by_xmp(data: bytes) -> bool:
    if size(data) is None:
        return False
    segments = _read_segments(data)
    return segments.is_from_xmp and segments.orientation in _UPRIGHT


def upright(pixels: Array, orientation: object) -> Array:
    """Return a view of `pixels` that is turned by this EXIF orientation. The first axes are height and width."""
    return _UPRIGHT[orientation](pixels) if orientation in _UPRIGHT else pixels


def upright_pages(pages: Array, orientation: object) -> Array:
    """Like `upright`, for P×H×W×C."""
    return np.moveaxis(upright(np.moveaxis(pages, 0, 2), orientation), 2, 0)


def size(data: bytes) -> tuple[int, int] | None:
    """Return the stored height and width, or None if the data is not a JPEG that `decode` supports."""
    if not is_jpeg(data):
        return None
    try:
        height, width, colorspace, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):
        return None
    return None if colorspace in ("CMYK", "YCCK") else (height, width)


def decode(data: bytes, height: int, width: int, hint: Hint | None, out: Array | None = None) -> Array | None:
    """Decode a JPEG to upright RGB, or return None if Pillow should try.

    Depending on `hint`, the result may already be shrunk, or be black below the lines that are needed. It is decoded
    into `out` if that has the right shape.
    """
    orientation, height_at, _ = _read_segments(data)
    if isinstance(hint, Shrink) and (small := _decode_scaled(data, height, width, orientation, hint)) is not None:
        return small
    lines = None if isinstance(hint, Shrink) else hint
    if out is None or out.shape != (height, width, 3) or orientation in _UPRIGHT:
        out = np.empty((height, width, 3), np.uint8)
    if lines and height_at and orientation not in _UPRIGHT:
        needed = lines(height, width) + 2  # colour is interpolated from the neighbouring lines
        if needed + 16 < height and (top := _decode_top(data, height_at, needed, out)) is not None:
            return top
    try:
        simplejpeg.decode_jpeg(data, buffer=out.reshape(-1))
    except ValueError as error:
        if any(sign in str(error).lower() for sign in _DAMAGE):
            raise Damaged(str(error)) from None
        return None
    return upright(out, orientation)


def _decode_scaled(data: bytes, height: int, width: int, orientation: object, shrink: Shrink) -> Array | None:
    """Decode at 1/2, 1/4 or 1/8 scale in the DCT, and then resize. Returns None if a full decode is needed."""
    turn = -1 if orientation in _TURNED else 1
    size = shrink.size(*(height, width)[::turn])[::turn]
    factor = next((n for n in (8, 4, 2) if min(height / size[0], width / size[1]) >= n * _MARGIN), 1)
    if height * width < SCALED_FROM or factor == 1:
        return None
    rows, columns = -(-height // factor), -(-width // factor)
    try:
        pixels = simplejpeg.decode_jpeg(data, min_height=rows, min_width=columns)
    except ValueError:
        return None
    if pixels.shape[:2] != (rows, columns):
        return None
    pixels = shrink.resample(pixels, (height / factor, width / factor), (size[0], size[1]))
    return upright(pixels, orientation)


def _decode_top(data: bytes, height_at: int, needed: int, pixels: Array) -> Array | None:
    """Decode only the top `needed` lines, by changing the height in the header. Returns None if that fails."""
    needed = -(-needed // 16) * 16
    shortened = bytearray(data)
    shortened[height_at : height_at + 2] = needed.to_bytes(2, "big")
    try:
        simplejpeg.decode_jpeg(shortened, buffer=pixels.reshape(-1))
    except ValueError as error:
        # libjpeg reports only its first warning, so this warning means that the decoded lines were undamaged.
        if not str(error).endswith("extraneous bytes before marker 0xd9"):
            return None
    pixels[needed:] = 0
    return pixels


def _read_segments(data: bytes) -> _Segments:
    at, exif, xmp, height_at, restarts = 2, None, None, None, False
    while at + 4 < len(data) and data[at] == 0xFF and (marker := data[at + 1]) != _SCAN:
        if marker == 0xFF:  # a fill byte
            at += 1
            continue
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4], "big")
        if marker == _EXIF and exif is None and data.startswith(b"Exif\0\0", at + 4):
            exif = data[at + 4 : end]
        elif marker == _EXIF and data.startswith(_XMP, at + 4):
            xmp = _XMP_ORIENTATION.search(data, at, end)
        height_at = at + 5 if marker in _SEQUENTIAL else height_at
        restarts = restarts or marker == _RESTARTS
        at = end
    height_at = None if restarts else height_at
    orientation = _exif_orientation(exif) if exif else None
    if orientation is None and xmp:
        return _Segments(int(xmp[1]), height_at, is_from_xmp=True)
    return _Segments(orientation, height_at, is_from_xmp=False)


def _exif_orientation(segment: bytes) -> object:
    exif = Image.Exif()
    try:
        with warnings.catch_warnings(action="ignore"):
            exif.load(segment)
            return exif.get(ORIENTATION)
    except Exception:  # broken metadata does not make the pixels wrong
        return None
