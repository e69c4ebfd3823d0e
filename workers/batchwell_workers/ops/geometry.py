"""Ops that move pixels: one draw moves an image, every frame of a window, and its annotations."""

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Protocol

import numpy as np

from batchwell.errors import ConfigError, some
from batchwell.frame import Array
from batchwell_workers import notes
from batchwell_workers.batches import tree
from batchwell_workers.context import Context
from batchwell_workers.images.hints import Lines
from batchwell_workers.ops.base import Op, array_at, each_image, image_size, size_of
from batchwell_workers.rng import Draws
from batchwell_workers.spec import USUAL_ANNOTATIONS

_OPT_OUT = "If it is not meant to move with the image, set `annotations` on the stream."
_LIKE_ANNOTATION = re.compile(r"(?:.*?/)?(?:(?P<boxes>b?boxes)|(?P<mask>masks?)|(?P<keypoints>keypoints))(?=/|$)")
_SEARCHED = 8  # samples in each worker, for such fields
# Places on a box's outline, as shares of its sides: its corners would not do, since a warp bends the edges.
_OUTLINE = np.array([xy for t in np.linspace(0, 1, 9) for xy in ((t, 0), (t, 1), (0, t), (1, t))])


class Move(Protocol):
    """A geometric op's parameters, once drawn."""

    def image(self, pixels: Array) -> Array:
        """Move one H×W×C image."""

    def mask(self, pixels: Array) -> Array:
        """The same by nearest neighbour."""

    def points(self, xy: Array) -> Array:
        """Move …×2 places, counted from the first pixel's corner."""

    @property
    def bottom(self) -> int:
        """It looks at no line from this one down."""


class GeometricOp(Op, kw_only=True):
    """Draws a Move from the image's size alone, and then applies it."""

    takes_picture: ClassVar[bool] = True
    field: str = "image"

    def __post_init__(self) -> None:
        self._followers: Mapping[str, str] = USUAL_ANNOTATIONS if self.field == "image" else {}
        self._is_mask, self._samples_to_search = False, 0

    def open(self, context: Context) -> None:
        super().open(context)
        self._followers = context.annotations if self.field == context.annotated else {}
        self._is_mask = context.annotations.get(self.field) == "mask"
        self._samples_to_search = _SEARCHED if self._followers and not context.names_annotations else 0
        if self.field in context.annotations and self.field != context.annotated and self.random:
            raise ConfigError(
                f"{self.field!r} follows {context.annotated!r} by itself, and a draw of its own would part them. "
                "Remove this op, or set annotations = {} on the stream."
            )

    def draw(self, draws: Draws, height: int, width: int) -> Move:
        raise NotImplementedError

    def lines(self, draws: Draws) -> Lines | None:
        return (lambda height, width: self.draw(draws, height, width).bottom) if self.field == "image" else None

    def __call__(self, sample: Any, draws: Draws) -> Any:
        path, pixels = array_at(sample, self.field)
        shape = pixels.shape
        if self._samples_to_search:
            self._samples_to_search -= 1
            self._warn_of_those_left(sample)
        if self.lacks_channels(shape) or (self._is_mask and len(shape) == 3 and shape[-1] > 4):
            pixels = pixels[..., None]
        move = self.draw(draws, *image_size(pixels, self.field))
        moved = each_image(pixels, move.mask if self._is_mask else move.image)
        for name, kind in self._followers.items():
            if name != self.field and (place := tree.find(sample, name)) and tree.get(sample, place) is not None:
                sample = tree.put(sample, place, self._follow(kind, name, tree.get(sample, place), move, pixels, moved))
        return tree.put(sample, path, moved if pixels.shape == shape else moved[..., 0])

    def _warn_of_those_left(self, sample: Any) -> None:
        """They are not moved on a guess: one may be meant to stay, such as the boxes to evaluate against."""
        with contextlib.suppress(ValueError):  # a sample that only the user's `collate` understands
            found = filter(None, map(_LIKE_ANNOTATION.match, tree.leaves_of(sample)))
            if left := {each[0]: each.lastgroup for each in found if each[0] not in (self.field, *self._followers)}:
                every = {name: kind for name, kind in self._followers.items() if tree.find(sample, name)}
                named = ", ".join(f'"{name}" = "{kind}"' for name, kind in [*every.items(), *left.items()][:8])
                notes.add(
                    f"its ops move {self.field!r}, and not {some(list(left))}. If that should follow, set annotations "
                    f"= {{ {named} }}. Any other `annotations` ends this warning too."
                )

    def _follow(self, kind: str, name: str, leaf: Any, move: Move, before: Array, after: Array) -> Array:
        if isinstance(leaf, str | bytes | dict):
            raise ConfigError(f"field {name!r} is a {type(leaf).__name__}, so it cannot move as {kind}. {_OPT_OUT}")
        array = tree.to_array(leaf, name)
        if kind == "keypoints":
            return self.follow_keypoints(_checked_keypoints(_rows_of(array, name, 2), name, size_of(before)), move)
        if kind == "boxes":
            return _move_boxes(_rows_of(array, name, 4), name, move, size_of(before), size_of(after))
        return _move_plane(array, name, move.mask if kind == "mask" else move.image, before)

    def follow_keypoints(self, points: Array, move: Move) -> Array:
        points[..., :2] = move.points(points[..., :2].astype(np.float64) + 0.5) - 0.5
        return points


