"""Trains a small denoising autoencoder on 3-frame windows, with PyTorch: python examples/denoise.py [CONFIG]"""

import json
import sys
from pathlib import Path

import torch
from torch import nn

import batchwell

CONFIG = Path(__file__).parents[1] / "config" / "windows.toml"
EPOCHS = 300  # the example's clips make one step an epoch


class Autoencoder(nn.Module):
    """It sees a window's frames together, as the channels of one image."""

    def __init__(self, channels=3 * 3, width=48):
        super().__init__()
        self.encode = nn.Sequential(
            nn.Conv2d(channels, width, 4, 2, 1), nn.GELU(), nn.Conv2d(width, width, 3, 1, 1), nn.GELU()
        )
        self.decode = nn.ConvTranspose2d(width, channels, 4, 2, 1)

    def forward(self, window):
        return self.decode(self.encode(window.flatten(1, 2))).view_as(window)


def loss_of(guess, batch):
    """The mask lines up with the target, and makes the moving shape count double."""
    return ((guess - batch["target"]) ** 2 * (1 + batch["mask"][:, :, None])).mean()


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the other cores prepare batches
    model = Autoencoder()
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    with (
        batchwell.serve(sys.argv[1] if sys.argv[1:] else CONFIG) as service,
        batchwell.Loader(service.url, "train", output="torch") as train,
        batchwell.Loader(service.url, "val", output="torch") as val,
    ):
        for epoch in range(EPOCHS):
            for batch in train:
                optimizer.zero_grad()
                loss_of(model(batch["input"]), batch).backward()
                optimizer.step()
            if epoch % 50 == 49:
                with torch.no_grad():
                    losses = [(loss_of(model(batch["input"]), batch), loss_of(batch["input"], batch)) for batch in val]
                for name, value in zip(("val_loss", "val_input_loss"), torch.tensor(losses).mean(0), strict=True):
                    print(json.dumps({"metric": name, "value": round(value.item(), 4), "epoch": epoch}), flush=True)


if __name__ == "__main__":
    main()
