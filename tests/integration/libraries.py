"""Datasets as people write them with torch, OpenCV and albumentations. Workers import it."""

import albumentations as A
import cv2
import numpy as np
import torch

PIXELS = np.arange(16 * 16 * 3, dtype=np.uint8).reshape(16, 16, 3)


def pipeline(seed=None):
    return A.Compose([A.OneOf([A.GaussNoise(p=1)], p=1), A.Rotate(p=1)], seed=seed)


SHARED, LONE = pipeline(), A.GaussNoise(p=1)


class Drawing(torch.utils.data.Dataset):
    def __init__(self):
        self.held, self.seeded, self.lazy = pipeline(), pipeline(137), None

    def __len__(self):
        return 24

    def __getitem__(self, id):
        self.lazy = self.lazy or pipeline(1)
        ways = {"held": self.held, "seeded": self.seeded, "lazy": self.lazy, "shared": SHARED, "lone": LONE}
        sample = {name: way(image=PIXELS)["image"] for name, way in (ways | {"fresh": pipeline()}).items()}
        sample["again"] = self.held(image=PIXELS)["image"]
        return sample | {"torch": torch.rand(4), "cv2": cv2.randu(np.zeros(4), 0, 1)}


class Pairs(Drawing):
    """Gives two images one augmentation, in both of the usual ways."""

    def __getitem__(self, id):
        seed, images = np.random.randint(1 << 30), []
        for _ in range(2):
            self.held.set_random_seed(seed)
            images.append(self.held(image=PIXELS)["image"])
        return *images, *(pipeline(seed)(image=PIXELS)["image"] for _ in range(2))
