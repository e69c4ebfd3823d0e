"""Encoded images to upright 8-bit RGB. The decoder is chosen by the bytes alone, never by a file's name."""

import io
import warnings
from collections.abc import Callable

import numpy as np
import simplejpeg
from PIL import Image, ImageOps, UnidentifiedImageError

from batchwell.frame import Array

MAX_PIXELS = 2**28
MAX_FILE = 2**30

Image.MAX_IMAGE_PIXELS = None  # MAX_PIXELS stands in for it, with room for 200-megapixel phones

_ORIENTATION = 0x0112
_DAMAGE = ("premature end", "bad huffman", "bad arithmetic", "instead of rst")  # libjpeg fills these in grey
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")


def _same(pixels: Array) -> Array:
    return pixels


_UPRIGHT: dict[object, Callable[[Array], Array]] = {
    2: lambda pixels: pixels[:, ::-1],
    3: lambda pixels: pixels[::-1, ::-1],
    4: lambda pixels: pixels[::-1],
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: pixels.swapaxes(0, 1)[:, ::-1],
    7: lambda pixels: pixels.swapaxes(0, 1)[::-1, ::-1],
    8: lambda pixels: pixels.swapaxes(0, 1)[::-1],
}


class BadImage(ValueError):
    pass


def decode_image(data: bytes) -> Array:
    if data.startswith(b"\xff\xd8") and (pixels := _decode_plain_jpeg(data)) is not None:
        return pixels
    return to_rgb(open_image(data))


def _decode_plain_jpeg(data: bytes) -> Array | None:
    """The fast way, which gives the same pixels as Pillow. None for the JPEGs that need Pillow."""
    try:
        height, width, colorspace, _ = simplejpeg.decode_jpeg_header(data)
        _check_size(width, height)
        pixels: Array = simplejpeg.decode_jpeg(data)
    except BadImage:
        raise
    except (ValueError, KeyError) as error:
        if any(sign in str(error).lower() for sign in _DAMAGE):
            raise BadImage(f"the JPEG is truncated or damaged: {error}") from None
        return None
    return None if colorspace in ("CMYK", "YCCK") else _UPRIGHT.get(_orientation(data), _same)(pixels)


def _orientation(data: bytes) -> object:
    at = 2
    while data[at : at + 1] == b"\xff" and data[at + 1] != 0xDA:  # the segments before the first scan
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4], "big")
        if data[at + 1] == 0xE1 and data[at + 4 : at + 10] == b"Exif\0\0":
            exif = Image.Exif()
            try:
                with warnings.catch_warnings(action="ignore"):
                    exif.load(data[at + 4 : end])
                    return exif.get(_ORIENTATION)
            except Exception:  # broken metadata does not make the pixels wrong
                return None
        at = end
    return None


def open_image(data: bytes) -> Image.Image:
    """The first frame, loaded and upright, in the file's own mode."""
    if not data:
        raise BadImage("the file is empty")
    Image.init()
    try:
        with warnings.catch_warnings(action="ignore"):  # of corrupt EXIF tags, once a sample
            image = Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])
            _check_size(*image.size)
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
    except UnidentifiedImageError:
        raise BadImage(f"it is no image of a known format, or its header is damaged ({data[:12]!r}...)") from None
    except (OSError, SyntaxError, EOFError) as error:
        raise BadImage(f"the image is truncated or damaged: {error}") from None
    return image


def to_rgb(image: Image.Image) -> Array:
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow's own conversion would clip these to white
        grey = np.asarray(image)
        if image.mode == "F" or grey.min() < 0 or grey.max() > 0xFFFF:
            raise BadImage(f"its pixels are {grey.dtype}, which has no one scale to 8 bits. Read it in a dataset.")
        return np.repeat((grey >> 8).astype(np.uint8)[..., None], 3, axis=2)
    image.info.pop("transparency", None)  # alpha is dropped, as torchvision drops it
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadImage(f"it has {width}×{height} pixels; the limit is {MAX_PIXELS} pixels an image")
