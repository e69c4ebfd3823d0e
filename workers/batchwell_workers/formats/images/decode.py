"""Decodes images to upright 8-bit RGB. The decoder is chosen by the bytes alone, never by a file's name."""

import io
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from batchwell._wire.frame import Array
from batchwell_workers.formats.images import jpeg, tiff
from batchwell_workers.formats.images.hints import Hint
from batchwell_workers.runtime import notes
from batchwell_workers.runtime.clock import clock
from batchwell_workers.storage import placeholders
from batchwell_workers.storage.folders import Item

MAX_PIXELS = 2**28
MAX_FILE = 2**30
MAX_PNG_METADATA = 2**26  # decompressed bytes in one text chunk or colour profile

Image.MAX_IMAGE_PIXELS = None  # MAX_PIXELS replaces this limit, and allows 200-megapixel photos
PngImagePlugin.MAX_TEXT_CHUNK = MAX_PNG_METADATA  # editors write more than Pillow's 1 MiB

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")
_PNG_ORIENTATION_SIGNS = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")

T = TypeVar("T")


class BadImage(ValueError):
    pass


def read_image(item: Item) -> bytes:
    if item.stamp.size > MAX_FILE:
        raise BadImage(f"the file has {item.stamp.size} bytes; the limit is {MAX_FILE}")
    return item.whole().read()


def image_size(data: bytes) -> tuple[int, int] | None:
    """Return the stored width and height from the header, or None if the data is not an image."""
    return _from_header(data, lambda image: image.size, None)


def band_count(data: bytes) -> int:
    return _from_header(data, lambda image: len(image.getbands()), 1)


def frame_count(data: bytes) -> int:
    """Return the number of frames of an animated GIF, PNG, WebP or AVIF. Any other image has one."""
    if jpeg.is_jpeg(data) or tiff.is_tiff(data):
        return 1
    return _from_header(data, lambda image: getattr(image, "n_frames", 1), 1)


def bit_depth(data: bytes) -> int:
    """Return the bits that the file stores for one band of a pixel, but at least 8."""
    if data.startswith(b"\x89PNG"):
        return max([8, *data[24:25]])
    return _from_header(data, _bit_depth, 8)


def _bit_depth(image: Image.Image) -> int:
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        return int(max(8, *image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (8,))))
    return 16 if image.mode.startswith("I") or (_pnm_maximum(image) or 0) > 255 else 8


def pnm_maximum(data: bytes) -> int | None:
    """Return the maximum value that a PNM file declares if Pillow rescales its values to the full range, else None."""
    return _from_header(data, _pnm_maximum, None)


def _pnm_maximum(image: Any) -> int | None:
    if image.format != "PPM" or image.mode == "1":
        return None
    decoder, _, _, arguments = image.tile[0]
    return arguments[-1] if decoder in ("ppm", "ppm_plain") else None


def orientation_of(data: bytes) -> int:
    """Return the EXIF orientation, from 1 to 8, by which the image is turned upright."""
    if jpeg.is_jpeg(data):
        found = jpeg.orientation_of(data)
    elif data.startswith(b"\x89PNG") and not any(sign in data for sign in _PNG_ORIENTATION_SIGNS):
        found = 1  # Pillow would decode all the pixels to see whether a tag follows them
    else:
        found = _from_header(data, lambda image: image.getexif().get(jpeg.ORIENTATION), None)
    return found if isinstance(found, int) and 1 <= found <= 8 else 1


