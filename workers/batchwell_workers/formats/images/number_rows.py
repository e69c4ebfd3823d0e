"""Rows of numbers in a text file, as annotation tools, scripts and spreadsheets write them."""

import contextlib
import math
import re

_PLAIN = re.compile(r"[0-9. \r\n-]*")
_HEADERS = {"keypoints": r"x y\b", "boxes": r"(x[01] y[01] x[12] y[12]|xmin ymin xmax ymax|left top right bottom)\b"}


def parse_rows(text: str, key: str, even: bool = True) -> list[list[float]]:
    """Parse the rows of an annotation file. `key` is "keypoints" or "boxes". With `even`, all must have one length."""
    if _PLAIN.fullmatch(text):  # as programs write them, which needs none of the care below
        with contextlib.suppress(ValueError):
            plain = [list(map(float, cells)) for line in text.splitlines() if (cells := line.split())]
            if math.isfinite(sum(map(sum, plain))) and (not even or len(set(map(len, plain))) < 2):
                return plain
    rows: list[list[float]] = []
    for number, line in enumerate(text.splitlines(), 1):
        # Where a line has another separator, a comma between digits is a decimal mark.
        has_other = re.search(r"[;\t]|[^,\s] +[^,\s]", line.strip())
        cells = re.findall(r"[^\s;,\"]+", re.sub(r"(?<=\d),(?=\d)", ".", line) if has_other else line)
        if not cells or cells[0].startswith("#"):
            continue
        if re.search(r"[^\s;,]\s*([;,])\s*\1[\s;,]*[^\s;,]", line):  # the numbers after it would move left
            raise ValueError(f"line {number} has an empty cell between two numbers: {line!r:.80}")
        try:
            rows.append([float(cell) for cell in cells])
        except ValueError:
            if rows or any(cell[0] in "+-.0123456789" for cell in cells):
                raise ValueError(f"line {number} is not a row of numbers: {line!r:.80}") from None
            if not re.match(_HEADERS[key], re.sub(r"[\s;,]+", " ", re.sub(r'["_]', "", line)), re.IGNORECASE):
                wanted = "x, y" if key == "keypoints" else "x1, y1, x2, y2"
                raise ValueError(f"its header is {line!r:.80}, but its columns must start with {wanted}") from None
        if key == "boxes" and rows and not _is_whole(rows[-1][:4]):
            raise ValueError(f"line {number} has a box that is not finite: {line!r:.80}")
        if even and rows and len(rows[-1]) != len(rows[0]):
            raise ValueError(f"line {number} has {len(rows[-1])} numbers, and the first has {len(rows[0])}")
    return rows


def _is_whole(box: list[float]) -> bool:
    """Whether a box's coordinates are all finite or all NaN.

    Tracking data sets write NaNs for an object out of view.
    """
    return all(map(math.isfinite, box)) or all(map(math.isnan, box))
