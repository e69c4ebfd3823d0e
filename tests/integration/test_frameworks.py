"""The real frameworks: every sample is seen once an epoch, and validation counts each once."""

import json
import os
import runpy
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import batchwell
from support.charts import ids_at, origins
from support.public_face import broken
from support.release import RELEASES
from support.service import Served, cast, free_port

SCRIPT = Path(__file__).with_name("trainers.py")
TRAINERS = runpy.run_path(str(SCRIPT))
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "MASTER_ADDR": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
}

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(400)]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    streams = {"train": cast("Numbers"), "val": cast("Numbers", n=29) | {"shuffle": False}}
    served = Served(tmp_path_factory.mktemp("service"), streams, workers=1)
    yield served
    served.close()


@pytest.fixture(scope="module")
def bucketed(tmp_path_factory):
    """The same samples in batches of 1 to 9 rows. The streams have 15 and 5, so two ranks need filler."""
    keys = {"deterministic": True, "buckets": {"by": "id", "budget": 816, "rows": 9, "edges": [9, 19, 28, 102]}}
    streams = {"train": cast("Numbers") | keys, "val": cast("Numbers", n=29) | keys | {"shuffle": False}}
    served = Served(tmp_path_factory.mktemp("service"), streams, workers=1)
    yield served
    served.close()


def launch(*words, ranks=0, **variables):
    torchrun = f"-m torch.distributed.run --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {free_port()}"
    command = [sys.executable, *torchrun.split() * bool(ranks), SCRIPT, *map(str, words)]
    done = subprocess.run(command, env=os.environ | ENVIRONMENT | variables, stdout=subprocess.PIPE, check=True)
    return [json.loads(line) for line in done.stdout.decode().split("\n") if '"metric"' in line]


def assert_seen_once(served, folder, epochs=(0, 1, 2), in_order=False, unvalidated=()):
    seen = defaultdict(list)
    for file in folder.glob("seen-*.jsonl"):
        for kind, epoch, ids in map(json.loads, file.read_text().splitlines()):
            seen[kind, epoch] += ids
    assert {
        key: sorted(ids) for key, ids in seen.items() if ids and (key[0] == "train" or key[1] not in unvalidated)
    } == {
        **{("train", epoch): list(range(103)) for epoch in epochs},
        **{("val", epoch): list(range(29)) for epoch in epochs if epoch not in unvalidated},
    }
    if in_order:
        with batchwell.Loader(served.url, "train", batch_size=103) as loader:
            assert [seen["train", epoch] for epoch in epochs] == [loader[epoch]["id"].tolist() for epoch in epochs]


def events(folder):
    (file,) = folder.glob("*/events.out.tfevents.*")
    return EventAccumulator(str(file.parent), {"images": 0, "scalars": 0}).Reload()


def test_torchrun_saves_on_two_ranks_and_resumes_on_one(served, tmp_path):
    launch("plain", served.url, tmp_path, 9, ranks=2)
    launch("plain", served.url, tmp_path, ranks=1)
    assert_seen_once(served, tmp_path)


def test_accelerate_takes_the_bare_loader_and_may_not_shard_it_again(served, tmp_path):
    launch("accelerated", served.url, tmp_path, ranks=2)
    assert_seen_once(served, tmp_path)


def test_lightning_with_its_own_launcher_resumes_in_mid_epoch(served, tmp_path):
    launch("lightning", served.url, tmp_path, 2, "steps", "", 10)
    printed = launch("lightning", served.url, tmp_path, 2, "steps", 10, -1, "report")
    assert_seen_once(served, tmp_path, unvalidated=[1])  # a stop by max_steps validates too
    assert printed == served.json("/v1/runs/lit/metrics?format=json")
    assert [line["epoch"] for line in printed if line["metric"] == "val_loss"] == [1, 2]
    assert [line["step"] for line in printed if line["metric"] == "loss_step"] == [14, 19]
    assert [line["epoch"] for line in printed if line["metric"] == "loss_epoch"] == [1, 2]
    assert len(events(tmp_path).Images("input_and_output/2")) == 2


