"""Running a torchvision transform on a sample of NumPy arrays.

torchvision works on tensors and PIL images. Its v1 transforms refuse an array, and its v2 transforms return one
untouched. So a pipeline runs here step by step, and each step is given the types that it works on. A sample that has
those types already goes through exactly as it would in the pipeline itself.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, some
from batchwell_workers.batches import tree
from batchwell_workers.ops.annotations import put_annotation
from batchwell_workers.ops.box_rows import keep_rows, per_box_fields
from batchwell_workers.ops.image_axes import image_size
from batchwell_workers.ops.torchvision_annotations import WrappedAnnotation
from batchwell_workers.ops.unmoved import UnmovedSearch
from batchwell_workers.runtime import notes
from batchwell_workers.usercode import seeding
from batchwell_workers.usercode.context import Context

_FROM_PIL = (v1.ToTensor, v1.PILToTensor, v2.ToTensor, v2.PILToTensor)
_CONVERTERS = (*_FROM_PIL, v2.ToImage, v1.ToPILImage, v2.ToPILImage)
_TAKE_ARRAYS = (v1.ToTensor, v2.ToTensor, v2.ToImage, v1.ToPILImage, v2.ToPILImage)
_MOVES = re.compile(r"Crop|Flip|Resize|Size|Scale|Zoom|Rotation|Affine|Perspective|Pad|Elastic|Augment|AugMix")


def steps_of(transform: Any) -> list[Any]:
    """The transforms that a Compose or a Sequential runs, in order, at any depth."""
    if type(transform) not in (v1.Compose, v2.Compose, torch.nn.Sequential):
        return [transform]
    return [step for child in getattr(transform, "transforms", transform) for step in steps_of(child)]


def is_torchvision(step: Any) -> bool:
    """Return whether a step is one of torchvision's transforms, or the user's subclass of v2.Transform.

    A Lambda does not count, nor does a container of only the user's own functions, since those may expect arrays.
    """
    if isinstance(step, v1.Lambda | v2.Lambda):
        return False
    is_theirs = isinstance(step, v2.Transform) or type(step).__module__.startswith("torchvision.transforms")
    children = [each for child in getattr(step, "transforms", ()) for each in steps_of(child)] if is_theirs else []
    return any(map(is_torchvision, children)) if children else is_theirs


def holds_v2(function: Any) -> bool:
    """Whether the user's own function or object refers to a v2 transform."""
    found = seeding.search(function, lambda value: issubclass(type(value), v2.Transform))
    return any(is_torchvision(step) for transform in found for step in steps_of(transform))


def _is_v2(step: Any) -> bool:
    if isinstance(step, v2.Transform):
        return True
    children = getattr(step, "transforms", ()) if is_torchvision(step) else ()  # v1.RandomApply and the like
    return len(children) > 0 and all(_is_v2(each) for child in children for each in steps_of(child))


def _moves(step: Any) -> bool:
    """Return whether a step may move pixels. A step that the user wrote is assumed to do so."""
    if not type(step).__module__.startswith("torchvision"):
        return True
    return bool(_MOVES.search(type(step).__name__)) or any(map(_moves, getattr(step, "transforms", ())))


def _takes_annotations(step: Any) -> bool:
    has_dtype_for_masks = isinstance(step, v2.ToDtype) and isinstance(step.dtype, dict)
    return _moves(step) or has_dtype_for_masks or bool(re.search("BoundingBox|KeyPoints", type(step).__name__))


class _Hidden:
    """Hides an array from a converter such as v2.ToImage, which would treat the array as an image."""

    def __init__(self, array: Array) -> None:
        self.array = array


