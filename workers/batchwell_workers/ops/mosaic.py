"""The `mosaic` op, which lays four samples around a random centre, as Ultralytics' YOLO does.

Ultralytics fills a canvas of twice the size, and then zooms and shifts it into the result. Here that is one step: only
the visible part of each image is resized, straight to its place, and a sample that is out of view is not read.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.batches import tree
from batchwell_workers.formats.images.hints import Lines
from batchwell_workers.formats.images.resample import Interpolation
from batchwell_workers.ops.annotations import annotation_array, put_annotation
from batchwell_workers.ops.base import Size, Spread, array_at, both_sides, ends, is_drawn
from batchwell_workers.ops.box_rows import UnlistedSearch, first_boxes, keep_rows, per_box_fields, ragged_with_boxes
from batchwell_workers.ops.crop import Box
from batchwell_workers.ops.drop_boxes import shorter_sides
from batchwell_workers.ops.fill import Color, PaddingOp
from batchwell_workers.ops.image_axes import image_size
from batchwell_workers.ops.resize import Scale
from batchwell_workers.order.rng import Draws
from batchwell_workers.protocol.params import Probability

# Returns another sample of the stream, as the ops before the mosaic leave it. The number chooses the sample.
ReadOther = Callable[[int, Lines], Any]

# Where each image lies: the share of its height and of its width that comes before the centre.
_QUARTERS = ((1, 1), (1, 0), (0, 1), (0, 0))
_ALONE = (0.5, 0.5)
_MAX_ZOOM = 100


class Axis(NamedTuple):
    """A mosaic's layout along its height or its width, in pixels of the result."""

    side: int
    centre: float  # where the images meet
    canvas: tuple[float, float]  # no image shows outside this range

    def span(self, length: int, factor: float, before: float) -> tuple[range, range]:
        """Return the pixels of an image that are visible, and the pixels of the result that they fill."""
        start = self.centre - before * length * factor
        low, high = max(start, self.canvas[0], 0), min(start + length * factor, self.canvas[1], self.side)
        target = range(round(low), round(high))
        first = min(max(round((target.start - start) / factor), 0), length - 1)
        return range(first, min(max(round((target.stop - start) / factor), first + 1), length)), target

    def shows(self, before: float) -> bool:
        return round(self.centre) > 0 if before else round(self.centre) < self.side


class Layout(NamedTuple):
    down: Axis
    across: Axis
    zoom: float

    def place(self, corner: tuple[float, float], height: int, width: int) -> tuple[Box, Box]:
        """Return an image's visible part, and where that goes in the result. The latter may be empty."""
        factor = min(self.down.side / height, self.across.side / width) * self.zoom
        spans = zip(self.down.span(height, factor, corner[0]), self.across.span(width, factor, corner[1]), strict=True)
        source, target = (Box(rows.start, columns.start, len(rows), len(columns)) for rows, columns in spans)
        return source, target

    def lines(self, corner: tuple[float, float]) -> Lines:
        return lambda height, width: self.place(corner, height, width)[0].bottom


class Tile(NamedTuple):
    """A sample that has been cut and resized, and its place in the result."""

    sample: Any
    target: Box


