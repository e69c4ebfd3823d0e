"""What a trainer sees: its wait for data, and its accuracy beside torchvision's loader."""

import statistics
import time
from pathlib import Path

import batchwell
from harness import WORKERS, arguments, run_parts, serve

STEP = 0.05
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
TO_MODEL = [{"op": "normalize", "mean": MEAN, "std": STD}, {"op": "channels_first"}]
OPS = {
    "train": [{"op": "random_resized_crop", "size": 224}, {"op": "flip"}, *TO_MODEL],
    "val": [{"op": "resize", "size": 256}, {"op": "center_crop", "size": 224}, *TO_MODEL],
}
EPOCHS = 5


def config(photos):
    return {"streams": {part: {"source": {"type": "images", "path": photos / part}, "ops": OPS[part]} for part in OPS}}


def waiting(given):
    """All the time outside the steps, from the first batch on."""
    with serve(config(given.photos)) as service:
        for transport in ("http", "ws"):
            with batchwell.Loader(service.url, "train", batch_size=16, output="torch", transport=transport) as loader:
                started, stepping, epochs = None, 0.0, 0
                while not started or time.perf_counter() - started < given.seconds:
                    loader.set_epoch(epochs)
                    for _ in loader:
                        began = time.perf_counter()
                        started = started or began
                        time.sleep(STEP)
                        stepping += time.perf_counter() - began
                    epochs += 1
                share = 1 - stepping / (time.perf_counter() - started)
            print(f"{transport}: waited {share:.2%} of {epochs} epochs of {len(loader)} steps")


def fit(train, val, classes, seed):
    """A new head on a frozen, pretrained ResNet-18."""
    import timm
    import torch

    torch.manual_seed(seed)
    body = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval().requires_grad_(False)
    head = torch.nn.Linear(body.num_features, classes)
    optimizer = torch.optim.Adam(head.parameters(), 0.01)
    for _ in range(EPOCHS):
        for images, labels in train:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(head(body(images)), labels).backward()
            optimizer.step()
    return torch.cat([head(body(images)).argmax(1) == labels for images, labels in val]).float().mean().item()


def accuracy(given):
    import torch
    from torchvision import transforms as T
    from torchvision.datasets import ImageFolder

    steps = {"train": [T.RandomResizedCrop(224), T.RandomHorizontalFlip()], "val": [T.Resize(256), T.CenterCrop(224)]}
    folders = [
        ImageFolder(given.photos / part, T.Compose([*steps[part], T.ToTensor(), T.Normalize(MEAN, STD)]))
        for part in OPS
    ]
    found = {"batchwell": [], "torchvision": []}
    with serve(config(given.photos)) as service:
        for seed in range(given.rounds):
            options = {
                "batch_size": 32,
                "seed": seed,
                "output": "torch",
                "transform": lambda b: (b["image"], b["label"]),
            }
            with (
                batchwell.Loader(service.url, "train", **options) as train,
                batchwell.Loader(service.url, "val", **options) as val,
            ):
                found["batchwell"].append(fit(train, val, len(train.classes), seed))
            theirs = [torch.utils.data.DataLoader(folder, 32, shuffle=True, num_workers=WORKERS) for folder in folders]
            found["torchvision"].append(fit(*theirs, len(folders[0].classes), seed))
    for name, values in found.items():
        each = ", ".join(f"{value:.1%}" for value in values)
        print(f"{name}: {statistics.mean(values):.1%} of {len(folders[1])} photos ({each})")


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("photos", type=lambda text: Path(text).resolve(), help="a folder with train/ and val/")
    run_parts(parser, waiting, accuracy)
