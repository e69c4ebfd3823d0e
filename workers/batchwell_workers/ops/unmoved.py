"""Warns about fields that look like annotations but are not moved with the image.

Such fields are not moved on a guess, because a field may be meant to stay, such as the boxes to evaluate against.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

from batchwell._wire.frame import Array
from batchwell.errors import some
from batchwell_workers.batches import tree
from batchwell_workers.runtime import notes
from batchwell_workers.usercode.context import Context

_SEARCHED = 8  # how many samples each worker inspects
_LISTED = 8  # the most fields that one warning lists
_WORDS = {
    "boxes": re.compile(r"b?box(es)?|rects?|rois?"),
    "keypoints": re.compile(r"keypoints?|kpts?|landmarks?|joints"),
    "mask": re.compile(r"masks?|seg|segmentations?|polygons?"),
}
_MASK_WORDS = re.compile(r"mask|seg|label|annotation|class|instance|depth|disparity", re.IGNORECASE)
_NEEDS_CODE = "needs code"  # a pseudo kind, for a field that cannot be moved in its present form


class UnmovedSearch:
    """Searches an op's first few samples for such fields, unless the stream sets `annotations`."""

    def __init__(self, context: Context) -> None:
        self._followers = context.annotations
        self._samples_left = 0 if context.names_annotations else _SEARCHED

    def warn(self, sample: Any, field: str, size: tuple[int, int]) -> None:
        """Warn about unmoved fields. `field` is the image that is about to move, and `size` its height and width."""
        if not self._samples_left:
            return
        self._samples_left -= 1
        left: dict[str, str] = {}
        for name, leaf, is_in_list in each_field(sample):
            if name != field and name not in self._followers and (kind := _kind(name, leaf, size)):
                left[name] = _NEEDS_CODE if is_in_list else kind
        if movable := {name: kind for name, kind in left.items() if kind != _NEEDS_CODE}:
            present = {name: kind for name, kind in self._followers.items() if tree.find(sample, name)}
            table = ", ".join(f'"{name}" = "{kind}"' for name, kind in [*present.items(), *movable.items()][:_LISTED])
            boxes = ", and box_format if the boxes are not x1, y1, x2, y2" if "boxes" in movable.values() else ""
            notes.add(
                f"its ops move {field!r}, and not {some(list(movable))}. If that should follow, set annotations = "
                f"{{ {table} }}{boxes}. Any other `annotations` ends this warning too."
            )
        if others := [name for name in left if name not in movable]:
            notes.add(
                f"its ops move {field!r}, and not {some(others)}, which cannot follow in that form. If it should, "
                "put a `call` op first that makes it one array named boxes, keypoints or mask. Setting `annotations` "
                "ends this warning."
            )


def each_field(node: Any, name: str = "", is_in_list: bool = False, depth: int = 0) -> Iterator[tuple[str, Any, bool]]:
    """Yield each field's name, its value, and whether it is inside a list of records.

    Fields inside JSON values are included. Of a list of records, only the first record is read.
    """
    prefix = f"{name}/" if name else ""
    if depth > tree.MAX_DEPTH:
        return
    if isinstance(node, list) and node and isinstance(node[0], Mapping) and name:
        yield from each_field(node[0], f"{prefix}*", True, depth + 1)
    elif isinstance(node, Mapping | tuple) or (isinstance(node, list) and not name):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from each_field(child, f"{prefix}{key}", is_in_list, depth + 1)
    else:
        yield name or tree.LONE, node, is_in_list


def _kind(name: str, leaf: Any, size: tuple[int, int]) -> str | None:
    """Guess which kind of annotation a field is from its shape, or from its name if the shape is not enough."""
    if leaf is None or isinstance(leaf, str | bytes):
        return None
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    named = next((kind for kind, pattern in _WORDS.items() if words and pattern.fullmatch(words[-1])), None)
    with contextlib.suppress(ValueError, TypeError):
        return _kind_of_array(tree.to_array(leaf, name), name, named, size)
    return _NEEDS_CODE if named else None  # such as polygons of unequal length


def _kind_of_array(array: Array, name: str, named: str | None, size: tuple[int, int]) -> str | None:
    if not array.ndim or array.dtype.kind not in "biuf":
        return None
    if size in (array.shape[-2:], array.shape[-3:-1]):
        has_classes = array.dtype.kind in "bi" or (array.dtype.kind == "u" and array.shape[-2:] == size)
        return "mask" if has_classes or _MASK_WORDS.search(name) else "image"
    columns = array.shape[-1]
    if named == "boxes":
        return "boxes" if columns >= 4 or not columns else None
    if named == "keypoints":
        return "keypoints" if columns <= 4 else _NEEDS_CODE
    if named == "mask":  # polygons or a mask of another size, unless it is a token mask, which has one axis
        return _NEEDS_CODE if array.ndim > 1 or "mask" not in name.lower() else None
    if array.ndim > 1 and columns in (2, 3, 4) and array.size and _lies_on_image(array[..., :2], size):
        is_small_image = array.ndim > 2 and columns > 2 and array.dtype == "uint8"
        return None if is_small_image else "boxes" if columns == 4 else "keypoints"
    return None


def _lies_on_image(xy: Array, size: tuple[int, int]) -> bool:
    """Return whether these could be pixel coordinates. Numbers within [0, 1] are more likely something else."""
    return bool((xy >= 0).all() and (xy <= size[::-1]).all() and xy.max() > 1)
