"""A run whose losses are the same on 1, 2 or 4 ranks, also if it stops and resumes on another number of them.

batchwell serve config/buckets.toml
torchrun --nproc-per-node 2 examples/resume.py run.pt 3 [URL]  # trains up to step 3
torchrun --nproc-per-node 4 examples/resume.py run.pt 8 [URL]  # goes on to step 8
"""

import itertools
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import batchwell

BATCHES = 4  # in one step of the optimizer, over all ranks

checkpoint, last_step = Path(sys.argv[1]), int(sys.argv[2])
url = sys.argv[3] if sys.argv[3:] else "http://127.0.0.1:8470"
dist.init_process_group("gloo")
ranks = dist.get_world_size()
assert BATCHES % ranks == 0, f"the number of ranks must divide {BATCHES}"

torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))  # predicts a wave from its last 16 values
optimizer = torch.optim.Adam(model.parameters(), 0.02)


def loss_of_each_row(batch):
    windows = batch["audio"].unfold(1, 17, 17)
    return (model(windows[..., :16])[..., 0] - windows[..., 16]).square().mean(1)


def groups(loader):
    """Yield this rank's batches for each step. A group ends with its epoch, as it then does on any number of ranks."""
    while True:
        batches = iter(loader)
        while group := list(itertools.islice(batches, BATCHES // ranks)):
            yield group


with batchwell.Loader(url, "speech", output="torch", with_info=True) as loader:
    done = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        loader.load_state_dict(saved["loader"])
        done = saved["step"]

    for step, group in zip(range(done + 1, last_step + 1), groups(loader), strict=False):
        rows, total = sum(batch["valid"].sum() for batch in group), torch.zeros(())
        dist.all_reduce(rows)
        for batch in group:
            loss = (loss_of_each_row(batch) * batch["valid"]).sum() / rows  # filler counts for nothing
            (loss * ranks).backward()  # DistributedDataParallel divides by the number of ranks
            total += loss.detach()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {total:.8f}")
            saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "loader": loader.state_dict()}
            torch.save(saved | {"step": step}, draft := checkpoint.with_suffix(".tmp"))
            draft.replace(checkpoint)  # so that a kill leaves a whole file

dist.destroy_process_group()
