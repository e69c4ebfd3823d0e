"""Whole training recipes: timm's ResNet recipe beside timm's own loader, and YOLO's mosaic beside OpenCV."""

import random
from functools import partial

import numpy as np

import batchwell
import data
import harness

SIZE = 640
# timm applies each of its two transformations with probability 0.5.
AUGMENT = {"op": "rand_augment", "num_ops": 1, "magnitude": 21, "p": 0.5, "interpolation": "bicubic"}
MIX = {"label_smoothing": 0.1, "num_classes": 1000}
RESNET = {
    "ops": [{"op": "random_resized_crop", "size": 224, "interpolation": "bicubic"}, {"op": "flip"}, AUGMENT, AUGMENT],
    "batch_ops": [
        {"op": "one_of", "ops": [{"op": "mixup", "alpha": 0.2, **MIX}, {"op": "cutmix", **MIX}]},
        {"op": "channels_first"},
    ],
    "last": "drop",
}
YOLO = {
    "ops": [
        {"op": "mosaic", "size": SIZE},
        {"op": "drop_boxes", "min_size": 2, "min_visible": 0.1},
        {"op": "color_jitter", "hue": 0.015, "saturation": 0.7, "brightness": 0.4},
        {"op": "flip"},
    ],
    "batch_size": 16,
}


def timm_rate(folder, seconds):
    """As timm's training script sets it up: workers give mixed uint8, and normalizing and erasing are for the GPU."""
    import torch
    from timm.data import FastCollateMixup, create_dataset, create_loader

    torch.set_num_threads(1)
    loader = create_loader(
        create_dataset("", str(folder)),
        224,
        64,
        is_training=True,
        interpolation="bicubic",
        auto_augment="rand-m7-mstd0.5-inc1",
        num_workers=harness.WORKERS,
        collate_fn=FastCollateMixup(mixup_alpha=0.2, cutmix_alpha=1.0, label_smoothing=0.1, num_classes=1000),
        device=torch.device("cpu"),
    ).loader
    images, labels = next(iter(loader))
    assert (images.dtype, images.shape, labels.shape) == (torch.uint8, (64, 3, 224, 224), (64, 1000))
    return harness.rate((len(batch[0]) for batch in harness.epochs(loader)), seconds)


class OpenCVMosaics:
    """The recipe as Ultralytics documents it, with the labels in memory and no cache of images."""

    def __init__(self, folder):
        self.files = sorted((folder / "images").iterdir())
        self.labels = [np.loadtxt(folder / "labels" / f"{file.stem}.txt", np.float32, ndmin=2) for file in self.files]

    def __len__(self):
        return len(self.files)

    def canvas(self, cv2, id):
        canvas, rows = np.full((2 * SIZE, 2 * SIZE, 3), 114, np.uint8), []
        x, y = (int(random.uniform(SIZE / 2, 1.5 * SIZE)) for _ in "xy")
        for at, other in enumerate([id, *random.choices(range(len(self)), k=3)]):
            image, labels = cv2.imread(str(self.files[other]), cv2.IMREAD_COLOR_RGB), self.labels[other]
            height, width = image.shape[:2]  # the longer side is SIZE already
            left, top = x if at % 2 else x - width, y if at > 1 else y - height
            place = canvas[max(top, 0) : top + height, max(left, 0) : left + width]
            place[...] = image[max(-top, 0) :, max(-left, 0) :][: place.shape[0], : place.shape[1]]
            centres, halves = labels[:, 1:3] * (width, height) + (left, top), labels[:, 3:] * (width, height) / 2
            rows.append(np.hstack([centres - halves, centres + halves, labels[:, :1]]))
        return canvas, np.concatenate(rows)

    def __getitem__(self, id):
        import cv2

        cv2.setNumThreads(0)
        canvas, rows = self.canvas(cv2, id)
        zoom = random.uniform(0.5, 1.5)
        shift = [random.uniform(0.4, 0.6) * SIZE - zoom * SIZE for _ in "xy"]
        matrix = np.array([[zoom, 0, shift[0]], [0, zoom, shift[1]]])
        image = cv2.warpAffine(canvas, matrix, (SIZE, SIZE), borderValue=(114,) * 3)
        whole = rows[:, :4] * zoom + shift * 2
        boxes = whole.clip(0, SIZE)
        sides = boxes[:, 2:] - boxes[:, :2]
        is_kept = (sides > 2).all(1) & (sides.prod(1) > 0.1 * (whole[:, 2:] - whole[:, :2]).prod(1))
        hue, saturation, value = np.random.uniform(-1, 1, 3) * (0.015, 0.7, 0.4)
        levels = np.arange(256)
        tables = [(levels + hue * 180) % 180, levels * (1 + saturation), levels * (1 + value)]
        table = np.stack(tables, -1).clip(0, 255).astype(np.uint8)[None]
        image = cv2.cvtColor(cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV), table), cv2.COLOR_HSV2RGB)
        if random.random() < 0.5:
            image, boxes[:, [0, 2]] = cv2.flip(image, 1), SIZE - boxes[:, [2, 0]]
        return image, boxes[is_kept].astype(np.float32), rows[is_kept, 4].astype(np.int64)


def collate_detections(samples):
    import torch

    images, boxes, labels = zip(*samples, strict=True)
    return torch.utils.data.default_collate(images), boxes, labels


def opencv_rate(folder, seconds):
    import torch

    loader = torch.utils.data.DataLoader(
        OpenCVMosaics(folder),
        16,
        shuffle=True,
        num_workers=harness.WORKERS,
        persistent_workers=True,
        collate_fn=collate_detections,
    )
    assert next(iter(loader))[0].shape == (16, SIZE, SIZE, 3)
    return harness.rate((len(batch[0]) for batch in harness.epochs(loader)), seconds)


def ours(config, shape, seconds, **server):
    with harness.serve(config, **server) as service:
        with batchwell.Loader(service.url) as loader:
            assert (loader[0]["image"].dtype, loader[0]["image"].shape) == (np.uint8, shape)
        return harness.in_own_process(harness.pull, service.url, seconds, "auto")


def classification(given):
    folder = data.photos(given.data, given.photos)
    config = harness.one_stream({"type": "images", "path": folder}, **RESNET)
    contenders = {
        "batchwell": partial(ours, config, (64, 3, 224, 224), given.seconds),
        "timm's loader": partial(harness.in_own_process, timm_rate, folder, given.seconds),
    }
    harness.compare("timm's ResNet recipe", contenders, given.rounds)


def detection(given):
    folder = data.scenes(given.data, given.photos)
    config = harness.one_stream({"type": "images", "path": folder / "images", "boxes": folder / "labels"}, **YOLO)
    contenders = {
        "batchwell": partial(ours, config, (16, SIZE, SIZE, 3), given.seconds),
        "DataLoader, OpenCV": partial(harness.in_own_process, opencv_rate, folder, given.seconds),
    }
    harness.compare("YOLO's mosaic recipe", contenders, given.rounds)


if __name__ == "__main__":
    parser = harness.arguments(__doc__)
    parser.add_argument("photos", help="any folder of real photos")
    harness.run_parts(parser, classification, detection)