class TorchvisionCall:
    """A pipeline of torchvision's transforms, as a function of a sample.

    Attributes:
        has_converted: Whether any sample so far needed a conversion, and so differs from the plain pipeline's result.
    """

    def __init__(self, steps: list[Any], field: str | None, context: Context) -> None:
        self._steps, self._field = steps, field
        self._annotated, self._annotations = context.annotated, context.annotations
        self._unmoved = UnmovedSearch(context)
        self.has_converted = False

    def __call__(self, sample: Any) -> Any:
        path = [] if self._field is None else tree.path_to(sample, self._field)
        if isinstance(branch := tree.get(sample, path), Mapping | list | tuple) or not path:
            return tree.put(sample, path, self._run(branch, None))
        return self._run(sample, self._field)

    def _run(self, sample: Any, field: str | None) -> Any:
        """Run the steps. With a `field`, they see only that image and, where they need them, its annotations."""
        source: Array | None = None  # the image's original array, if the result must be converted back to one
        formats: dict[str, Any] = {}  # the format of each field of boxes, which a step may change
        is_image_alone = field is not None
        for at, step in enumerate(self._steps):
            if (path := self._image_path(sample, field)) is None:
                sample = self._run_without_image(step, sample)
                continue
            name, image = "/".join(map(str, path)) or tree.LONE, tree.get(sample, path)
            if is_torchvision(step) and isinstance(image, np.ndarray) and not isinstance(step, _TAKE_ARRAYS):
                source, image, self.has_converted = image, self._from_array(image, name, self._steps[at:]), True
                sample = tree.put(sample, path, image)
            if isinstance(step, _CONVERTERS) or type(step).__module__.endswith("_presets"):
                source = None  # the pipeline chooses the layout itself
            if _is_v2(step) and _takes_annotations(step):
                sample = self._run_annotated(step, sample, path, name, field is not None, formats)
            elif is_torchvision(step) and not _is_v2(step):
                is_image_alone = True
                self._warn_of_v1(step, sample, name)
                sample = tree.put(sample, path, step(image))
            elif field is not None or (is_image_alone and not _is_v2(step)):
                sample = tree.put(sample, path, step(image))
            else:
                sample = self._convert(step, sample, path) if isinstance(step, _CONVERTERS) else step(sample)
        if source is not None and (path := self._image_path(sample, field)) is not None:
            sample = tree.put(sample, path, _to_array(tree.get(sample, path), source))
        return sample

    def _image_path(self, sample: Any, field: str | None) -> list[Any] | None:
        if field is not None:
            return tree.path_to(sample, field)
        path = tree.find(sample, self._annotated)
        if path is None and not isinstance(sample, Mapping):
            path = [0] if isinstance(sample, list | tuple) and sample else []
        leaf = None if path is None else tree.get(sample, path)
        return path if isinstance(leaf, Image.Image) or getattr(leaf, "ndim", 0) > 1 else None

    def _run_without_image(self, step: Any, sample: Any) -> Any:
        if is_torchvision(step) and not isinstance(step, _TAKE_ARRAYS):
            leaves = tree.leaves_of(sample)
            if not any(isinstance(leaf, torch.Tensor | Image.Image) for leaf in leaves.values()):
                raise ConfigError(
                    f"{type(step).__name__} needs an image, and the sample has no array {self._annotated!r}. "
                    f"Name the right one with `field`. The sample has {some(list(leaves), 8)}."
                )
        return step(sample)

    def _from_array(self, pixels: Array, name: str, steps: list[Any]) -> Any:
        """Convert an array to a PIL image if the remaining `steps` expect one, and otherwise to a tensor."""
        if self._annotations.get(name) == "mask":
            return tv_tensors.Mask(_channels_first(pixels))
        image_size(pixels, name)
        converter = next((step for step in steps if isinstance(step, _CONVERTERS)), None)
        if isinstance(converter, _FROM_PIL) and pixels.dtype == np.uint8 and pixels.ndim < 4:
            return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
        return (tv_tensors.Video if pixels.ndim == 4 else tv_tensors.Image)(_channels_first(pixels))

    def _followers(self, sample: Any, image: str) -> dict[str, list[Any]]:
        """Return the paths of the annotations of the field `image`, by name."""
        if image in self._annotations or (image != self._annotated and tree.find(sample, self._annotated)):
            return {}
        paths = {name: tree.find(sample, name) for name in self._annotations}
        return {name: path for name, path in paths.items() if path and tree.get(sample, path) is not None}

    def _warn_of_v1(self, step: Any, sample: Any, image: str) -> None:
        if _moves(step) and (left := self._followers(sample, image)):
            notes.add(
                f"torchvision's v1 transforms move {image!r}, and not {some(list(left))}. Import them from "
                "torchvision.transforms.v2, or set annotations = {} if that is meant."
            )

    def _convert(self, step: Any, sample: Any, image: list[Any]) -> Any:
        """Apply a converter such as v2.ToImage to a sample's images only. By itself it would convert every array."""
        size = np.shape(tree.get(sample, image))[:2]
        kept = [tree.get(sample, path) for name in self._annotations if (path := tree.find(sample, name))]

        def hide(leaf: Any) -> Any:
            if not isinstance(leaf, np.ndarray):
                return leaf
            if (leaf.ndim > 2 or leaf.shape == size) and not any(leaf is annotation for annotation in kept):
                return leaf
            self.has_converted = True
            return _Hidden(leaf)

        converted = step(tree.map_leaves(sample, hide))
        return tree.map_leaves(converted, lambda leaf: leaf.array if isinstance(leaf, _Hidden) else leaf)

    def _run_annotated(
        self, step: Any, sample: Any, path: list[Any], image_name: str, has_field: bool, formats: dict[str, Any]
    ) -> Any:
        """Run a v2 step on the image and its annotations. The annotations are tv_tensors only during this step."""
        image, followers = tree.get(sample, path), self._followers(sample, image_name)
        height, width = v2.functional.get_size(image)
        known = (tv_tensors.TVTensor,) if has_field else (tv_tensors.TVTensor, Image.Image)
        if _moves(step):
            unknown = tree.map_leaves(sample, lambda leaf: None if isinstance(leaf, known) else leaf)
            self._unmoved.warn(unknown, image_name, (height, width))
        wrapped = {
            name: WrappedAnnotation(name, self._annotations[name], tree.get(sample, place), (height, width), formats)
            for name, place in followers.items()
            if not isinstance(tree.get(sample, place), known)
        }
        self.has_converted |= bool(wrapped) or (has_field and bool(followers))
        boxes = next((each for each in wrapped.values() if each.kind == "boxes"), None)
        if boxes and isinstance(step, v2.SanitizeBoundingBoxes):
            return self._sanitize(step, sample, boxes)
        if has_field and not followers:
            return tree.put(sample, path, step(image))
        if not (has_field or wrapped):
            return step(sample)
        if wrapped and type(image) is torch.Tensor:
            image = tv_tensors.Image(image)  # next to a tv_tensors.Image, a plain tensor is not treated as an image
        # Annotations go beside the sample, not inside it, since torchvision does not look into JSON values.
        beside = {name: tree.get(sample, place) for name, place in followers.items() if has_field}
        beside |= {name: annotation.tensor for name, annotation in wrapped.items()}
        result, beside = step((image if has_field else tree.put(sample, path, image), beside))
        sample = tree.put(sample, path, result) if has_field else result
        for name, moved in beside.items():
            if name in wrapped:
                sample = put_annotation(sample, followers[name], wrapped[name].unwrap(moved))
            else:
                sample = tree.put(sample, followers[name], moved)
        return sample

    def _sanitize(self, step: Any, sample: Any, boxes: WrappedAnnotation) -> Any:
        """Drop the boxes that SanitizeBoundingBoxes would drop, and their rows in the per-box fields."""
        _, is_kept = v2.functional.sanitize_bounding_boxes(boxes.tensor, min_size=step.min_size, min_area=step.min_area)
        return keep_rows(sample, per_box_fields(sample, boxes.name, self._annotations), is_kept.numpy())


def _channels_first(pixels: Array) -> Any:
    """Return a channels-first tensor. It is a copy, because `pixels` may be a read-only view of the cache."""
    return torch.from_numpy(np.array(pixels if pixels.ndim == 2 else np.moveaxis(pixels, -1, -3), order="C"))


def _to_array(image: Any, source: Array) -> Any:
    """Convert a transformed image back to the layout of `source`, the array that it was made from."""
    if isinstance(image, torch.Tensor) and image.ndim > 2:
        pixels = np.moveaxis(tree.to_array(image, "image"), -3, -1)
        return pixels[..., 0] if source.ndim == 2 and pixels.shape[-1] == 1 else pixels
    return image
