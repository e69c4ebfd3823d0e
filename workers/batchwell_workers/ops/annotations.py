"""Reading masks, keypoints and boxes out of a sample, with the checks that they are in the form that ops expect."""

from typing import Any

import numpy as np

from batchwell._wire.frame import Array
from batchwell._wire.leaves import is_instance
from batchwell.errors import ConfigError
from batchwell_workers.batches import tree
from batchwell_workers.protocol.spec import BoxFormat

OPT_OUT = "If it is not meant to move with the image, set `annotations` on the stream."
_FORMS = {"xyxy": "x1, y1, x2, y2", "xywh": "x, y, width, height", "cxcywh": "centre x, centre y, width, height"}


def annotation_array(leaf: Any, name: str, kind: str) -> Array:
    """Return an annotation field as an array, or raise an error that says why it cannot move as `kind`."""
    if isinstance(leaf, str | bytes | dict):
        raise ConfigError(f"field {name!r} is a {type(leaf).__name__}, so it cannot move as {kind}. {OPT_OUT}")
    try:
        return tree.to_array(leaf, name)
    except ValueError:
        if not isinstance(leaf, list):
            raise
        raise ValueError(
            f"field {name!r} cannot move as {kind}: it is not a list of equally long rows of numbers, but "
            f"{leaf!r:.80}. Make it one array in a `call` op. {OPT_OUT}"
        ) from None


def put_annotation(sample: Any, path: list[Any], array: Array) -> Any:
    """Set a field, as `tree.put` does. Inside a JSON value, which cannot hold arrays, store nested lists instead."""
    is_in_json = any(tree.is_value(tree.get(sample, path[:depth])) for depth in range(len(path)))
    return tree.put(sample, path, array.tolist() if is_in_json else array)


def checked_keypoints(leaf: Any, name: str, size: tuple[int, int]) -> Array:
    """Check keypoints against an image of `size` (height, width), and return a float32 copy."""
    points = _rows_of(annotation_array(leaf, name, "keypoints"), name, 2)
    if points.shape[-1] > (4 if points.ndim > 1 else 3):
        raise ValueError(f"field {name!r} has shape {points.shape}; give each keypoint a row, as K×2 or K×3. {OPT_OUT}")
    places = points[..., :2].reshape(-1, 2)
    # Unlabelled keypoints all lie at the origin, and an earlier resize moves them to one place in the first pixel.
    if _are_shares(places, size) and (places != places[0]).any():
        raise ValueError(f"field {name!r} lies within [0, 1]; keypoints are in pixels. Convert it first. {OPT_OUT}")
    return points


def checked_boxes(leaf: Any, name: str, size: tuple[int, int], box_format: BoxFormat = "xyxy") -> Array:
    """Check boxes that are written in `box_format`, and return a float32 copy as x1, y1, x2, y2."""
    if is_instance(leaf, "torchvision.tv_tensors", "BoundingBoxes") and (own := leaf.format.name.lower()) != box_format:
        fix = f'Set box_format = "{own}" on the stream' if own in _FORMS else "Move them with torchvision's transforms"
        raise ConfigError(f"field {name!r} is a BoundingBoxes in the format {own}, not {box_format}. {fix}.")
    boxes = _rows_of(annotation_array(leaf, name, "boxes"), name, 4)
    start, end = boxes[..., :2], boxes[..., 2:4]
    # An earlier crop may have clipped a box to a part of the first pixel, so one that starts at 0 proves nothing.
    if _are_shares(boxes[..., :4], size) and (start > 0).all(-1).any():
        fix = "They lie within [0, 1]. Multiply them by the image's width and height where the data is made or read"
    elif box_format == "xyxy" and (end < start).any():
        fix = (
            'A box ends before it starts. If the rows are x, y, width, height, as COCO\'s are, set box_format = "xywh" '
            'on the stream, or "cxcywh" if they start with the centre'
        )
    elif box_format != "xyxy" and (end < 0).any():
        fix = f'A width or a height is negative. Check that box_format = "{box_format}" is right'
    else:
        if box_format == "cxcywh":
            start -= end / 2
        if box_format != "xyxy":
            end += start
        return boxes
    shown = boxes.flat[:8].tolist()
    raise ValueError(f"field {name!r} is not {_FORMS[box_format]} in pixels: {shown}. {fix}. {OPT_OUT}")


def _rows_of(array: Array, name: str, columns: int) -> Array:
    """Check that the last axis has at least `columns` numbers, and return a float32 copy."""
    if array.shape == (0,):
        return np.zeros((0, columns), np.float32)
    if not array.ndim or array.shape[-1] < columns or array.dtype.kind not in "iuf":
        raise ConfigError(f"field {name!r} is {array.dtype} {array.shape}; it needs {columns} numbers a row. {OPT_OUT}")
    return array.astype(np.float32)


def _are_shares(places: Array, size: tuple[int, int]) -> bool:
    """Return whether coordinates look normalized to [0, 1] rather than given in pixels."""
    known = places[np.isfinite(places)]
    return bool(min(size) > 8 and (known % 1).any() and 0 <= known.min() <= known.max() <= 1)