def _rows_of(array: Array, name: str, columns: int) -> Array:
    """A float32 copy, whose last axis starts with the coordinates."""
    if array.shape == (0,):
        return np.zeros((0, columns), np.float32)
    if not array.ndim or array.shape[-1] < columns or array.dtype.kind not in "iuf":
        raise ConfigError(
            f"field {name!r} is {array.dtype} {array.shape}; it needs {columns} numbers a row. {_OPT_OUT}"
        )
    return array.astype(np.float32)


def _are_shares(places: Array, size: tuple[int, int]) -> bool:
    known = places[np.isfinite(places)]
    return bool(min(size) > 8 and (known % 1).any() and 0 <= known.min() <= known.max() <= 1)


def _checked_keypoints(points: Array, name: str, size: tuple[int, int]) -> Array:
    if points.shape[-1] > (4 if points.ndim > 1 else 3):
        raise ValueError(
            f"field {name!r} has shape {points.shape}; give each keypoint a row, as K×2 or K×3. {_OPT_OUT}"
        )
    if points.size > points.shape[-1] and _are_shares(points[..., :2], size):
        raise ValueError(f"field {name!r} lies within [0, 1]; keypoints are in pixels. Convert it first. {_OPT_OUT}")
    return points


def _move_plane(array: Array, name: str, change: Callable[[Array], Array], image: Array) -> Array:
    """A mask is H×W, with frames or instances before that, or channels after it."""
    size = size_of(image)
    is_window = image.ndim == 4 and array.ndim == 3 and len(array) == len(image)
    if array.ndim in (3, 4) and array.shape[-3:-1] == size and not (is_window and array.shape[1:] == size):
        return each_image(array, change)
    if array.shape[-2:] == size:
        planes = [change(plane) for plane in array.reshape(-1, *size, 1)] or [change(np.zeros((*size, 1), array.dtype))]
        return np.stack(planes)[: array.size // (size[0] * size[1])].reshape(*array.shape[:-2], *planes[0].shape[:2])
    raise ValueError(f"field {name!r} has shape {array.shape}, which does not match its image's {size}. {_OPT_OUT}")


def _move_boxes(boxes: Array, name: str, move: Move, before: tuple[int, int], after: tuple[int, int]) -> Array:
    low, high = boxes[..., None, :2].astype(np.float64), boxes[..., None, 2:4].astype(np.float64)
    if (high < low).any() or _are_shares(boxes[..., :4], before):
        raise ValueError(
            f"field {name!r} is not x1, y1, x2, y2 in pixels: {boxes.flat[:8].tolist()}. Convert it first. {_OPT_OUT}"
        )
    outline = move.points(low + (high - low) * _OUTLINE)
    is_empty = (high <= low).any(-1)  # one that a crop has cut away must not come back as a sliver
    low, high = (np.clip(ends, 0, after[::-1]) for ends in (outline.min(-2), outline.max(-2)))
    boxes[..., :2], boxes[..., 2:4] = low, np.where(is_empty, low, high)
    return boxes
