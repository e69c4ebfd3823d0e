"""A plain PyTorch loop."""

from pathlib import Path

import torch

import batchwell

device = "cuda" if torch.cuda.is_available() else "cpu"
model = torch.nn.Linear(3, 3).to(device)
optimizer = torch.optim.Adam(model.parameters(), 0.05)


def loss_of(batch):
    return torch.nn.functional.mse_loss(model(batch["image"]), batch["image"])


with (
    batchwell.serve(Path(__file__).with_name("shapes.toml"), runs="runs") as service,
    batchwell.Loader(service.url, "train", device=device) as train,
    batchwell.Loader(service.url, "val", device=device) as val,
    batchwell.Reporter("torch", train, logdir="logs") as reporter,
):
    for epoch in range(train.epoch, 8):
        for batch in train:
            optimizer.zero_grad()
            (loss := loss_of(batch)).backward()
            optimizer.step()
            reporter.log(loss=loss)
        with torch.no_grad():
            reporter.log(val_loss=sum(map(loss_of, val)) / len(val), epoch=epoch)
            reporter.preview(val, lambda batch: (batch["image"], model(batch["image"])), epoch=epoch)
