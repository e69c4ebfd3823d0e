"""The share of each box that crops have left, which `drop_boxes` needs for `min_visible`.

It travels in the sample as a hidden field, which is taken out around user code and after the last op.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.batches import tree
from batchwell_workers.ops.annotations import put_annotation
from batchwell_workers.ops.box_rows import VISIBILITY, first_boxes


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


def take_visibility(sample: Any, annotations: Mapping[str, str]) -> tuple[Any, Array | None]:
    """Return the sample without its record of visibility, and that record if it had one."""
    boxes = _boxes_in_dict(sample, annotations)
    if boxes is None or tree.get(sample, _visibility_path(sample, boxes)[:-1]).get(VISIBILITY) is None:
        return sample, None
    return without_visibility(sample), visibility(sample, boxes)


def restore_visibility(sample: Any, annotations: Mapping[str, str], left: Array) -> Any:
    """Put back what `take_visibility` took, unless the number of boxes has changed since."""
    boxes = _boxes_in_dict(sample, annotations)
    if boxes is None or np.shape(tree.get(sample, boxes))[:-1] != left.shape:
        return sample
    return with_visibility(sample, boxes, left)


def _boxes_in_dict(sample: Any, annotations: Mapping[str, str]) -> list[Any] | None:
    """Return the path of the sample's boxes, if they lie in a dict that can hold their visibility."""
    path = tree.path_to(sample, name) if (name := first_boxes(sample, annotations)) else []
    return path if any(isinstance(tree.get(sample, path[:depth]), Mapping) for depth in range(len(path))) else None


def without_visibility(node: Any) -> Any:
    if isinstance(node, Mapping):
        return tree.like(node, {key: without_visibility(child) for key, child in node.items() if key != VISIBILITY})
    if isinstance(node, list | tuple) and not tree.is_value(node):
        return tree.like(node, [without_visibility(child) for child in node])
    return node
