"""The warning about fields that look like annotations, but that stay where they are when the image moves.

They are not moved on a guess: one may be meant to stay, such as the boxes to evaluate against.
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

_SEARCHED = 8  # samples in each worker
_LISTED = 8  # fields in one warning
_WORDS = {
    "boxes": re.compile(r"b?box(es)?|rects?|rois?"),
    "keypoints": re.compile(r"keypoints?|kpts?|landmarks?|joints"),
    "mask": re.compile(r"masks?|seg|segmentations?|polygons?"),
}
_MASK_WORDS = re.compile(r"mask|seg|label|annotation|class|instance|depth|disparity", re.IGNORECASE)
_NEEDS_CODE = "needs code"  # in place of a kind: it cannot move in the form that it has


class UnmovedSearch:
    """Looks through an op's first few samples, unless the stream sets `annotations`."""

    def __init__(self, context: Context) -> None:
        self._followers = context.annotations
        self._samples_left = 0 if context.names_annotations else _SEARCHED

    def warn(self, sample: Any, field: str, size: tuple[int, int]) -> None:
        """`field` is the image that is about to move, and `size` its height and width."""
        if not self._samples_left:
            return
        self._samples_left -= 1
        left: dict[str, str] = {}
        for name, leaf, is_in_list in _fields(sample, ""):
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


def _fields(node: Any, name: str, is_in_list: bool = False, depth: int = 0) -> Iterator[tuple[str, Any, bool]]:
    """Each field, also inside JSON values, and whether it is in a list of records, of which the first is read."""
    prefix = f"{name}/" if name else ""
    if depth > tree.MAX_DEPTH:
        return
    if isinstance(node, list) and node and isinstance(node[0], Mapping) and name:
        yield from _fields(node[0], f"{prefix}*", True, depth + 1)
    elif isinstance(node, Mapping | tuple) or (isinstance(node, list) and not name):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _fields(child, f"{prefix}{key}", is_in_list, depth + 1)
    else:
        yield name or tree.LONE, node, is_in_list


def _kind(name: str, leaf: Any, size: tuple[int, int]) -> str | None:
    """The kind of annotation that a field seems to be, by its shape, and where that says too little by its name."""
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
    if named == "mask":  # polygons, or a mask of another size; but a mask of tokens has one axis
        return _NEEDS_CODE if array.ndim > 1 or "mask" not in name.lower() else None
    if array.ndim > 1 and columns in (2, 3, 4) and array.size and _lies_on_image(array[..., :2], size):
        is_small_image = array.ndim > 2 and columns > 2 and array.dtype == "uint8"
        return None if is_small_image else "boxes" if columns == 4 else "keypoints"
    return None


def _lies_on_image(xy: Array, size: tuple[int, int]) -> bool:
    """Whether these could be places in pixels. Numbers within [0, 1] are more likely something else."""
    return bool((xy >= 0).all() and (xy <= size[::-1]).all() and xy.max() > 1)
