"""Finds a TIFF's extra pages and bands from its tags alone."""

import io
import struct
import warnings
from collections.abc import Iterator

from PIL import TiffImagePlugin as tags

MAX_PAGES = 65_536

_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_NEW_SUBFILE_TYPE = 254
_OVERVIEW_OR_MASK = 0b101  # bits of that tag, which mark a smaller copy of a page or its transparency
_COLOUR_BANDS = {2: 3, 5: 4, 6: 3, 8: 3, 9: 3, 10: 3}  # by photometric interpretation. Grey and palette have one
_ALPHA = (1, 2)  # values of ExtraSamples


def is_tiff(data: bytes) -> bool:
    return data.startswith(_MAGIC)


def beyond_one_picture(data: bytes) -> str | None:
    """Describe the pages and bands that an RGB picture would lack, as in "5 pages". None if there are none."""
    pages = list(_pages(data))
    if not pages:
        return None
    bands = pages[0].get(tags.SAMPLESPERPIXEL, 1)
    colour = _COLOUR_BANDS.get(pages[0].get(tags.PHOTOMETRIC_INTERPRETATION, 1), 1)
    alpha = any(kind in _ALPHA for kind in pages[0].get(tags.EXTRASAMPLES, ()))
    parts = [f"{len(pages)} pages"] if len(pages) > 1 else []
    if isinstance(bands, int) and bands > colour + alpha:
        parts.append(f"{bands} bands")
    return " of ".join(parts) or None


def _pages(data: bytes) -> Iterator[tags.ImageFileDirectory_v2]:
    """Yield the tags of each full-size page. Stops silently at damage, which the decoder reports later."""
    file, seen = io.BytesIO(data), {0}
    header = data[:16] if b"+" in data[2:4] else data[:8]
    try:
        offset = tags.ImageFileDirectory_v2(header).next
        while offset not in seen and offset < len(data) and len(seen) <= MAX_PAGES:
            seen.add(offset)
            file.seek(offset)
            page = tags.ImageFileDirectory_v2(header)
            with warnings.catch_warnings(action="ignore"):
                page.load(file)
                kind = page.get(_NEW_SUBFILE_TYPE, 0)
            if tags.IMAGEWIDTH in page and not (isinstance(kind, int) and kind & _OVERVIEW_OR_MASK):
                yield page
            offset = page.next
    except (OSError, SyntaxError, ValueError, struct.error):
        return
