"""Training scripts that write down the ids that each step saw: trainers.py SCRIPT URL FOLDER [WORDS]."""

import json
import os
import sys
from pathlib import Path

import numpy as np

import batchwell


def record(folder, rank, kind, epoch, ids, valid):
    with open(Path(folder, f"seen-{rank}.jsonl"), "a") as file:
        file.write(json.dumps([kind, epoch, np.asarray(ids)[np.asarray(valid, bool)].tolist()]) + "\n")


def loaders(url, **options):
    options = {"batch_size": 8, "with_info": True, "output": "torch", **options}
    if batchwell.Loader(url, "train").batch_size is None:  # the streams have buckets
        del options["batch_size"]
    return batchwell.Loader(url, "train", **options), batchwell.Loader(url, "val", **options)


def plain(url, folder, stop="-1"):
    import torch
    import torch.distributed as ranks

    (train, val), saved = loaders(url), Path(folder, "saved.pt")
    ranks.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    if saved.exists():
        train.load_state_dict(torch.load(saved))
    for epoch in range(train.epoch, 3):
        train.sampler.set_epoch(epoch)
        for batch in train:
            model(batch["numpy"].float()[:, None]).sum().backward()
            record(folder, ranks.get_rank(), "train", epoch, batch["id"], batch["valid"])
            if train.info.step == int(stop):
                torch.save(train.state_dict(), saved) if not ranks.get_rank() else None
                return ranks.destroy_process_group()
        for batch in val:
            record(folder, ranks.get_rank(), "val", epoch, batch["id"], batch["valid"])
    return ranks.destroy_process_group()


def accelerated(url, folder):
    import accelerate
    import torch

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=3)
    model, train, val = accelerator.prepare(torch.nn.Linear(1, 1), *loaders(url, device=accelerator.device))
    for epoch in range(3):
        for batch in train:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["numpy"].float()[:, None]).sum())
            record(folder, accelerator.process_index, "train", epoch, batch["id"], batch["valid"])
        assert accelerator.sync_gradients  # at the epoch's seventh step
        for batch in val:
            ids = accelerator.gather_for_metrics(batch["id"] if val.batch_size else batch["id"].tolist())
            record(folder, accelerator.process_index, "val", epoch, ids, [accelerator.is_main_process] * len(ids))

    class Wrapped(torch.utils.data.IterableDataset):
        def __iter__(self):
            yield from train

    accelerator.dataloader_config.dispatch_batches = False
    for dataset, reason in ((Wrapped(), "a second time"), (train, "repeat epoch 0")):
        try:
            next(iter(accelerator.prepare(torch.utils.data.DataLoader(dataset, batch_size=2))))
        except batchwell.ConfigError as error:
            assert reason in str(error)
        else:
            raise AssertionError(reason)
    accelerator.end_training()


def lightning(url, folder, devices="1", save="", resume="", stop="-1", report=False):
    import lightning as L
    import torch

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def forward(self, x):
            return self.layer(x.float()[:, None])

        def training_step(self, batch):
            record(folder, self.global_rank, "train", self.current_epoch, batch["id"], batch["valid"])
            loss = self(batch["numpy"]).square().mean()
            self.log("loss", loss, on_epoch=True, batch_size=8)
            return loss

        def validation_step(self, batch):
            if not self.trainer.sanity_checking:
                record(folder, self.global_rank, "val", self.current_epoch, batch["id"], batch["valid"])
            self.log("val_loss", self(batch["numpy"]).square().mean(), batch_size=8)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    train, val = loaders(url)
    if "LOCAL_RANK" not in os.environ:
        next(iter(train))  # as people look at a batch before they train
    keys = {"steps": {"every_n_train_steps": 1}, "val": {"save_on_train_epoch_end": False}}.get(save, {})
    callbacks = [
        L.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, enable_version_counter=False, **keys)
    ]
    if report:
        reporter = batchwell.Reporter("lit", train, logdir=folder)
        callbacks += [
            batchwell.lightning.Report(reporter, val, lambda module, batch: (batch["id"], module(batch["id"])))
        ]
    quiet = {"logger": False, "enable_progress_bar": bool(report), "enable_model_summary": False}
    options = {"accelerator": "cpu", "devices": int(devices), "max_epochs": 3, "max_steps": int(stop), **quiet}
    trainer = L.Trainer(callbacks=callbacks, log_every_n_steps=5, **options)
    trainer.fit(Module(), train, val, ckpt_path=Path(folder, f"step={resume}.ckpt") if resume else None)
    train.close(), val.close()


