"""User code with torchvision's transforms, for integration/test_torchvision.py."""

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from support.detection import BOXES, LABELS
from support.inline import photo

MEAN_AND_STD = [0.5, 0.4, 0.3], [0.2, 0.3, 0.4]


class Scenes:
    def __init__(self, pil=False, annotated=True):
        self.pil, self.annotated = pil, annotated

    def __len__(self):
        return len(BOXES)

    def __getitem__(self, at):
        image = photo(seed=at)
        annotations = {
            "mask": image[..., 0] // 64,
            "keypoints": np.array([[3, 4, 2], [50, 30, 1]], np.float32),
            "boxes": np.array(BOXES[at], np.float32),
            "box_labels": np.array(LABELS[at], np.int64),
        }
        return {"image": Image.fromarray(image) if self.pil else image, **(annotations if self.annotated else {})}


def as_torchvision_has_it(at):
    sample, size = Scenes()[at], (60, 80)
    return {
        "image": tv_tensors.Image(sample["image"].transpose(2, 0, 1).copy()),
        "mask": tv_tensors.Mask(sample["mask"]),
        "keypoints": tv_tensors.KeyPoints(sample["keypoints"][:, :2], canvas_size=size),
        "boxes": tv_tensors.BoundingBoxes(sample["boxes"].reshape(-1, 4), format="XYXY", canvas_size=size),
        "labels": torch.tensor(sample["box_labels"]),
    }


class Native:
    """Samples that are tv_tensors already, as torchvision's wrappers of data sets give them."""

    def __len__(self):
        return len(BOXES)

    def __getitem__(self, at):
        return as_torchvision_has_it(at)


class Written:
    """Boxes in another format, as an array or as a BoundingBoxes that knows it."""

    def __init__(self, format, wrapped=False):
        self.format, self.wrapped = format, wrapped

    def __len__(self):
        return len(BOXES)

    def __getitem__(self, at):
        boxes = v2.ConvertBoundingBoxFormat(self.format.upper())(as_torchvision_has_it(at)["boxes"])
        return {"image": photo(seed=at), "boxes": boxes if self.wrapped else boxes.numpy()}


flip = v2.RandomHorizontalFlip(1)
resize = v2.Resize((30, 50))
turn = v2.RandomRotation((25, 25), fill={tv_tensors.Mask: 255, "others": 7})
nested = v2.Compose([v2.RandomApply([v2.Pad(6), flip], 1), v2.Compose([v2.CenterCrop(50), v2.RandomInvert(1)])])
sanitized = v2.Compose([v2.CenterCrop((60, 8)), v2.SanitizeBoundingBoxes()])
to_tensor = v2.Compose([v2.ToImage(), flip, v2.ToDtype(torch.float32, scale=True), v2.Normalize(*MEAN_AND_STD)])
classic = v1.Compose([v1.Resize(32), v1.CenterCrop(32), v1.ToTensor(), v1.Normalize(*MEAN_AND_STD)])
random_crop = v2.RandomCrop(40)
own_in_v1 = v1.RandomApply([v1.Lambda(lambda sample: {**sample, "image": sample["image"][::-1]})], 1)
own_on_an_array = v2.RandomChoice([lambda image: image[::-1]])


def hides_a_transform(sample):
    return {**sample, "image": flip(sample["image"])}


def converts_for_a_transform(sample):
    return {**sample, "image": np.asarray(flip(Image.fromarray(sample["image"])))}


def for_a_detector(samples):
    images = [v2.functional.to_image(np.array(each["image"], np.uint8)) / 255 for each in samples]
    return images, [{"boxes": torch.tensor(s["boxes"]), "labels": torch.tensor(s["box_labels"])} for s in samples]
