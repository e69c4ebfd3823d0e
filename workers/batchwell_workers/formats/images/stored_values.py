"""Decoding an image to the numbers that it stores: every bit, band and page, in the file's own dtype."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image, ImageSequence

from batchwell._wire.frame import Array
from batchwell.errors import Error
from batchwell_workers.formats.images import decode, jpeg, tiff
from batchwell_workers.runtime.extras import need

MAX_VALUES = 4 * decode.MAX_PIXELS  # over all pages and bands


def decode_stored(data: bytes) -> Array:
    """Return H×W for one band, H×W×C for several, and P×H×W×C for several pages or frames. It is upright."""
    if tiff.is_tiff(data):
        return _decode_tiff(data)
    image = decode.open_image(data)
    if decode.frame_count(data) > 1:
        return _decode_animation(data)
    if len(image.getbands()) > 1 and decode.bit_depth(data) > 8:
        return _decode_deep_colour(data, str(image.format))
    if image.mode == "1":
        return decode.to_bits(image)
    pixels = np.asarray(image)
    if maximum := decode.pnm_maximum(data):
        pixels = np.rint(pixels * (maximum / (255 if image.mode in ("L", "RGB") else 65535))).astype(pixels.dtype)
    # Pillow holds a 16-bit PGM as int32, and older versions hold a 16-bit PNG so too.
    return pixels.astype(np.uint16, copy=False) if image.mode.startswith("I") else pixels


def _decode_deep_colour(data: bytes, format: str) -> Array:
    """Decode a colour image of more than 8 bits with imagecodecs, since Pillow keeps only the top 8 bits."""
    codec = {"PNG": "png", "JPEG2000": "jpeg2k"}.get(format)
    if codec is None:
        raise decode.BadImage(f"it is a {format} with more than 8 bits a colour. Save it as a PNG or a TIFF")
    codecs = need("imagecodecs", "images", f'decode = "stored" on a 16-bit colour {format}')
    with _as_bad_image():
        pixels: Array = getattr(codecs, f"{codec}_decode")(data)
    return jpeg.upright(pixels, decode.orientation_of(data))


def _decode_animation(data: bytes) -> Array:
    with _as_bad_image(), Image.open(io.BytesIO(data)) as image:
        _check_size((decode.frame_count(data), *image.size, 3))
        frames = np.stack([np.asarray(frame.convert("RGBA"))[..., :3] for frame in ImageSequence.Iterator(image)])
    return jpeg.upright_pages(frames, decode.orientation_of(data))


def _decode_tiff(data: bytes) -> Array:
    tifffile = need("tifffile", "images", 'decode = "stored" on a TIFF')
    with _as_bad_image(), tifffile.TiffFile(io.BytesIO(data)) as file:
        # In a stack that was written one page at a time, each page is a series of its own.
        every = [series for series in file.series if not (series.keyframe.is_reduced or series.keyframe.is_mask)]
        _check_size((sum(series.size for series in every),))
        parts = [_as_pages(series) for series in every]
        orientation = file.pages.first.tags.valueof("Orientation", 1)
    if len(kinds := dict.fromkeys(f"{part.dtype} {part.shape[1:]}" for part in parts)) > 1:
        raise decode.BadImage(f"its pages differ: {', '.join(list(kinds)[:3])}. Save each kind in a file of its own")
    pages = jpeg.upright_pages(np.concatenate(parts), orientation)
    if len(pages) > 1:
        return pages
    return pages[0, ..., 0] if pages.shape[-1] == 1 else pages[0]


def _as_pages(series: Any) -> Array:
    """Return a tifffile series as P×H×W×C, whether its bands are interleaved or stored plane by plane."""
    pixels, axes = series.asarray(), series.axes
    pixels = np.moveaxis(pixels, axes.index("S"), -1) if "S" in axes else pixels[..., None]
    pages: Array = pixels.reshape(-1, series.keyframe.imagelength, series.keyframe.imagewidth, pixels.shape[-1])
    return pages


def _check_size(shape: tuple[int, ...]) -> None:
    if (count := math.prod(shape)) > MAX_VALUES:
        raise decode.BadImage(f"it holds {count} values; the limit is {MAX_VALUES} over all pages and bands")


@contextmanager
def _as_bad_image() -> Iterator[None]:
    """Turn the many kinds of exception that the decoding libraries raise for a damaged file into BadImage."""
    try:
        yield
    except (Error, decode.BadImage):
        raise
    except Exception as error:
        if "imagecodecs" in str(error):  # tifffile needs it for most compressions
            need("imagecodecs", "images", 'decode = "stored" on a compressed TIFF')
        raise decode.BadImage(f"the image is truncated or damaged: {error}") from None
