"""Hugging Face's Trainer, through the subclass that takes loaders."""

from pathlib import Path

import torch
import transformers

import batchwell


class Model(torch.nn.Linear):
    def forward(self, image, return_loss=True):
        return {"loss": torch.nn.functional.mse_loss(super().forward(image), image)}


class Report(transformers.TrainerCallback):
    def on_evaluate(self, args, state, control, metrics, **others):
        reporter.log(val_loss=metrics["eval_loss"], epoch=round(state.epoch) - 1)


arguments = transformers.TrainingArguments(
    "checkpoints", num_train_epochs=8, learning_rate=0.05, eval_strategy="epoch", disable_tqdm=True
)

with (
    batchwell.serve(Path(__file__).with_name("shapes.toml"), runs="runs") as service,
    batchwell.Loader(service.url, "train") as train,
    batchwell.Loader(service.url, "val") as val,
    batchwell.Reporter("transformers", train, logdir="logs") as reporter,
):
    batchwell.transformers.Trainer(
        Model(3, 3), arguments, train_dataset=train, eval_dataset=val, callbacks=[Report]
    ).train()