def _from_header(data: bytes, fact: Callable[[Image.Image], T], default: T) -> T:
    """Apply `fact` to an image without decoding it. A damaged image gives `default`, and raises when it is decoded."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return fact(_identify(data))
    except Exception:
        return default


def _identify(data: bytes) -> Image.Image:
    Image.init()
    return Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])


def decode_image(data: bytes, hint: Hint | None = None, out: Array | None = None, lossy: bool = False) -> Array:
    """Return upright RGB, which may be `out`. `lossy` says that the user accepts losing alpha, pages and bands."""
    stage = clock.switch("decode")
    pixels = _decode_image(data, hint, out, lossy)
    clock.switch(stage)
    return pixels


def _decode_image(data: bytes, hint: Hint | None, out: Array | None, lossy: bool) -> Array:
    if size := jpeg.size(data):
        _check_size(*reversed(size))
        try:
            if (pixels := jpeg.decode(data, *size, hint, out)) is not None:
                return pixels
        except jpeg.Damaged as error:
            raise BadImage(f"the JPEG is truncated or damaged: {error}") from None
    if not lossy:
        _refuse_lost_pages_and_bands(data)
    image = open_image(data)
    if not lossy and _has_transparent_pixels(image):
        notes.add(
            "some images have transparent pixels. Alpha is dropped, so they show whatever colour is stored under them. "
            'decode = "stored" on the source keeps alpha, and decode = "rgb" ends this warning.'
        )
    return to_rgb(image)


def _refuse_lost_pages_and_bands(data: bytes) -> None:
    if tiff.is_tiff(data) and (held := tiff.beyond_one_picture(data)):
        raise BadImage(
            f"the TIFF has {held}, and all but one picture of three bands at most would be lost. "
            'Set decode = "stored" on the source to get them all, or decode = "rgb" to accept the loss'
        )


def _has_transparent_pixels(image: Image.Image) -> bool:
    if "transparency" in image.info:
        image = image.convert("RGBA")
    return "A" in image.getbands() and image.mode != "LAB" and np.asarray(image.getchannel("A")).min() == 0


def decode_mask(data: bytes, lossy: bool = False) -> Array:
    """Return the stored numbers of a palette or grey image, as H×W. A colour mask is returned as H×W×3."""
    if not lossy:
        _refuse_lost_pages_and_bands(data)
    image = open_image(data)
    if image.mode in ("RGBA", "LA") and _varies_only_in_alpha(np.asarray(image)):
        return np.asarray(image.getchannel("A"))
    if image.mode in ("LA", "PA"):
        return np.asarray(image.getchannel(0))
    if image.mode == "1":
        return to_bits(image)
    return np.asarray(image) if len(image.getbands()) == 1 else to_rgb(image)


def _varies_only_in_alpha(pixels: Array) -> bool:
    return bool(np.ptp(pixels[..., -1]) and not np.ptp(pixels[..., :-1], (0, 1)).any())


def to_bits(image: Image.Image) -> Array:
    """Return a one-bit image as uint8 zeros and ones. Pillow's own booleans hold the byte 255 for True."""
    return (np.asarray(image).view(np.uint8) > 0).view(np.uint8)


def open_image(data: bytes) -> Image.Image:
    """Return the first frame, loaded and upright, in the file's own mode."""
    if not data:
        raise BadImage("the file is empty")
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow would warn of corrupt EXIF tags for every sample
            image = _identify(data)
            _check_size(*image.size)
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
    except UnidentifiedImageError:
        raise BadImage(_why_unknown(data)) from None
    except (OSError, SyntaxError, EOFError) as error:
        raise BadImage(f"the image is truncated or damaged: {error}") from None
    return image


def _why_unknown(data: bytes) -> str:
    if stand_in := placeholders.describe(data):
        return f"it {stand_in}"
    if tiff.is_tiff(data):
        return 'the TIFF is damaged, or its pixels are not those of a picture. Try decode = "stored" on the source'
    if data[4:11] in (b"ftyphei", b"ftypmif"):
        return "it is a HEIC photo, which cannot be read. Convert it to JPEG or PNG, as with heif-convert"
    return f"it is no image of a known format, or its header is damaged ({data[:12]!r}...)"


def to_rgb(image: Image.Image) -> Array:
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow's own conversion would clip these to white
        grey = np.asarray(image)
        if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF") or grey.min() < 0 or grey.max() > 0xFFFF:
            raise BadImage(
                f'its pixels are {grey.dtype}, with no standard scale to 8 bits. Set decode = "stored" on the source'
            )
        return np.repeat((grey >> 8).astype(np.uint8)[..., None], 3, axis=2)
    image.info.pop("transparency", None)  # alpha is dropped, as torchvision drops it
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadImage(f"it has {width}×{height} pixels; the limit is {MAX_PIXELS} pixels an image")
