"""Accelerate takes the bare loader. Run it with python, or with accelerate launch."""

from pathlib import Path

import accelerate
import torch

import batchwell

accelerator = accelerate.Accelerator()
model = torch.nn.Linear(3, 3)
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.05))


def losses_of(batch):
    return (model(batch["image"]) - batch["image"]).square().mean((1, 2, 3))


with (
    batchwell.serve(Path(__file__).with_name("shapes.toml"), runs="runs") as service,
    batchwell.Loader(service.url, "train", device=accelerator.device) as train,
    batchwell.Loader(service.url, "val", device=accelerator.device) as val,
    batchwell.Reporter("accelerate", train, logdir="logs") as reporter,
):
    accelerator.register_for_checkpointing(train)  # save_state and load_state then keep its position
    for epoch in range(train.epoch, 8):
        for batch in train:
            optimizer.zero_grad()
            accelerator.backward(losses_of(batch).mean())
            optimizer.step()
        with torch.no_grad():
            losses = torch.cat([accelerator.gather_for_metrics(losses_of(batch)) for batch in val])
        reporter.log(val_loss=losses.mean(), epoch=epoch)
