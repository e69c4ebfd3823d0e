"""Samplers with torch: whole scripts on two ranks, a DataLoader's order, and the frameworks."""

import collections
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import data
from torchvision import tv_tensors

import batchwell
from support.service import Served, cast, free_port

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.timeout(400)]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    served = Served(tmp_path_factory.mktemp("service"), {"s": cast("Numbers", n=20) | {"batch_size": 4}}, workers=1)
    yield served
    served.close()


def ids(loader):
    return [batch["id"].tolist() for batch in loader]


def test_scripts_on_two_ranks_see_a_dataloaders_ids(tmp_path):
    torchrun = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    script = Path(__file__).with_name("recipes.py")
    subprocess.run([sys.executable, *torchrun.split(), script, tmp_path], env=environment, check=True)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for name, items in (("classify", 3 + 6), ("detect", 1 + 8)):
        for theirs, *ours in (rank[name] for rank in ranks):
            assert len(theirs) == items and all(each == theirs for each in ours)
        assert ranks[0][name] != ranks[1][name]
    (warning,) = (tmp_path / "0.log").read_text().splitlines()
    assert "seen only 1/2 of it" in warning and not (tmp_path / "1.log").read_text()


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("has_generator", [False, True])
def test_a_random_sampler_gives_a_dataloaders_order(persistent, has_generator):
    def epochs(make):
        torch.manual_seed(3)
        generator = torch.Generator().manual_seed(5) if has_generator else None
        sampler = data.WeightedRandomSampler([1, 2, 3, 4], 9, generator=generator)
        loader = make(range(4), 2, None, sampler, None, 1, generator=generator, persistent_workers=persistent)
        return [[batch.tolist() for batch in loader] for _ in range(3)], torch.rand(1).item()

    assert epochs(batchwell.local) == epochs(data.DataLoader)


def test_a_generator_gives_the_seed_and_worker_init_fn_finds_its_dataset(caplog):
    class Scaled:
        def __len__(self):
            return 4

        def __getitem__(self, id):
            return id * self.scale

    def initialise(number):
        info = data.get_worker_info()
        info.dataset.scale = 10 * info.num_workers

    options = {"generator": torch.Generator().manual_seed(7), "worker_init_fn": initialise, "rank": 0, "world_size": 2}
    with batchwell.local(Scaled(), 4, num_workers=1, last="pad", **options) as loader:
        assert loader.series.seed == 7 and sorted(next(iter(loader)).tolist()) == [0, 10, 20, 30]
    assert "the generator's seed, 7," in caplog.text


def test_kept_types_with_torchs_own_collate():
    Sample = collections.namedtuple("Sample", "image name")
    samples = [Sample(torch.full((2,), at, dtype=torch.bfloat16), str(at)) for at in range(2)]
    with batchwell.local(samples, 2, False, num_workers=1, keep_types=True, device="meta") as loader:
        batch = loader[0]
        assert type(batch) is Sample and batch.name == ("0", "1")
        assert (batch.image.dtype, batch.image.device.type) == (torch.bfloat16, "meta")

    def collate(samples):
        mask = tv_tensors.Mask(torch.ones(2, 2))
        return mask, torch.eye(2).to_sparse(), torch.ones(1, requires_grad=True), torch.tensor(3)

    with batchwell.local(samples, collate_fn=collate, num_workers=1, keep_types=True) as loader:
        mask, sparse, weight, number = loader[0]
        assert type(mask) is tv_tensors.Mask and sparse.is_sparse and weight.requires_grad and number.shape == ()


class Counting(data.DistributedSampler):
    """Its state is how much it has given. So after a state from an epoch's end, it gives nothing once."""

    given = resume_at = 0

    def __iter__(self):
        self.given, self.resume_at = self.resume_at, 0
        for id in list(super().__iter__())[self.given :]:
            self.given += 1
            yield id

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.resume_at = state["given"]


