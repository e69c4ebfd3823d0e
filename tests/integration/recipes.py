"""Training scripts in the usual PyTorch style, for two ranks: recipes.py FOLDER.

Each takes `make_loader`, so that the line that builds the loader is all that differs between its runs.
"""

import functools
import json
import logging
import math
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Sampler, SequentialSampler, default_collate
from torchvision import tv_tensors
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.transforms import v2

import batchwell


class Pictures(Dataset):
    def __init__(self, transform):
        self.images, self.transform = torch.randint(0, 256, (26, 3, 16, 16), dtype=torch.uint8), transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(self.images[index]), index % 4, index


class RepeatedAugmentation(Sampler):
    """Lists each sample three times in a row, deals the list to the ranks, and keeps an epoch's usual length."""

    def __init__(self, dataset):
        self.size, self.epoch = len(dataset), 0

    def __len__(self):
        return math.ceil(self.size / dist.get_world_size())

    def __iter__(self):
        order = torch.randperm(self.size, generator=torch.Generator().manual_seed(self.epoch))
        return iter(order.repeat_interleave(3)[dist.get_rank() :: dist.get_world_size()][: len(self)].tolist())

    def set_epoch(self, epoch):
        self.epoch = epoch


def classify(make_loader):
    to_float, mixup = v2.ToDtype(torch.float32, scale=True), v2.MixUp(num_classes=4)

    def collate_fn(samples):
        images, labels, indices = default_collate(samples)
        return *mixup(images, labels), indices

    dataset = Pictures(v2.Compose([v2.RandomResizedCrop(8), v2.RandomHorizontalFlip(), to_float]))
    sampler = RepeatedAugmentation(dataset)
    loader = make_loader(dataset, batch_size=4, sampler=sampler, num_workers=1, collate_fn=collate_fn, drop_last=True)
    model = DistributedDataParallel(nn.Sequential(nn.Conv2d(3, 4, 8), nn.Flatten()))
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.01), [len(loader), len(loader.dataset), loader.batch_size]
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for images, targets, indices in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), targets).backward()
            optimizer.step()
            assert targets.shape == (4, 4) and torch.allclose(targets.sum(1), torch.ones(4))
            seen.append(indices.tolist())
    return seen


class Scenes(Dataset):
    def __init__(self, transforms):
        self.sizes, self.transforms = [(32, 48) if index % 3 else (48, 32) for index in range(14)], transforms

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        count, size = index % 3, self.sizes[index]
        boxes = tv_tensors.BoundingBoxes(
            torch.tensor([[2.0, 4, 20, 24]]).repeat(count, 1), format="XYXY", canvas_size=size
        )
        target = {"boxes": boxes, "labels": torch.ones(count, dtype=torch.int64), "image_id": index}
        return self.transforms(tv_tensors.Image(torch.rand(3, *size)), target)


class ByAspectRatio(Sampler):
    """Batches wide pictures apart from tall ones. Every rank gets as many batches."""

    def __init__(self, sampler, is_wide, batch_size):
        self.sampler, self.is_wide, self.batch_size = sampler, is_wide, batch_size

    def __len__(self):
        return math.ceil(len(self.sampler) / self.batch_size)

    def __iter__(self):
        waiting = {True: [], False: []}
        for index in self.sampler:
            waiting[self.is_wide[index]].append(index)
            if len(waiting[self.is_wide[index]]) == self.batch_size:
                yield waiting[self.is_wide[index]]
                waiting[self.is_wide[index]] = []
        if rest := waiting[True] + waiting[False]:
            yield rest


def detect(make_loader, keeps_types=True):
    dataset = Scenes(v2.RandomHorizontalFlip())
    sampler = DistributedSampler(dataset)
    batch_sampler = ByAspectRatio(sampler, [width > height for height, width in dataset.sizes], 2)
    loader = make_loader(
        dataset, batch_sampler=batch_sampler, num_workers=1, collate_fn=lambda batch: tuple(zip(*batch, strict=True))
    )
    backbone = nn.Conv2d(3, 4, 8, 8)
    backbone.out_channels = 4
    heads = {"box_head": TwoMLPHead(4 * 49, 8), "box_predictor": FastRCNNPredictor(8, 2)}
    anchors = AnchorGenerator(((16,),), ((1.0,),))
    model = DistributedDataParallel(
        FasterRCNN(backbone, min_size=32, max_size=48, rpn_anchor_generator=anchors, **heads)
    )
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.001), [len(loader)]
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for images, targets in loader:
            targets = [{k: v.to("cpu") if isinstance(v, torch.Tensor) else v for k, v in t.items()} for t in targets]
            optimizer.zero_grad()
            sum(model(list(images), targets).values()).backward()
            optimizer.step()
            seen.append([int(target["image_id"]) for target in targets])
            if keeps_types:
                assert type(targets[0]["image_id"]) is int and type(images[0]) is tv_tensors.Image
                assert targets[0]["boxes"].canvas_size == dataset.sizes[targets[0]["image_id"]]
    return seen


def validate():
    """Rank 0 alone reads the first and the last of these loaders."""
    for size, ranks, options in ((9, [0], {}), (8, [0, 1], {}), (7, [0], {"sampler": SequentialSampler(range(7))})):
        with batchwell.local(range(size), 2, False, num_workers=1, **options) as loader:
            dist.barrier()
            list(loader) if dist.get_rank() in ranks else None


def main(folder):
    dist.init_process_group("gloo")
    logging.basicConfig(filename=Path(folder, f"{dist.get_rank()}.log"))
    plain, kept = (functools.partial(batchwell.local, **each) for each in ({"output": "torch"}, {"keep_types": True}))
    seen = {
        "classify": [classify(DataLoader), classify(plain)],
        "detect": [detect(DataLoader), detect(kept), detect(plain, keeps_types=False)],
    }
    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(seen))
    validate()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
