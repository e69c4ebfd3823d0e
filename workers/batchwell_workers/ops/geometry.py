"""The base of ops that move pixels. One random draw moves an image, every frame of a window, and the annotations."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, Protocol

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.batches import tree
from batchwell_workers.formats.images.hints import Lines
from batchwell_workers.ops.annotations import (
    OPT_OUT,
    annotation_array,
    checked_boxes,
    checked_keypoints,
    put_annotation,
)
from batchwell_workers.ops.base import Op, array_at
from batchwell_workers.ops.box_rows import first_boxes
from batchwell_workers.ops.box_visibility import with_visibility
from batchwell_workers.ops.image_axes import each_image, image_size, size_of
from batchwell_workers.ops.unmoved import UnmovedSearch
from batchwell_workers.order.rng import Draws
from batchwell_workers.protocol.spec import USUAL_ANNOTATIONS
from batchwell_workers.usercode.context import Context

# Points on a box's outline, as fractions of its sides. The corners are not enough, since a warp bends the edges.
_OUTLINE = np.array([xy for t in np.linspace(0, 1, 9) for xy in ((t, 0), (t, 1), (0, t), (1, t))])


class Move(Protocol):
    """One concrete transformation, which a geometric op has drawn for a sample."""

    def image(self, pixels: Array) -> Array:
        """Move one H×W×C image."""

    def mask(self, pixels: Array, is_instance: bool = False) -> Array:
        """Move one H×W×C mask, by nearest neighbour. The mask of one instance is padded with 0, not `mask_fill`."""

    def points(self, xy: Array) -> Array:
        """Move …×2 points, whose coordinates are measured from the first pixel's corner."""

    @property
    def bottom(self) -> int:
        """The number of image lines, from the top, that the move may read."""


class GeometricOp(Op, kw_only=True):
    """Draws a Move from the image's size alone, and then applies it."""

    takes_picture: ClassVar[bool] = True
    field: str = "image"

    def __post_init__(self) -> None:
        self._followers: Mapping[str, str] = USUAL_ANNOTATIONS if self.field == "image" else {}
        self._is_mask = self._tracks_visibility = False
        self._unmoved: UnmovedSearch | None = None

    def open(self, context: Context) -> None:
        super().open(context)
        self._followers = context.annotations if self.field == context.annotated else {}
        self._is_mask = context.annotations.get(self.field) == "mask"
        self._tracks_visibility = context.tracks_visibility
        self._unmoved = UnmovedSearch(context) if self._followers else None
        if self.field in context.annotations and self.field != context.annotated and self.random:
            raise ConfigError(
                f"{self.field!r} follows {context.annotated!r} by itself, and a draw of its own would part them. "
                "Remove this op, or set annotations = {} on the stream."
            )

    def changes(self, field: str) -> bool:
        return field == self.field or field in self._followers

    def draw(self, draws: Draws, height: int, width: int) -> Move:
        raise NotImplementedError

    def lines(self, draws: Draws) -> Lines | None:
        return (lambda height, width: self.draw(draws, height, width).bottom) if self.field == "image" else None

    def __call__(self, sample: Any, draws: Draws) -> Any:
        return self.move(sample, partial(self.draw, draws))

    def pass_over(self, sample: Any) -> Any:
        """Give boxes and keypoints the dtype that moving gives them."""
        for name, kind in self._followers.items():
            place = tree.find(sample, name) if kind in ("boxes", "keypoints") else None
            if place and (leaf := tree.get(sample, place)) is not None:
                check = checked_boxes if kind == "boxes" else checked_keypoints
                sample = put_annotation(sample, place, check(leaf, name, (0, 0)))
        return sample

    def move(self, sample: Any, make_move: Callable[[int, int], Move]) -> Any:
        """Move the image and its annotations. `make_move` takes the image's height and width."""
        path, pixels = array_at(sample, self.field)
        shape = pixels.shape
        if self.lacks_channels(shape) or (self._is_mask and len(shape) == 3 and shape[-1] > 4):
            pixels = pixels[..., None]
        move = make_move(*image_size(pixels, self.field))
        if self._unmoved:
            self._unmoved.warn(sample, self.field, size_of(pixels))
        moved = each_image(pixels, move.mask if self._is_mask else move.image)
        for name, kind in self._followers.items():
            if name != self.field and (place := tree.find(sample, name)) and tree.get(sample, place) is not None:
                leaf = tree.get(sample, place)
                if kind == "boxes":
                    followed, visible = _move_boxes(checked_boxes(leaf, name, size_of(pixels)), move, size_of(moved))
                    if self._tracks_visibility and name == first_boxes(sample, self._followers):
                        sample = with_visibility(sample, place, visible())
                else:
                    followed = self._follow(kind, name, leaf, move, pixels, moved)
                sample = put_annotation(sample, place, followed)
        return tree.put(sample, path, moved if pixels.shape == shape else moved[..., 0])

    def _follow(self, kind: str, name: str, leaf: Any, move: Move, before: Array, after: Array) -> Array:
        if kind == "keypoints":
            return self.follow_keypoints(checked_keypoints(leaf, name, size_of(before)), move)
        if kind == "instances":
            return _move_instances(annotation_array(leaf, name, kind), name, move, size_of(before), size_of(after))
        return _move_plane(
            annotation_array(leaf, name, kind), name, move.mask if kind == "mask" else move.image, before
        )

    def follow_keypoints(self, points: Array, move: Move) -> Array:
        points[..., :2] = move.points(points[..., :2].astype(np.float64) + 0.5) - 0.5
        return points