def hugging_face(url, folder, resume="", stop="-1", accumulate="3"):
    import torch
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, id, valid, numpy, labels=None):
            if self.training:
                record(folder, trainer.args.process_index, "train", int(trainer.state.epoch), id, valid)
            loss = super().forward(numpy.float()[:, None]).square().mean() if self.training else id.float().mean()
            return {"loss": loss, "logits": id}

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            control.should_training_stop = state.global_step == int(stop) or control.should_training_stop

    def compute_metrics(found):
        ids = found.predictions
        if trainer.state.epoch % 1 == 0:
            record(
                folder,
                trainer.args.process_index,
                "val",
                int(trainer.state.epoch) - 1,
                ids,
                [trainer.is_world_process_zero()] * len(ids),
            )
        return {}

    arguments = transformers.TrainingArguments(
        folder,
        num_train_epochs=3,
        gradient_accumulation_steps=int(accumulate),
        save_steps=1,
        eval_strategy="epoch",
        use_cpu=True,
        ddp_backend="gloo" if "RANK" in os.environ else None,
        disable_tqdm=True,
    )
    train, val = loaders(url, output="numpy", transform=lambda batch: batch | {"label": batch["id"]})
    trainer = batchwell.transformers.Trainer(
        Model(1, 1), arguments, train_dataset=train, eval_dataset=val, compute_metrics=compute_metrics, callbacks=[Stop]
    )
    with train, val:
        trainer.train(f"{folder}/checkpoint-{resume}" if resume else None)
        assert all(abs(logs.get("eval_loss", 14) - 14) < 1e-4 for logs in trainer.state.log_history)  # the mean id
    return trainer


def keras_fit(url, folder):
    import keras

    def x(batch):
        return batch["id"].astype("float32")[:, None]

    class Seen(keras.metrics.Metric):
        """How often each id has counted."""

        def __init__(self):
            super().__init__(name="seen")
            self.counts = self.add_variable((103,), "zeros")

        def update_state(self, y_true, y_pred, sample_weight):
            rows = keras.ops.one_hot(keras.ops.cast(y_true[:, 0], "int32"), 103)
            self.counts.assign_add(keras.ops.sum(rows * keras.ops.reshape(sample_weight, (-1, 1)), 0))

        def result(self):
            return {f"id{id}": self.counts[id] + 0 for id in range(103)}

    class Write(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs):
            for kind, prefix in (("train", ""), ("val", "val_")):
                counts = [round(logs.pop(f"{prefix}id{id}")) for id in range(103)]
                record(folder, 0, kind, epoch, np.repeat(np.arange(103), counts), [True] * sum(counts))
            assert train.info.epoch == epoch
            with batchwell.Reporter("keras-steps", train, stdout=False) as by_step:
                by_step.log(loss=logs["loss"], step=epoch)
                assert by_step.flush(60)

    train, val = loaders(url, output="numpy", with_info=False, last="pad")
    data, held_out = (batchwell.keras.dataset(loader, x=x, y=x) for loader in (train, val))
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(1e-5), "mse", weighted_metrics=[Seen()])
    callbacks = [Write(), batchwell.keras.Report(batchwell.Reporter("keras", train, logdir=folder), held_out)]
    model.fit(data, validation_data=held_out, epochs=3, callbacks=callbacks)
    model.fit(data, validation_data=held_out, epochs=8, initial_epoch=7, callbacks=callbacks[:1], verbose=0)
    model.fit(data, epochs=19, initial_epoch=18, steps_per_epoch=(len(data) + 1) // 2, verbose=0)
    assert train.info.epoch == 9
    model.fit(held_out, steps_per_epoch=3, verbose=0)  # which stops in mid-epoch
    ids = np.arange(29, dtype="float32")[:, None]
    expected = keras.ops.convert_to_numpy(model(ids))
    if val.batch_size:
        assert np.allclose(model.predict(held_out, verbose=0), expected)
    else:
        with np.testing.assert_raises_regex(batchwell.ConfigError, "buckets sort the samples"):
            model.predict(held_out)
    next(iter(val))
    assert np.isclose(
        model.evaluate(held_out, verbose=0, return_dict=True)["loss"], np.square(expected - ids).mean(), 1e-3
    )
    try:
        model.predict(data)
    except batchwell.ConfigError:
        return
    raise AssertionError("it predicted from a shuffled loader")


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