@pytest.mark.parametrize(
    ("save", "step"),
    [("steps", 5), ("steps", 13), ("steps", 17), ("steps", 26), ("end", 13), ("end", 26), ("val", 13), ("val", 26)],
)
def test_lightning_resumes_from_any_checkpoint(served, tmp_path, save, step):
    TRAINERS["lightning"](served.url, tmp_path, save=save, stop=step)
    TRAINERS["lightning"](served.url, tmp_path, save=save, resume=step)
    assert_seen_once(served, tmp_path, in_order=True, unvalidated=[(step - 1) // 13] * (save == "steps"))


@pytest.mark.parametrize("step", [2, 5, 7])
def test_trainer_accumulates_and_resumes(served, tmp_path, step):
    TRAINERS["hugging_face"](served.url, tmp_path, stop=step)
    with pytest.raises(batchwell.ConfigError, match="skip or repeat"):
        TRAINERS["hugging_face"](served.url, tmp_path, resume=step, accumulate=2)
    trainer = TRAINERS["hugging_face"](served.url, tmp_path, resume=step)
    assert_seen_once(served, tmp_path, in_order=True)
    with (
        batchwell.Loader(served.url, "train", batch_size=8) as loader,
        pytest.raises(batchwell.ConfigError, match="batchwell.transformers"),
    ):
        sys.modules["transformers"].Trainer(
            trainer.model, trainer.args, train_dataset=loader, eval_dataset=loader
        ).train()


def test_trainer_resumes_on_a_version_that_skips_batches_by_itself(tmp_path):
    """`make integration` installs that version apart."""
    old = Path(sys.prefix, "old-transformers")
    assert (old / "transformers").is_dir()
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(old), os.environ.get("PYTHONPATH", "")])}
    test = f"{__file__}::test_trainer_accumulates_and_resumes[5]"
    subprocess.run([sys.executable, "-m", "pytest", "-q", f"--basetemp={tmp_path}", test], env=environment, check=True)


def test_a_value_that_trainer_logs_leads_to_the_batches_that_it_covers(served, tmp_path):
    import torch
    import transformers

    trained, covered = [], []

    class Model(torch.nn.Linear):
        def forward(self, id):
            trained.append(id.tolist())
            return {"loss": super().forward(id.float()[:, None]).mean()}

    class Report(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **others):
            if "loss" in logs:
                reporter.log(loss=logs["loss"], step=state.global_step)
                covered.append(trained[sum(map(len, covered)) :])

    options = {"gradient_accumulation_steps": 3, "logging_steps": 2, "num_train_epochs": 2, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, disable_tqdm=True, **options)
    with batchwell.Loader(served.url, "train", batch_size=8) as loader, batchwell.Reporter("hf", loader) as reporter:
        batchwell.transformers.Trainer(Model(1, 1), arguments, train_dataset=loader, callbacks=[Report]).train()
        assert reporter.flush(60)
    found = [[ids_at(served, **batch) for batch in each["batches"]] for each in origins(served, "hf", "loss")]
    assert found == covered and len(found) == 5


def test_trainer_on_two_ranks(served, tmp_path):
    launch("hugging_face", served.url, tmp_path, ranks=2)
    assert_seen_once(served, tmp_path)


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_keras_over_three_epochs_with_validation(served, tmp_path, backend):
    printed = launch("keras_fit", served.url, tmp_path, KERAS_BACKEND=backend, KERAS_HOME=str(tmp_path))
    assert_seen_once(served, tmp_path, epochs=(0, 1, 2, 7))
    assert [(line["metric"], line["epoch"]) for line in printed] == [
        (m, e) for e in range(3) for m in ("loss", "val_loss")
    ]
    assert {origin["code"] for origin in origins(served, "keras-steps", "loss")} == {"read_ahead"}
    read = events(tmp_path)
    assert [(event.step, event.value) for event in read.Scalars("val_loss")] == [
        (line["epoch"], pytest.approx(line["value"])) for line in printed[1::2]
    ]
    assert sorted(read.Tags()["images"]) == [f"input_and_output/{at}" for at in range(3)]


