"""Each framework's model sees exactly the batches of a packed, bucketed, changing or sampler-driven stream."""

import functools
import json

import accelerate
import lightning as L
import numpy as np
import pytest
import torch
import transformers
import trl

import batchwell
from batchwell import ConfigError, Loader
from support import kinds
from support.kinds import EPOCHS, KINDS

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(400)]
each_kind = pytest.mark.parametrize("name", KINDS)


class Run:
    """One kind of stream, and the `input_ids` of its batches."""

    def __init__(self, served, name):
        self.make = functools.partial(Loader, served.url, KINDS[name].stream, **KINDS[name].options)
        self.frames = kinds.reference(served, KINDS[name])
        self.epochs = [[frame.data["input_ids"].tolist() for frame in epoch] for epoch in self.frames]
        self.batches = [batch for epoch in self.epochs for batch in epoch]
        first, second = map(len, self.epochs[:2])
        self.is_uneven = first != second
        self.stops = [first, first + second + 1]  # at the change, and in the middle of a later epoch


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    kinds.write_data(folder := tmp_path_factory.mktemp("kinds"))
    with kinds.service(folder, "service", workers=1) as served:
        yield served


@pytest.fixture
def run(served, name):
    return Run(served, name)


@each_kind
def test_torch_with_device_ops(run, name):
    field = "labels" if "packed" in name else "image"
    ops, scale = [{"op": "normalize", "field": field, "mean": 1, "std": 2}], 1 if "packed" in name else 255
    with run.make(device="cpu", device_ops=ops, with_info=True) as loader:
        batches = [batch for _ in range(EPOCHS) for batch in loader]
    assert [batch["input_ids"].tolist() for batch in batches] == run.batches
    for batch, frame in zip(batches, (frame for epoch in run.frames for frame in epoch), strict=True):
        assert np.allclose(batch[field], (frame.data[field] / scale - 1) / 2, atol=1e-6)
        assert batch["valid"].tolist() == frame.header["valid"]


@each_kind
def test_jax(run):
    import jax

    with run.make(with_info=True) as loader:
        seen = [jax.device_put(batch)["input_ids"].tolist() for _ in range(EPOCHS) for batch in loader]
    assert seen == run.batches


@each_kind
def test_accelerate_syncs_at_each_epochs_end_and_resumes(run, tmp_path):
    def train(resume=None):
        accelerator, seen = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=100), []
        with accelerator.prepare(run.make(output="torch")) as loader:
            accelerator.register_for_checkpointing(loader)
            if resume:
                accelerator.load_state(tmp_path / str(resume))
            for _ in range(loader.epoch, EPOCHS):
                for batch in loader:
                    with accelerator.accumulate():
                        seen.append((batch["input_ids"].tolist(), accelerator.sync_gradients))
                    if len(seen) in run.stops and not resume:
                        accelerator.save_state(tmp_path / str(len(seen)))
        return seen

    expected = [(batch, at == len(epoch)) for epoch in run.epochs for at, batch in enumerate(epoch, 1)]
    assert train() == expected
    for stop in run.stops:
        assert train(stop) == expected[stop:]


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []

    def training_step(self, batch):
        self.seen.append((self.current_epoch, batch["input_ids"].tolist()))
        return self.layer.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@each_kind
def test_lightning_trains_and_resumes(run, tmp_path):
    def fit(resume=None, reloads=run.is_uneven):
        saving = L.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        settings = {"max_epochs": EPOCHS, "reload_dataloaders_every_n_epochs": int(reloads), **quiet}
        trainer = L.Trainer(callbacks=[saving], accelerator="cpu", **settings)
        with run.make(output="torch") as loader:
            trainer.fit(module := Module(), loader, ckpt_path=resume and tmp_path / f"step={resume}.ckpt")
        return module.seen

    expected = [(number, batch) for number, epoch in enumerate(run.epochs) for batch in epoch]
    assert fit() == expected
    for stop in run.stops:
        assert fit(stop) == expected[stop:]
    if run.is_uneven:
        with pytest.raises(ConfigError, match="from epoch 1 on.*reload_dataloaders_every_n_epochs=1"):
            fit(reloads=False)
        assert fit(run.stops[1], reloads=False) == expected[run.stops[1] :]  # no change lies ahead


