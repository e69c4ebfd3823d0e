"""The fields that have a row for each box, which must stay in step when boxes are dropped or joined."""

import itertools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.batches import tree
from batchwell_workers.ops.annotations import put_annotation

VISIBILITY = "box_visibility"  # the share of each box that crops have left. It is removed after the last op

_USUAL = ("box_labels", "labels", "iscrowd", "area", "difficult", VISIBILITY)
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
    beside = [f"{branch}/{key}" for key in parent] if branch and isinstance(parent, Mapping) else []
    found = {}
    for name in dict.fromkeys([boxes, *named, *_USUAL, *annotations, *beside]):
        if (place := tree.path_to(sample, name) if name in named else tree.find(sample, name)) is None:
            continue
        leaf, kind = tree.get(sample, place), annotations.get(name)
        rank = np.ndim(leaf) if kind else len(getattr(leaf, "shape", [0] if isinstance(leaf, list) else []))
        has_rows = name == boxes or (kind != "image" and rank > _RANK_OF_ONE.get(kind or "", 0))
        if has_rows and len(leaf) == count:
            found[name] = place
        elif name in named or (has_rows and (name == "box_labels" or kind == "instances")):
            rows = f"{len(leaf)} rows" if has_rows else "no rows"
            raise ValueError(f"field {name!r} has {rows}, and must have one for each of the {count} in {boxes!r}")
    return found


def keep_rows(sample: Any, fields: Mapping[str, list[Any]], is_kept: Array) -> Any:
    """Return the sample with only the chosen rows in each of `per_box_fields`."""
    for path in fields.values():
        leaf = tree.get(sample, path)
        kept = tree.like(leaf, list(itertools.compress(leaf, is_kept))) if isinstance(leaf, list) else leaf[is_kept]
        sample = tree.put(sample, path, kept)
    return sample


def _visibility_path(sample: Any, boxes: list[Any]) -> list[Any]:
    """Return a place in the outermost dict around the boxes, where a `rename` of the boxes leaves it."""
    for depth in range(len(boxes)):
        if isinstance(tree.get(sample, boxes[:depth]), Mapping):
            return [*boxes[:depth], VISIBILITY]
    raise ConfigError("min_visible needs the boxes to lie in a dict. Give the sample's parts names with `rename`.")


def visibility(sample: Any, boxes: list[Any]) -> Array:
    """Return the share of each box that the ops so far have left. It starts anew if user code has changed the rows."""
    path, shape = _visibility_path(sample, boxes), np.shape(tree.get(sample, boxes))[:-1]
    known = np.asarray(tree.get(sample, path[:-1]).get(VISIBILITY, ()))
    return known if known.shape == shape else np.ones(shape or 0)


def with_visibility(sample: Any, boxes: list[Any], left: Array) -> Any:
    """Record that an op has left this share of each box."""
    return put_annotation(sample, _visibility_path(sample, boxes), visibility(sample, boxes) * left)


def without_visibility(node: Any) -> Any:
    if isinstance(node, Mapping):
        return tree.like(node, {key: without_visibility(child) for key, child in node.items() if key != VISIBILITY})
    if isinstance(node, list | tuple) and not tree.is_value(node):
        return tree.like(node, [without_visibility(child) for child in node])
    return node
