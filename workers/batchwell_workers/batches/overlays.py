"""Draws boxes, keypoints and instance masks on a picture, and colours a mask, with the names of their classes."""

import colorsys
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from batchwell._report.pictures import Color
from batchwell._wire.frame import Array
from batchwell_workers.formats.images.resample import nearest

KINDS = ("instances", "boxes", "keypoints")  # in the order in which they are drawn

_MARK = (250, 204, 21)
_MOST_DRAWN, _MOST_NAMED, _LONGEST_NAME = 1000, 40, 24
_RESERVED = {0: (0, 0, 0), 255: (200, 200, 200), -1: (200, 200, 200), -100: (200, 200, 200)}  # none, and ignored
_GOLDEN = 0.381966  # of a turn, between the hues of consecutive classes


class Overlay(NamedTuple):
    kind: str
    rows: Array
    labels: list[int] = []  # noqa: RUF012 (never changed)
    names: Mapping[int, str] = {}

    def color(self, at: int) -> Color:
        return class_color(self.labels[at]) if len(self.labels) == len(self.rows) else _MARK


def class_color(number: int) -> Color:
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(number * _GOLDEN % 1, 0.7, 1))
    return red, green, blue


def draw(picture: Image.Image, overlay: Overlay, scale: float) -> None:
    """Draw on an RGB picture, which is `scale` times the size of the image that the annotation belongs to."""
    rows = overlay.rows
    if not rows.size or rows.dtype.kind not in "biuf":
        return
    if overlay.kind == "instances":
        for at, mask in enumerate(rows[:_MOST_DRAWN] if rows.ndim == 3 else ()):
            opacity = (nearest(mask, picture.height, picture.width) != 0).astype(np.uint8) * 110
            picture.paste(overlay.color(at), None, Image.fromarray(opacity))
    elif overlay.kind == "keypoints" and rows.ndim and rows.shape[-1] >= 2:
        points = rows.reshape(-1, rows.shape[-1]).astype(np.float64)
        if points.shape[1] == 3 and points[:, 2].any():  # COCO marks a point that is not labelled with 0
            points = points[points[:, 2] != 0]
        for point in points[:_MOST_DRAWN, :2]:
            _rectangle(picture, np.tile((point + 0.5) * scale, 2) + np.array([-1, -1, 1, 1]), _MARK)
    elif rows.ndim and rows.shape[-1] >= 4:
        boxes = overlay._replace(rows=rows.reshape(-1, rows.shape[-1]))
        for at, corners in enumerate(boxes.rows[:_MOST_DRAWN, :4].astype(np.float64) * scale):
            is_named = len(boxes.labels) == len(boxes.rows) and at < _MOST_NAMED
            if _rectangle(picture, corners, boxes.color(at)) and is_named:
                label = boxes.labels[at]
                _tag(picture, boxes.names.get(label, str(label)), corners[0], corners[1], boxes.color(at))


def _rectangle(picture: Image.Image, corners: Array, color: Color) -> bool:
    """Draw a rectangle unless it is empty or not a number, and return whether it was drawn."""
    is_drawn = bool((np.abs(corners) < 1e6).all() and (corners[2:] > corners[:2]).all())
    if is_drawn:
        ImageDraw.Draw(picture).rectangle(corners.tolist(), outline=color)
    return is_drawn


def _tag(picture: Image.Image, text: str, x: float, y: float, color: Color) -> None:
    pen, font, text = ImageDraw.Draw(picture), ImageFont.load_default(9), " ".join(text.split())[:_LONGEST_NAME]
    width = pen.textlength(text, font) + 2
    x, y = max(min(x, picture.width - width), 0), max(min(y, picture.height - 10), 0)
    pen.rectangle((x, y, x + width, y + 10), color)
    pen.text((x + 1, y - 1), text, (0, 0, 0), font)


def class_picture(mask: Array, size: tuple[int, int], names: Mapping[int, str]) -> Image.Image:
    """Return an H×W mask of class numbers as a picture of this width and height."""
    numbers, places, counts = np.unique(nearest(mask, size[1], size[0]), return_inverse=True, return_counts=True)
    colors = np.array([_RESERVED.get(number) or class_color(number) for number in numbers.tolist()], np.uint8)
    picture = Image.fromarray(colors[places := places.reshape(size[1], size[0])])
    for at in np.argsort(-counts, kind="stable")[:_MOST_NAMED].tolist():
        if name := names.get(int(numbers[at])):
            y, x = np.argwhere(places == at)[counts[at] // 2].tolist()  # a pixel that has this class
            _tag(picture, name, x, y, (255, 255, 255))
    return picture
