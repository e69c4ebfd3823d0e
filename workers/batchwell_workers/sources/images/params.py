"""The keys of an `images` source."""

from typing import Annotated, Any, Literal

import msgspec

from batchwell.errors import ConfigError
from batchwell_workers.formats.annotations.coco import MAX_KEYPOINTS, CocoField
from batchwell_workers.formats.images.reader import Decode, Orientation
from batchwell_workers.formats.images.yolo import KindWithPoses
from batchwell_workers.sources.class_folders import Classes, check_classes
from batchwell_workers.storage import listing


class ImagesParams(listing.Located, frozen=True, kw_only=True):
    masks: str | None = None
    keypoints: str | None = None
    boxes: str | None = None
    captions: str | None = None
    yolo: KindWithPoses | None = None
    keypoint_shape: tuple[Annotated[int, msgspec.Meta(ge=1, le=MAX_KEYPOINTS)], Literal[2, 3]] | None = None
    box_classes: Annotated[list[str], msgspec.Meta(min_length=1)] | None = None
    mask_classes: list[str] | None = None
    coco: str | None = None
    coco_fields: list[CocoField] = []  # noqa: RUF012 (msgspec copies it)
    metadata: str | dict[str, Any] | None = None
    image_list: str | None = None
    classes: Classes = True
    decode: Decode = None
    orientation: Orientation = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_classes(self.classes)
        if self.split:
            raise ConfigError(f"images take no split. Name its folder in the path, as in {self.path}/{self.split}.")
        for key, needed, is_there in (
            ("coco_fields", "coco", self.coco),
            ("box_classes", "boxes", self.boxes),
            ("mask_classes", "masks", self.masks),
            ("keypoint_shape", 'yolo = "poses"', self.yolo == "poses"),
        ):
            if getattr(self, key) and not is_there:
                raise ConfigError(f"{key} needs {needed}. Set that too, or leave {key} out.")
        if self.coco and (self.boxes or self.yolo):
            raise ConfigError("coco gives the boxes, so leave out boxes and yolo.")
        if self.keypoints and (self.yolo == "poses" or "keypoints" in self.coco_fields):
            raise ConfigError("the objects have keypoints of their own, so leave out the key keypoints.")

    @property
    def has_geometry(self) -> bool:
        """Whether a sample has fields that must be moved with its image."""
        return bool(self.masks or self.keypoints or self.boxes or self.coco)