def _move_plane(array: Array, name: str, change: Callable[[Array], Array], image: Array) -> Array:
    """Move a mask or a second image.

    The array is H×W, with optional axes for frames or instances before those, or for channels after them.
    """
    size = size_of(image)
    is_window = image.ndim == 4 and array.ndim == 3 and len(array) == len(image)
    if array.ndim in (3, 4) and array.shape[-3:-1] == size and not (is_window and array.shape[1:] == size):
        return each_image(array, change)
    if array.shape[-2:] == size:
        planes = [change(plane) for plane in array.reshape(-1, *size, 1)] or [change(np.zeros((*size, 1), array.dtype))]
        return np.stack(planes)[: array.size // (size[0] * size[1])].reshape(*array.shape[:-2], *planes[0].shape[:2])
    raise ValueError(f"field {name!r} has shape {array.shape}, which does not match its image's {size}. {OPT_OUT}")


def _move_instances(masks: Array, name: str, move: Move, before: tuple[int, int], after: tuple[int, int]) -> Array:
    if masks.size and masks.shape[-2:] != before:
        raise ValueError(
            f"field {name!r} has shape {masks.shape}; the masks of its image are N×{before[0]}×{before[1]}"
        )
    moved = np.empty((*(masks.shape[:-2] if masks.ndim > 2 else (0,)), *after), masks.dtype)
    for out, mask in zip(moved.reshape(-1, *after, 1), masks.reshape(-1, *before, 1), strict=True):
        out[...] = move.mask(mask, is_instance=True)
    return moved


def _move_boxes(boxes: Array, move: Move, after: tuple[int, int]) -> tuple[Array, Callable[[], Array]]:
    """Return the moved and clipped boxes, and a function that gives the share of each that the clipping has left."""
    low, high = boxes[..., None, :2].astype(np.float64), boxes[..., None, 2:4].astype(np.float64)
    outline = move.points(low + (high - low) * _OUTLINE)
    is_empty = (high <= low).any(-1)  # a box that a crop has cut away must not come back as a sliver
    start, end = outline.min(-2), outline.max(-2)
    low, high = np.clip(start, 0, after[::-1]), np.clip(end, 0, after[::-1])
    boxes[..., :2], boxes[..., 2:4] = low, np.where(is_empty, low, high)
    return boxes, lambda: (high - low).prod(-1) / np.maximum((end - start).prod(-1), 1e-12)
