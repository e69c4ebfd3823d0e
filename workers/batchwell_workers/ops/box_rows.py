"""The fields that have a row for each box, which must stay in step when boxes are dropped or joined."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import counted
from batchwell_workers.batches import tree
from batchwell_workers.ops.unmoved import each_field
from batchwell_workers.runtime import notes

VISIBILITY = "box_visibility"  # the hidden field of box_visibility.py, which has a row for each box too

_USUAL = ("box_labels", "labels", "iscrowd", "area", "difficult", VISIBILITY)
# Fields beside the boxes that describe the whole image, even if it happens to have this many boxes.
_LENGTHS_PER_IMAGE = {"image_id": 1, "size": 2, "orig_size": 2, "original_size": 2, "image_size": 2}
_SEARCHED = 32  # how many samples each worker inspects for fields that are left behind
_RANK_OF_ONE = {"mask": 2, "instances": 2, "keypoints": 2, "boxes": 1}  # the axes of one object's annotation


def first_boxes(sample: Any, annotations: Mapping[str, str]) -> str | None:
    """Return the name of the first field of boxes that the sample has."""
    return next((name for name, kind in annotations.items() if kind == "boxes" and tree.find(sample, name)), None)


def ragged_with_boxes(annotations: Mapping[str, str], named: Collection[str]) -> list[str]:
    """Return the fields whose length is sure to differ between samples, once an op has dropped or joined boxes."""
    return [*(name for name, kind in annotations.items() if kind in ("boxes", "instances")), "box_labels", *named]


def per_box_fields(
    sample: Any, boxes: str, annotations: Mapping[str, str], named: Collection[str] = ()
) -> dict[str, list[Any]]:
    """Return the path of `boxes`, and of each field that has a row for each of them, by name.

    Those are the usual labels, the annotations of single objects, the fields in the boxes' own branch, and `named`.
    """
    path, branch = tree.path_to(sample, boxes), boxes.rpartition("/")[0]
    count, parent = len(tree.get(sample, path)), tree.get(sample, path[:-1])
    keys = parent if branch and isinstance(parent, Mapping) else ()
    beside = [f"{branch}/{key}" for key in keys if _LENGTHS_PER_IMAGE.get(key) != count]
    found = {}
    for name in dict.fromkeys([boxes, *named, *_USUAL, *annotations, *beside]):
        if (place := tree.path_to(sample, name) if name in named else tree.find(sample, name)) is None:
            continue
        leaf, kind = tree.get(sample, place), annotations.get(name)
        # A tuple that merely lies beside the boxes is more likely one value, such as a shape.
        is_sequence = isinstance(leaf, list) or (isinstance(leaf, tuple) and (name in named or _is_usual(name)))
        rank = np.ndim(leaf) if kind else 1 if is_sequence else len(getattr(leaf, "shape", ()))
        has_rows = name == boxes or (kind != "image" and rank > _RANK_OF_ONE.get(kind or "", 0))
        if has_rows and len(leaf) == count:
            found[name] = place
        elif name in named or (has_rows and (name == "box_labels" or kind == "instances")):
            rows = counted(len(leaf), "row") if has_rows else "no rows"
            raise ValueError(f"field {name!r} has {rows}, and must have one for each of the {count} in {boxes!r}")
    return found


def _is_usual(name: str) -> bool:
    return name.rpartition("/")[2] in _USUAL


def length_of(leaf: Any) -> int | None:
    """Return the number of rows of a list, a tuple, an array or a tensor, or None for anything else."""
    return len(leaf) if isinstance(leaf, list | tuple) or getattr(leaf, "ndim", 0) > 0 else None


def _row_count(sample: Any, name: str) -> int | None:
    return length_of(tree.get(sample, path)) if (path := tree.find(sample, name)) else None


def left_behind(before: Any, after: Any, boxes: str, annotations: Mapping[str, str]) -> list[str]:
    """Return the per-box fields that kept all their rows, although user code has dropped some of `boxes`."""
    count, kept = _row_count(before, boxes), _row_count(after, boxes)
    if count is None or kept is None or kept >= count:
        return []
    try:
        return [name for name in per_box_fields(before, boxes, annotations) if _row_count(after, name) == count]
    except ValueError:  # they were out of step already, or are in a form that only the user's code understands
        return []


class UnlistedSearch:
    """Warns of a field that has a row for each box, and that an op does not keep in step with them.

    One equal length may be chance, so the field must have matched two different numbers of boxes, and never differed.
    """

    def __init__(self) -> None:
        self._samples_left = _SEARCHED
        self._counts: dict[str, set[int]] = {}
        self._differing: set[str] = set()

    def warn(self, sample: Any, in_step: Mapping[str, list[Any]]) -> None:
        """`in_step` is the result of `per_box_fields`."""
        if not self._samples_left:
            return
        self._samples_left -= 1
        count = len(tree.get(sample, next(iter(in_step.values()))))
        for name, leaf, _ in each_field(sample):
            if name in in_step or length_of(leaf) != count:
                self._differing.add(name)
            elif name not in self._differing:
                self._counts.setdefault(name, set()).add(count)
                if len(self._counts[name]) > 1:
                    notes.add(
                        f"{name!r} has a row for each box, and keeps its rows when boxes are dropped or joined. If it "
                        f'belongs to them, set fields = ["{name}"] on each drop_boxes and mosaic.'
                    )


def keep_rows(sample: Any, fields: Mapping[str, list[Any]], is_kept: Array) -> Any:
    """Return the sample with only the chosen rows in each of `per_box_fields`."""
    for path in fields.values():
        leaf = tree.get(sample, path)
        is_sequence = isinstance(leaf, list | tuple)
        kept = tree.like(leaf, list(itertools.compress(leaf, is_kept))) if is_sequence else leaf[is_kept]
        sample = tree.put(sample, path, kept)
    return sample