@pytest.mark.parametrize(
    ("script", "ranks", "words"),
    [("accelerated", 2, []), ("hugging_face", 2, []), ("lightning", 0, [2]), ("keras_fit", 0, [])],
)
def test_each_framework_with_batches_that_differ_in_size(bucketed, tmp_path, script, ranks, words):
    launch(script, bucketed.url, tmp_path, *words, ranks=ranks, KERAS_BACKEND="torch", KERAS_HOME=str(tmp_path))
    assert_seen_once(bucketed, tmp_path, epochs=(0, 1, 2, 7) if script == "keras_fit" else (0, 1, 2))


def test_trainer_resumes_with_buckets_and_refuses_to_predict(bucketed, tmp_path):
    TRAINERS["hugging_face"](bucketed.url, tmp_path, stop=4)
    trainer = TRAINERS["hugging_face"](bucketed.url, tmp_path, resume=4)
    assert [stream["samples"] for stream in bucketed.json("/v1/streams")] == [15, 5] and trainer.state.global_step == 15
    assert_seen_once(bucketed, tmp_path)
    with batchwell.Loader(bucketed.url, "val") as loader, pytest.raises(batchwell.ConfigError, match="buckets sort"):
        trainer.predict(loader)


def test_a_batch_is_a_plain_pytree(served):
    script = (
        "import sys, jax, batchwell\n"
        "batch = batchwell.Loader(sys.argv[1], 'val', with_info=True)[0]\n"
        "print(jax.jit(lambda batch: (batch['id'] * batch['valid']).sum())(batch), len(jax.tree.leaves(batch)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, served.url]).split() == [b"406", b"5"]


def test_a_notebook_trains_on_its_own_class_and_sees_pictures_inline(tmp_path):
    from jupyter_client.manager import KernelManager

    cell = """
import batchwell, numpy as np
class Squares:
    def __len__(self): return 8
    def __getitem__(self, id): return np.full((4, 4), id / 8)
with batchwell.local(Squares(), 4, num_workers=1, collate_fn=lambda rows: np.stack(rows)) as loader:
    batchwell.Reporter().preview(loader, lambda batch: (batch, 1 - batch), epoch=0)
"""
    kernel, shown = KernelManager(ip="127.0.0.1"), []
    kernel.start_kernel(cwd=str(tmp_path))
    client = kernel.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        assert client.execute_interactive(cell, output_hook=shown.append, timeout=120)["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        kernel.shutdown_kernel()
    assert [message for message in shown if "image/png" in message["content"].get("data", {})] and not list(
        tmp_path.iterdir()
    )


@pytest.mark.parametrize(
    "example", sorted((SCRIPT.parents[2] / "examples" / "frameworks").glob("*.py")), ids=lambda path: path.stem
)
def test_each_example_learns(example, tmp_path):
    variables = os.environ | ENVIRONMENT | {"KERAS_BACKEND": "jax", "KERAS_HOME": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, example], cwd=tmp_path, env=variables, text=True)
    losses = [json.loads(line)["value"] for line in printed.splitlines() if line.startswith('{"metric": "val_loss"')]
    assert losses[-1] < 0.7 * losses[0]


def test_the_adapters_take_what_they_took():
    script = "import json; from support.public_face import adapters; print(json.dumps(adapters()))"
    environment = os.environ | ENVIRONMENT | {"KERAS_BACKEND": "torch"}
    today = json.loads(subprocess.check_output([sys.executable, "-c", script], cwd=RELEASES.parent, env=environment))
    assert {
        key for file in RELEASES.glob("*/adapters.json") for key in broken(json.loads(file.read_text()), today)
    } == set()