class Mosaic(PaddingOp, kw_only=True):
    """With probability 1 - `p`, the sample stands alone in the middle, under the same zoom and shift."""

    applies_p: ClassVar[bool] = True
    size: Size
    scale: Spread = 0.5
    shift: Spread = 0.1
    p: Probability = 1.0
    fill: Color | None = None
    interpolation: Interpolation = "bilinear"
    fields: list[str] = []  # noqa: RUF012 (msgspec copies it)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._unlisted = UnlistedSearch()
        self._zooms, self._shifts = ends("scale", self.scale, 1, 0.01), ends("shift", self.shift, 0)
        if self._zooms[1] > _MAX_ZOOM or max(map(abs, self._shifts)) > 1:
            raise ConfigError(
                f"scale is {self.scale} and shift is {self.shift}. The zoom may be {_MAX_ZOOM} at most, and the shift, "
                "which is a share of `size`, 1 at most."
            )

    @property
    def random(self) -> bool:
        return True

    @property
    def ragged_fields(self) -> Collection[str]:
        return ragged_with_boxes(self._followers, self.fields)

    def lines(self, draws: Draws) -> None:
        return None

    def lay_out(self, draws: Draws, is_alone: bool) -> Layout:
        zoom, axes = draws.uniform(*self._zooms), []
        for side in both_sides(self.size):
            middle = side * (0.5 + draws.uniform(*self._shifts))
            centre = middle + (0 if is_alone else zoom * draws.uniform(-side / 2, side / 2))
            axes.append(Axis(side, centre, (middle - zoom * side, middle + zoom * side)))
        return Layout(axes[0], axes[1], zoom)

    def __call__(self, sample: Any, draws: Draws) -> Any:
        raise ConfigError("it reads other samples, so it belongs in the `ops` of a stream that has its own source.")

    def combine(self, sample: Any, draws: Draws, read_other: ReadOther) -> Any:
        """Return the mosaic. Fields that belong to no box and do not follow the image are those of `sample`."""
        is_alone = not is_drawn(self.p, draws)
        layout = self.lay_out(draws, is_alone)
        tiles = [self._tile(sample, layout, _ALONE if is_alone else _QUARTERS[0])]
        for corner in () if is_alone else _QUARTERS[1:]:
            choice = draws.bits()
            if layout.down.shows(corner[0]) and layout.across.shows(corner[1]):
                tiles.append(self._tile(read_other(choice, layout.lines(corner)), layout, corner))
        return self._join(tiles)

    def _tile(self, sample: Any, layout: Layout, corner: tuple[float, float]) -> Tile:
        pixels = array_at(sample, self.field)[1]
        if pixels.ndim == 4 or self.lacks_channels(pixels.shape):
            raise ConfigError(f"field {self.field!r} has shape {pixels.shape}; a mosaic is made of single images.")
        source, target = layout.place(corner, *image_size(pixels, self.field))
        is_visible = target.height > 0 and target.width > 0
        move = Scale(source, target.height, target.width, self.interpolation) if is_visible else Box(0, 0, 1, 1)
        sample = self.move(sample, lambda height, width: move)
        if boxes := first_boxes(sample, self._followers):
            is_kept = (shorter_sides(tree.get(sample, tree.path_to(sample, boxes)), boxes) > 0) & is_visible
            in_step = per_box_fields(sample, boxes, self._followers, self.fields)
            self._unlisted.warn(sample, in_step)
            sample = keep_rows(sample, in_step, is_kept)
        return Tile(sample, target if is_visible else Box(-1, -1, 0, 0))

    def _join(self, tiles: list[Tile]) -> Any:
        result = own = tiles[0].sample
        boxes = first_boxes(own, self._followers)
        per_box = [
            set(per_box_fields(t.sample, boxes, self._followers, self.fields)) if boxes else set() for t in tiles
        ]
        kinds = dict.fromkeys(sorted(set.intersection(*per_box)), "rows") | {**self._followers, self.field: "image"}
        for name, kind in kinds.items():
            if (path := [] if name == tree.LONE else tree.find(own, name)) is None or tree.get(own, path) is None:
                continue
            leaves = [tree.get(tile.sample, tree.path_to(tile.sample, name)) for tile in tiles]
            if kind == "rows":
                result = tree.put(result, path, _joined_rows(leaves))
            else:
                parts = [(annotation_array(leaf, name, kind), t.target) for leaf, t in zip(leaves, tiles, strict=True)]
                result = put_annotation(result, path, self._join_annotation(kind, parts, name in per_box[0]))
        return result

    def _join_annotation(self, kind: str, parts: list[tuple[Array, Box]], is_per_box: bool) -> Array:
        size = both_sides(self.size)
        if kind in ("boxes", "keypoints"):
            joined: Array = _joined_rows([_shifted(kind, *part) for part in parts])
            return joined
        if kind == "instances" or (kind == "mask" and is_per_box):
            masks = np.zeros((sum(len(part) for part, _ in parts), *size), parts[0][0].dtype)
            for out, (mask, target) in zip(masks, _each_instance(parts), strict=True):
                target.inside(out)[...] = mask
            return masks
        first = parts[0][0]
        canvas = np.empty((*size, *first.shape[2:]), first.dtype)
        if sum(target.height * target.width for _, target in parts) < size[0] * size[1]:
            canvas[...] = self._fill.for_mask(first) if kind == "mask" else self._fill.for_image(np.atleast_3d(first))
        for part, target in parts:
            if (part.dtype, part.shape[2:]) != (first.dtype, first.shape[2:]):
                forms = " and ".join(f"{each.dtype} with channels {each.shape[2:]}" for each in (first, part))
                raise ConfigError(f"the samples of one mosaic differ: {forms}. Make them alike in an earlier op.")
            if target.height:
                target.inside(canvas)[...] = part
        return canvas


def _each_instance(parts: list[tuple[Array, Box]]) -> Iterator[tuple[Array, Box]]:
    return ((mask, target) for masks, target in parts for mask in masks)


def _shifted(kind: str, rows: Array, target: Box) -> Array:
    """Move a tile's boxes or keypoints to its place. A keypoint that was cut away gets the visibility 0."""
    rows, corner = rows.astype(np.float32), np.array([target.left, target.top], np.float32)
    if not rows.size:
        return rows
    if kind == "boxes":
        rows[..., 2:4] += corner
    elif rows.shape[-1] == 3:
        rows[..., 2] *= ((rows[..., :2] >= -0.5) & (rows[..., :2] < np.array([target.width, target.height]))).all(-1)
    rows[..., :2] += corner
    return rows


def _joined_rows(leaves: list[Any]) -> Any:
    """Concatenate lists or arrays. Empty ones are left out, since they may lack the others' dtype and columns."""
    filled = [leaf for leaf in leaves if len(leaf)] or leaves[:1]
    if all(isinstance(leaf, list | tuple) for leaf in filled):
        return tree.like(filled[0], [row for leaf in filled for row in leaf])
    return np.concatenate([tree.to_array(leaf, "") for leaf in filled])