def language_model(seen):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=40, **sizes))
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: seen.append(ids[0].tolist()))
    return model


def with_labels(batch):
    return {"labels": batch["input_ids"], "attention_mask": batch["input_ids"] > 0} | batch


@pytest.mark.parametrize(
    ("name", "trainer"),
    [(name, "transformers") for name in KINDS]
    + [(name, "trl") for name in ("packed", "packed_phased", "bucketed_changed", "grown", "batch_sampler")],
)
def test_hugging_faces_trainers_train_and_resume(run, tmp_path, trainer, caplog):
    class Save(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            control.should_save = state.global_step in run.stops

    def train(resume=None):
        seen = []
        settings = {"num_train_epochs": EPOCHS, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
        with run.make(transform=with_labels) as loader:
            if trainer == "trl":
                tokenizer = transformers.AutoTokenizer.from_pretrained(kinds.TOKENIZER)
                config = trl.SFTConfig(tmp_path, bf16=False, gradient_checkpointing=False, **settings)
                made = batchwell.trl.SFTTrainer(language_model(seen), config, None, loader, None, tokenizer)
            else:
                arguments = transformers.TrainingArguments(tmp_path, **settings)
                made = batchwell.transformers.Trainer(language_model(seen), arguments, train_dataset=loader)
            made.add_callback(Save)
            made.train(resume and f"{tmp_path}/checkpoint-{resume}")
        return seen

    assert train() == run.batches
    assert ("Trainer's epochs run across the stream's" in caplog.text) == run.is_uneven
    for stop in run.stops:
        assert train(stop) == run.batches[stop:]


@pytest.mark.parametrize("name", ["grown", "shrunk", "bucketed_grown"])
def test_trainer_evaluates_each_sample_of_each_generation_once(run, tmp_path):
    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": x.float().mean()}

    trainer = batchwell.transformers.Trainer(Model(1, 1), transformers.TrainingArguments(tmp_path, use_cpu=True))
    with run.make(last="pad", transform=with_labels) as loader:
        for epoch in run.frames:
            mean = np.concatenate([frame.data["x"] for frame in epoch]).mean()
            assert trainer.evaluate(loader)["eval_loss"] == pytest.approx(mean)


@pytest.fixture(scope="module")
def keras(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", "torch")
        patch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras")))
        import keras
    return keras


@each_kind
def test_keras_trains_and_resumes(run, name, keras):
    def fit(initial_epoch=0, state=None):
        class Model(keras.Model):
            def call(self, ids):
                return ids

            def train_step(self, data):
                seen[-1].append(data[0].tolist())
                return {}

        seen, model = [], Model()
        model.compile(run_eagerly=True)
        with run.make() as loader:
            if state:
                loader.load_state_dict(state)
            callback = keras.callbacks.LambdaCallback(
                lambda *_: seen.append([]), lambda *_: states.append(json.dumps(loader.state_dict()))
            )
            data = batchwell.keras.dataset(loader, "input_ids", None)
            model.fit(data, epochs=EPOCHS, initial_epoch=initial_epoch, callbacks=[callback], verbose=0)
        return [*map(sorted, seen)]  # Keras shuffles in the batches that it has looked at before training

    states, expected = [], [*map(sorted, run.epochs)]
    if KINDS[name].given:
        with pytest.raises(ConfigError, match="which a loader with a sampler cannot give"):
            fit()
        return
    assert fit() == expected
    assert fit(2) == fit(2, json.loads(states[1])) == expected[2:]
