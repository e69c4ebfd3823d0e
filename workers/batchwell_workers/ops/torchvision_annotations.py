"""Masks, boxes and keypoints as torchvision's tv_tensors, which its v2 transforms move with an image."""

from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.batches import tree
from batchwell_workers.ops.annotations import OPT_OUT, annotation_array, checked_boxes, checked_keypoints


class WrappedAnnotation:
    """Wraps one annotation as a tv_tensor for v2 transforms, and converts the result back to an array.

    `size` is the image's height and width. `formats` holds the format of each field of boxes that an earlier step has
    converted, and `unwrap` keeps it up to date.
    """

    def __init__(self, name: str, kind: str, leaf: Any, size: tuple[int, int], formats: dict[str, Any]) -> None:
        self.name, self.kind, self._formats = name, kind, formats
        self._array = array = annotation_array(leaf, name, kind)
        if kind == "boxes":
            self._array = array.astype(np.float32) if name in formats else checked_boxes(array, name, size)
            corners = torch.tensor(self._array[..., :4].reshape(-1, 4))
            self.tensor = tv_tensors.BoundingBoxes(corners, format=formats.get(name, "XYXY"), canvas_size=size)
        elif kind == "keypoints":
            self._array = checked_keypoints(array, name, size)
            self.tensor = tv_tensors.KeyPoints(torch.tensor(self._array[..., :2].reshape(-1, 2)), canvas_size=size)
        else:
            self._has_channels_last = array.shape[-2:] != size
            if self._has_channels_last and array.shape[-3:-1] != size:
                raise ValueError(
                    f"field {name!r} has shape {array.shape}, which does not match its image's {size}. {OPT_OUT}"
                )
            planes = np.moveaxis(array, -1, -3) if self._has_channels_last else array
            # torch has few kernels for booleans and for unsigned types wider than a byte.
            dtype = {"bool": "uint8", "uint16": "int32", "uint32": "int64"}.get(array.dtype.name, array.dtype.name)
            tensor = torch.from_numpy(planes.astype(dtype, order="C"))
            self.tensor = tv_tensors.Mask(tensor) if kind != "image" else tv_tensors.Image(tensor)

    def unwrap(self, moved: Any) -> Array:
        array = tree.to_array(moved, self.name)
        if self.kind in ("mask", "instances", "image"):
            array = array.astype(self._array.dtype, copy=False) if moved.dtype == self.tensor.dtype else array
            array = array[0] if array.ndim > self._array.ndim else array
            return np.moveaxis(array, -3, -1) if self._has_channels_last else array
        if array.shape != self.tensor.shape:
            raise ConfigError(
                f"a transform changed how many rows {self.name!r} has, which would part them from their labels. "
                "Of such transforms only SanitizeBoundingBoxes is supported, as a step of the Compose itself."
            )
        if self.kind == "boxes" and (moved.format.name != "XYXY" or self.name in self._formats):
            self._formats[self.name] = moved.format
        coordinates = self._array[..., : array.shape[1]]
        coordinates[...] = array.reshape(coordinates.shape)
        return self._array
