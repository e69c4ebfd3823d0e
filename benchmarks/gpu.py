"""ResNets fed by batchwell, by a DataLoader and from synthetic data, and a check that batches stay exact meanwhile.

`--device cpu --size 32 --batch 8` runs all of it without a GPU, which tests the script and measures nothing of use.
"""

import contextlib
import itertools
import os
import time
from functools import partial

import torch
import torchvision
from torchvision.io import decode_image
from torchvision.transforms import v2

import batchwell
import data
import harness

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
NORMALIZE = [{"op": "normalize", "mean": MEAN, "std": STD}, {"op": "channels_first"}]
CHECKED = 100  # batches


def make_step(name, device):
    """A training step as it is usually tuned: mixed precision, with the channels last in memory."""
    model = torchvision.models.get_model(name).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step(images, labels):
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = torch.nn.functional.cross_entropy(
                model(images.contiguous(memory_format=torch.channels_last)), labels
            )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def train(step, batches, given):
    """Samples a second. The device is waited for only at both ends of the timed part."""

    def run(seconds):
        count, started = 0, time.perf_counter()
        while time.perf_counter() - started < seconds:
            images, labels = next(batches)
            step(images, labels)
            count += len(labels)
        if given.device.type == "cuda":
            torch.cuda.synchronize()
        return count / (time.perf_counter() - started)

    run(given.warm_up)
    return run(given.seconds)


@contextlib.contextmanager
def service_for(folder, given, workers, **server):
    ops = [{"op": "random_resized_crop", "size": given.size}, {"op": "flip"}]
    config = harness.one_stream({"path": folder}, ops=ops, batch_size=given.batch, last="drop")
    with harness.serve(config, workers=workers, memory="auto", **server) as service:
        yield service.url


def from_batchwell(step, folder, given, workers, **server):
    with (
        service_for(folder, given, workers, **server) as url,
        batchwell.Loader(url, device=given.device, device_ops=NORMALIZE) as loader,
    ):
        return train(step, ((batch["image"], batch["label"]) for batch in harness.epochs(loader)), given)


def from_dataloader(step, folder, given, workers):
    """As torchvision advises for speed, and like ours with uint8 up to the device."""
    transform = v2.Compose([v2.RandomResizedCrop(given.size), v2.RandomHorizontalFlip()])
    dataset = torchvision.datasets.ImageFolder(folder, transform, loader=partial(decode_image, mode="RGB"))
    sampler = torch.utils.data.RandomSampler(dataset, num_samples=10**8)  # one long epoch, so it never restarts
    pins = given.device.type == "cuda"
    loader = torch.utils.data.DataLoader(dataset, given.batch, sampler=sampler, num_workers=workers, pin_memory=pins)
    mean, std = (255 * torch.tensor(each, device=given.device)[:, None, None] for each in (MEAN, STD))
    moved = ([part.to(given.device, non_blocking=True) for part in batch] for batch in loader)
    return train(step, (((images - mean) / std, labels) for images, labels in moved), given)


def from_synthetic(step, given):
    images = torch.randn(given.batch, 3, given.size, given.size, device=given.device)
    return train(step, itertools.repeat((images, torch.zeros_like(images[:, 0, 0, 0], dtype=torch.int64))), given)


def speed(given):
    folder = data.photos(given.data, given.photos)
    for name in given.models:
        step, contenders = make_step(name, given.device), {}
        for workers in given.workers:
            ours = partial(from_batchwell, step, folder, given, workers)
            contenders[f"batchwell, {workers} workers"] = ours
            contenders[f"the same with the sample cache, {workers}"] = partial(ours, cache="auto")
            contenders[f"DataLoader, {workers} workers"] = partial(from_dataloader, step, folder, given, workers)
        harness.compare(name, contenders | {"synthetic data": partial(from_synthetic, step, given)}, given.rounds)


def exactness(given):
    """Each batch is summed on the device behind a step, when a buffer that was reused too early would show."""

    def checksum(images):
        places = torch.arange(1, images[0].numel() + 1, device=images.device)
        return (images.flatten(1) * places).sum(1)

    step = make_step(given.models[-1], given.device)
    with service_for(data.photos(given.data, given.photos), given, max(given.workers)) as url:
        with batchwell.Loader(url, output="torch") as loader:
            wanted = [checksum(batch["image"]) for batch in itertools.islice(harness.epochs(loader), CHECKED)]
        for options in ({"device": given.device}, {"pin_memory": True}):
            found = []
            with batchwell.Loader(url, **options) as loader:
                for batch in itertools.islice(harness.epochs(loader), CHECKED):
                    images, labels = (batch.pop(key).to(given.device, non_blocking=True) for key in ("image", "label"))
                    step(images.permute(0, 3, 1, 2) / 255, labels)
                    found.append(checksum(images))
            if wrong := sum(not torch.equal(one.cpu(), other) for one, other in zip(found, wanted, strict=True)):
                raise SystemExit(f"with {options}, {wrong} of {CHECKED} batches differ on the device")
            print(f"with {options}, all {CHECKED} batches are exact on the device")


if __name__ == "__main__":
    parser = harness.arguments(__doc__)
    parser.add_argument("photos", help="any folder of real photos")
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--models", nargs="+", default=["resnet18", "resnet50"])
    parser.add_argument("--workers", type=int, nargs="+", default=sorted({2, 8, len(os.sched_getaffinity(0))}))
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--warm-up", type=float, default=6.0, help="seconds, which also fill the sample cache")
    torch.backends.cudnn.benchmark = True
    harness.run_parts(parser, exactness, speed)
