"""COCO's polygons and run-length codes as masks. They equal those of pycocotools, pixel for pixel."""

from collections.abc import Sequence

import msgspec
import numpy as np

from batchwell._wire.frame import Array

MAX_MASK_BYTES = 1 << 30  # of all masks of one image
MAX_OUTLINE = 1 << 20  # the pixels along one polygon

_FINE = 5  # COCO traces an outline on a grid that is this many times finer than the pixels


class RunLengths(msgspec.Struct):
    """Alternating runs of 0 and 1, down each column in turn. `size` is the height and the width."""

    size: tuple[int, int]
    counts: list[int] | str


Segmentation = list[list[float]] | RunLengths


def to_masks(segmentations: Sequence[Segmentation], height: int, width: int) -> Array:
    """Return a uint8 mask for each object, as N×H×W. Raises ValueError for a segmentation that does not fit."""
    if len(segmentations) * height * width > MAX_MASK_BYTES:
        raise ValueError(
            f"its {len(segmentations)} masks of {width}×{height} pixels exceed the limit of {MAX_MASK_BYTES:,} bytes"
        )
    masks = np.zeros((len(segmentations), height, width), np.uint8)
    for number, (mask, segmentation) in enumerate(zip(masks, segmentations, strict=True), 1):
        try:
            if isinstance(segmentation, RunLengths):
                _fill(mask, _run_ends(segmentation, height, width))
            else:
                for polygon in segmentation:
                    _fill(mask, _crossings(np.array(polygon).reshape(-1, 2), height, width))
        except ValueError as error:
            raise ValueError(f"the segmentation of its object {number} {error}") from None
    return masks


def _fill(mask: Array, changes: Array) -> None:
    """Set the pixels between each pair of `changes`, which are sorted positions in column-major order."""
    changes = changes[: len(changes) // 2 * 2]
    if not len(changes):
        return
    height = len(mask)
    left, right = int(changes[0]) // height, -(-int(changes[-1]) // height)
    runs = np.diff(np.concatenate([[left * height], changes, [right * height]]))
    values = (np.arange(len(runs)) % 2).astype(np.uint8)
    mask[:, left:right] |= np.repeat(values, runs).reshape(right - left, height).T


def _run_ends(code: RunLengths, height: int, width: int) -> Array:
    if code.size != (height, width):
        raise ValueError(f"has {code.size[1]}×{code.size[0]} pixels, and the image has {width}×{height}")
    runs = _decompress(code.counts) if isinstance(code.counts, str) else np.array(code.counts, np.float64)
    if (runs < 0).any() or runs.sum(dtype=np.float64) != height * width:
        raise ValueError(f"has run lengths that do not add up to its {width}×{height} pixels")
    return np.cumsum(runs, dtype=np.int64)


def _decompress(text: str) -> Array:
    """Decode the run lengths of a compressed code.

    A character holds five bits of a signed number, lowest first, and a sixth that says whether more follow. From the
    fourth on, a number is the difference to the run two places earlier.
    """
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0")
    if not len(codes) or codes.min() < 0 or codes.max() > 63 or codes[-1] & 32:
        raise ValueError("is no compressed run-length code")
    lasts = np.flatnonzero(codes & 32 == 0)
    lengths = np.diff(lasts, prepend=-1)
    firsts = lasts + 1 - lengths
    shifts = 5 * (np.arange(len(codes)) - np.repeat(firsts, lengths))
    runs: Array = np.add.reduceat((codes & 31) << shifts, firsts)
    runs -= (codes[lasts] >> 4) << (5 * lengths)  # the highest bit is the sign
    runs[1::2], runs[2::2] = np.cumsum(runs[1::2]), np.cumsum(runs[2::2])
    return runs


def _crossings(points: Array, height: int, width: int) -> Array:
    """Return the sorted column-major positions at which a polygon's outline crosses the middle of a pixel column."""
    if abs(points).max() > MAX_OUTLINE or abs(np.diff(points, axis=0)).max(1).sum() > MAX_OUTLINE:
        raise ValueError(f"has a polygon beyond the limit of {MAX_OUTLINE:,} pixels")
    x, y = _outline((points * _FINE + 0.5).astype(np.int64))
    moves = np.flatnonzero(x[1:] != x[:-1])
    columns, phases = np.divmod(np.minimum(x[moves], x[moves + 1]), _FINE)
    is_crossing = (phases == _FINE // 2) & (columns >= 0) & (columns < width)
    moves, columns = moves[is_crossing], columns[is_crossing]
    first_rows_below = (np.minimum(y[moves], y[moves + 1]) + _FINE // 2) // _FINE
    return np.sort(columns * height + np.clip(first_rows_below, 0, height))


def _outline(corners: Array) -> tuple[Array, Array]:
    """Return the x and the y of each grid point along a closed polygon.

    An edge is stepped along its longer axis. The other coordinate is computed from the edge's lower end, whichever
    way the edge runs, because that decides how it is rounded.
    """
    sides = np.concatenate([corners[1:], corners[:1]]) - corners
    is_steep = abs(sides[:, 1]) > abs(sides[:, 0])
    along, across = np.where(is_steep, sides.T[::-1], sides.T)
    is_backward, lengths = along < 0, abs(along)
    lower_ends = (corners + sides * is_backward[:, None]).T
    first_along, first_across = np.where(is_steep, lower_ends[::-1], lower_ends)
    slopes = across / np.where(lengths, along, 1)

    edges = np.repeat(np.arange(len(corners)), lengths + 1)
    lower_places = np.cumsum(lengths + 1) - 1 - np.where(is_backward, 0, lengths)
    steps = abs(np.arange(len(edges)) - lower_places[edges])
    stepped = first_along[edges] + steps
    rounded = (first_across[edges] + slopes[edges] * steps + 0.5).astype(np.int64)
    return np.where(is_steep[edges], rounded, stepped), np.where(is_steep[edges], stepped, rounded)
