"""YOLO label files. Each line is a class and then a box, a polygon or a pose, in fractions of the image's size."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError

Kind = Literal["boxes", "polygons"]  # what follows the class: a centre and a size (then anything), or pairs of x and y
KindWithPoses = Literal["boxes", "polygons", "poses"]  # a pose is a box whose further numbers are served as keypoints
Rows = Sequence[Sequence[float]]

_SLACK = 0.05  # labelling tools let a shape reach a little outside the image


def are_labels(rows: Rows) -> bool:
    """Whether these rows start with a class and fractional coordinates, which boxes in pixels never do."""
    if not rows or any(len(row) < 5 for row in rows):
        return False
    starts = np.array([row[:5] for row in rows])
    return _are_in_range(starts[:, 0], starts[:, 1:]) and bool((starts[:, 1:] % 1).any())


def kind_of(rows: Rows, where: str) -> Kind:
    """Decide whether the rows are polygons, or boxes followed by more numbers such as keypoints or a score."""
    longer = [row for row in rows if len(row) > 5]
    if len({len(row) for row in longer}) != 1:  # a row of five is a box under either kind, and poses have one length
        return "polygons"
    table, length = np.array(longer), len(longer[0])
    has_visibility = length % 3 == 2 and np.isin(table[:, 7::3], (0, 1, 2)).all()
    if length < 7 or length % 2 == 0 or has_visibility:
        return "boxes"
    if length > 9 and _points_lie_in_their_boxes(table):  # 7 numbers are a triangle, and 9 a rotated box
        raise ConfigError(
            f"every line of {where} has {length} numbers, which may be a polygon or a box with keypoints. "
            'Set yolo = "polygons" or yolo = "boxes" on the source.'
        )
    return "polygons"


def keypoint_shape(rows: Rows, where: str) -> tuple[int, int]:
    """Return how many keypoints these poses have, and how many numbers each of them."""
    counts = sorted({len(row) - 5 for row in rows})
    if len(counts) == 1 and (count := counts[0]) > 0:
        if count % 3 == 0 and (count % 2 or np.isin(np.array(rows)[:, 7::3], (0, 1, 2)).all()):
            return count // 3, 3
        if count % 2 == 0 and count % 3:
            return count // 2, 2
    raise ConfigError(
        f"the poses in {where} have {' or '.join(map(str, counts[:4])) or 'no'} numbers after the box, which does not "
        "tell their keypoints. Set keypoint_shape on the source to their count and the numbers of each, as in [17, 3]."
    )


def to_keypoints(rows: Rows, shape: Sequence[int], size: tuple[int, ...]) -> Array:
    """Return the keypoints of poses as N×K×3: x and y in pixels, and the visibility.

    Where the file has no visibility, it is 2, or 0 for a point at the origin or with a negative coordinate.
    """
    count, numbers = shape
    for at, row in enumerate(rows):
        if len(row) != 5 + count * numbers:
            raise ValueError(
                f"its row {at + 1} has {len(row)} numbers, and a pose of {count} keypoints has {5 + count * numbers}"
            )
    given = np.array([row[5:] for row in rows], np.float32).reshape(len(rows), count, numbers)
    shares = given[..., :2]
    visibility = given[..., 2] if numbers == 3 else 2 * (shares.any(-1) & (shares >= 0).all(-1))
    if not (np.isfinite(given).all() and (abs(shares[visibility > 0]) <= 2).all()):
        raise ValueError("its keypoints are not shares of the image's sides")
    return np.dstack([shares * np.array(size[::-1], np.float32), visibility.astype(np.float32)])


def to_boxes(rows: Rows, kind: KindWithPoses, size: tuple[int, ...]) -> dict[str, Array]:
    """Convert YOLO rows to the fields `boxes` (corners in pixels) and `box_labels`. `size` is height and width."""
    polygons = [at for at, row in enumerate(rows) if len(row) > 5] if kind == "polygons" else []
    for at, row in enumerate(rows):
        if len(row) < 5 or (kind == "polygons" and len(row) % 2 == 0):
            needs = "pairs of x and y" if len(row) > 5 else "a centre and a size"
            raise ValueError(f"its row {at + 1} has {len(row)} numbers, and YOLO's labels need a class and {needs}")
    classes = np.array([row[0] for row in rows], np.float64)
    shares = np.array([row[1:5] for row in rows], np.float32).reshape(-1, 4)
    corners = np.hstack([shares[:, :2] - shares[:, 2:] / 2, shares[:, :2] + shares[:, 2:] / 2])
    for at in polygons:
        points = np.array(rows[at][1:], np.float32).reshape(-1, 2)
        shares[at] = corners[at] = np.concatenate([points.min(0), points.max(0)])
    if not _are_in_range(classes, shares):
        at = next(at for at in range(len(rows)) if not _are_in_range(classes[at], shares[at]))
        raise ValueError(
            f"its row {at + 1} is not YOLO's, which is a class and then shares of the image's sides: {rows[at][:9]}"
        )
    return {"boxes": corners * np.array(size[::-1] * 2, np.float32), "box_labels": classes.astype(np.int64)}


def _are_in_range(classes: Array, shares: Array) -> bool:
    return bool(np.isfinite(classes).all() and not (classes % 1).any() and (abs(shares - 0.5) <= 0.5 + _SLACK).all())


def _points_lie_in_their_boxes(table: Array) -> bool:
    centres, halves, points = table[:, None, 1:3], table[:, None, 3:5] / 2, table[:, 5:].reshape(len(table), -1, 2)
    is_inside = (abs(points - centres) <= halves + _SLACK).all(-1) | ~points.any(-1)  # (0, 0) marks an unseen keypoint
    return bool(is_inside.mean() > 0.95 and (abs(centres - 0.5) + halves <= 0.5 + _SLACK).all())
