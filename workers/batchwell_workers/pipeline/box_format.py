"""The stream key `box_format`: converts a source's boxes to x1, y1, x2, y2 before any op moves them."""

from typing import Any

from batchwell._wire.leaves import is_instance
from batchwell.errors import ConfigError, some
from batchwell_workers.batches import tree
from batchwell_workers.ops.annotations import checked_boxes, put_annotation
from batchwell_workers.pipeline.chain import SampleTrace
from batchwell_workers.protocol.spec import StreamSpec


class BoxConversion:
    """Converts a sample's boxes once, as soon as the sample has any.

    `image` names the field that the boxes refer to. Boxes that appear in another field later were made from converted
    boxes, so they are left alone.
    """

    def __init__(self, spec: StreamSpec, image: str) -> None:
        self._format, self._image = spec.box_format, image
        boxes = [name for name, kind in spec.followers.items() if kind == "boxes"]
        self.fields = [] if spec.box_format == "xyxy" else boxes
        self.are_required = True

    def is_due(self, trace: SampleTrace) -> bool:
        return bool(self.fields) and not trace.has_corners

    def convert(self, sample: Any, trace: SampleTrace) -> Any:
        for name in self.fields if self.is_due(trace) else ():
            if path := tree.find(sample, name):
                trace.stage, trace.has_corners = "box_format", True
                if (leaf := tree.get(sample, path)) is not None:
                    sample = put_annotation(sample, path, checked_boxes(leaf, name, self._size(sample), self._format))
        return sample

    def check_found(self, sample: Any, trace: SampleTrace) -> None:
        """Raise ConfigError if the sample never had a field of boxes.

        Its boxes probably have another name, and would be served unconverted.
        """
        if self.are_required and self.is_due(trace):
            trace.stage = "box_format"
            raise ConfigError(
                f"the sample has no field {self.fields[0]!r}. Name its boxes in `annotations`, as in "
                f'{{ "objects/bbox" = "boxes" }}. It has {some(list(tree.leaves_of(sample, in_lists=False)), 8)}.'
            )

    def _size(self, sample: Any) -> tuple[int, int]:
        """Return the image's two longest axes.

        The size only serves to tell pixel coordinates from normalized ones, so these axes suffice in any layout.
        """
        image: Any = tree.get(sample, path) if (path := tree.find(sample, self._image)) else None
        sides = image.size if is_instance(image, "PIL.Image", "Image") else getattr(image, "shape", ())
        *_, shorter, longer = sorted([0, 0, *sides])
        return shorter, longer