@pytest.mark.parametrize("stop", [2, 3])
def test_a_sampler_that_counts_resumes(served, caplog, stop):
    def make():
        return batchwell.Loader(served.url, sampler=Counting(range(20), 2, 1))

    def finish(loader):
        return [batch for epoch in range(loader.epoch, 2) for batch in (loader.set_epoch(epoch), ids(loader))[1]]

    with make() as whole, make() as first, make() as resumed:
        batches = iter(first)
        before = [next(batches)["id"].tolist() for _ in range(stop)]
        resumed.load_state_dict(first.state_dict())
        assert before + finish(resumed) == finish(whole) and not caplog.records


def test_lightning_resumes_every_rank_from_rank_0s_state(served, tmp_path):
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(1, 1), []

        def training_step(self, batch):
            self.seen.append(batch["id"].tolist())
            return self.layer(batch["numpy"].float()[:, None]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(rank, resume=None):
        saving = L.pytorch.callbacks.ModelCheckpoint(tmp_path, f"{rank}-{{step}}", every_n_train_steps=1, save_top_k=-1)
        trainer = L.Trainer(
            max_epochs=3, logger=False, enable_progress_bar=False, callbacks=[saving], accelerator="cpu"
        )
        sampler = data.DistributedSampler(range(20), 2, rank)
        with batchwell.Loader(served.url, sampler=sampler, output="torch", rank=rank, world_size=2) as loader:
            trainer.fit(module := Module(), loader, ckpt_path=resume)
        return module.seen

    for rank in range(2):
        whole = fit(rank)
        assert whole[:3] != whole[3:6]
        assert all(fit(rank, tmp_path / f"0-step={step}.ckpt") == whole[step:] for step in (6, 4, 3))


def test_hugging_face_trains_and_resumes_and_refuses_to_evaluate(served, tmp_path):
    import transformers

    def train(resume=None):
        class Model(torch.nn.Linear):
            def forward(self, id, numpy):
                seen.append(id.tolist())
                return {"loss": super().forward(numpy.float()[:, None]).sum()}

        seen, sampler = [], data.BatchSampler(data.DistributedSampler(range(20), 1, 0), 8, False)
        arguments = transformers.TrainingArguments(tmp_path, num_train_epochs=3, save_steps=1, use_cpu=True)
        with batchwell.Loader(served.url, batch_sampler=sampler) as loader:
            trainer = batchwell.transformers.Trainer(Model(1, 1), arguments, train_dataset=loader)
            trainer.train(resume)
            with pytest.raises(batchwell.ConfigError, match="has a sampler"):
                trainer.evaluate(loader)
        return seen

    whole = train()
    assert len(whole) == 9 and whole[:3] != whole[3:6]
    assert all(train(f"{tmp_path}/checkpoint-{step}") == whole[step:] for step in (3, 4))


def test_accelerate_syncs_at_the_samplers_end_and_cannot_rebuild_the_loader(served, caplog):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    with accelerator.prepare(batchwell.Loader(served.url, sampler=range(10))) as loader:
        syncs = []
        for _ in loader:
            with accelerator.accumulate():
                syncs.append(accelerator.sync_gradients)
        assert syncs == [False, True, True]
        with pytest.raises(AttributeError, match="register_for_checkpointing"):
            accelerator.skip_first_batches(loader, 1)
    assert ids(batchwell.Loader(served.url, sampler=data.SequentialSampler(range(2)), rank=0, world_size=2))
    assert "the sampler is not sharded" in caplog.text


def test_a_reporter_previews_a_loader_with_a_sampler(served, caplog):
    with batchwell.Loader(served.url, batch_sampler=[[9]]) as loader, batchwell.Reporter("sampled", loader) as reporter:
        shown = []
        reporter.preview(
            loader, lambda batch: shown.append(batch["id"].tolist()) or (batch["id"], batch["id"]), epoch=0
        )
        for _ in loader:
            reporter.log({"loss": 1.0})
    assert shown == [[0, 1, 2, 3]]
