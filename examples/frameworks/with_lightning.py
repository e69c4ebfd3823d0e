"""Lightning takes the bare loader, and keeps its position in checkpoints."""

from pathlib import Path

import lightning
import torch

import batchwell


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 3)

    def forward(self, image):
        return self.layer(image)

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self(batch["image"]), batch["image"])

    def validation_step(self, batch):
        image = batch["image"][batch["valid"]]  # on several ranks, the last step may hold filler
        self.log("val_loss", (self(image) - image).square().mean().nan_to_num(), batch_size=len(image), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


with (
    batchwell.serve(Path(__file__).with_name("shapes.toml"), runs="runs") as service,
    batchwell.Loader(service.url, "train", output="torch") as train,
    batchwell.Loader(service.url, "val", output="torch", with_info=True) as val,
    batchwell.Reporter("lightning", train, logdir="logs") as reporter,
):
    callback = batchwell.lightning.Report(reporter, preview=val)
    lightning.Trainer(max_epochs=8, callbacks=[callback], logger=False).fit(Module(), train, val)
