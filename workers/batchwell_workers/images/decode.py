"""Encoded images to upright 8-bit RGB. The decoder is chosen by the bytes alone, never by a file's name."""

import io
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from batchwell.frame import Array
from batchwell_workers.clock import clock
from batchwell_workers.images import jpeg
from batchwell_workers.images.hints import Hint
from batchwell_workers.storage.folders import Item

MAX_PIXELS = 2**28
MAX_FILE = 2**30

Image.MAX_IMAGE_PIXELS = None  # MAX_PIXELS stands in for it, with room for 200-megapixel phones

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF", "JPEG2000")


class BadImage(ValueError):
    pass


def read_image(item: Item) -> bytes:
    if item.stamp.size > MAX_FILE:
        raise BadImage(f"the file has {item.stamp.size} bytes; the limit is {MAX_FILE}")
    return item.whole().read()


def image_size(data: bytes) -> tuple[int, int] | None:
    """Width and height as stored, from the header alone. None for what is no image."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return _identify(data).size
    except (OSError, SyntaxError, EOFError, ValueError):
        return None


def _identify(data: bytes) -> Image.Image:
    Image.init()
    return Image.open(io.BytesIO(data), formats=[name for name in _FORMATS if name in Image.OPEN])


def decode_image(data: bytes, hint: Hint | None = None, out: Array | None = None) -> Array:
    """The result may be `out`."""
    stage = clock.switch("decode")
    pixels = _decode_image(data, hint, out)
    clock.switch(stage)
    return pixels


def _decode_image(data: bytes, hint: Hint | None, out: Array | None) -> Array:
    if size := jpeg.size(data):
        _check_size(*reversed(size))
        try:
            if (pixels := jpeg.decode(data, *size, hint, out)) is not None:
                return pixels
        except jpeg.Damaged as error:
            raise BadImage(f"the JPEG is truncated or damaged: {error}") from None
    return to_rgb(open_image(data))


def decode_mask(data: bytes) -> Array:
    """The stored numbers of a palette or grey image, as H×W. A mask in colours stays H×W×3."""
    image = open_image(data)
    if (
        image.mode in ("RGBA", "LA")
        and np.ptp(np.asarray(image)[..., -1])
        and not np.ptp(np.asarray(image)[..., :-1], (0, 1)).any()
    ):
        return np.asarray(image.getchannel("A"))
    if image.mode in ("1", "LA", "PA"):
        return (
            np.asarray(image.getchannel(0))
            if image.mode != "1"
            else (np.asarray(image).view(np.uint8) > 0).view(np.uint8)
        )
    return np.asarray(image) if len(image.getbands()) == 1 else to_rgb(image)


def open_image(data: bytes) -> Image.Image:
    """The first frame, loaded and upright, in the file's own mode."""
    if not data:
        raise BadImage("the file is empty")
    try:
        with warnings.catch_warnings(action="ignore"):  # of corrupt EXIF tags, once a sample
            image = _identify(data)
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
        if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF") or grey.min() < 0 or grey.max() > 0xFFFF:
            raise BadImage(f"its pixels are {grey.dtype}, which has no one scale to 8 bits. Read it in a dataset.")
        return np.repeat((grey >> 8).astype(np.uint8)[..., None], 3, axis=2)
    image.info.pop("transparency", None)  # alpha is dropped, as torchvision drops it
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise BadImage(f"it has {width}×{height} pixels; the limit is {MAX_PIXELS} pixels an image")
