"""Cooperation with the frameworks that use a loader directly, and guards against sharding it twice.

No framework is imported here: one that is in use is already in `sys.modules`.
"""

import contextlib
import logging
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from batchwell._wire.address import Position, Series
from batchwell._wire.batch import Batch
from batchwell._wire.history import History
from batchwell.errors import ConfigError

log = logging.getLogger("batchwell")

_HOW_TO_USE = (
    "Iterate over the loader itself: it is batched, shuffled and sharded already, and has its own workers. "
    "For Hugging Face's Trainer, use batchwell.transformers.Trainer."
)
_SHARDING_FRAMEWORKS = ("lightning", "pytorch_lightning", "accelerate")
_LIGHTNING_LOOPS = ("lightning.pytorch.loops.", "pytorch_lightning.loops.")
_UNSHARDED_SAMPLERS = ("SequentialSampler", "RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")
SAMPLER_IN_EVALUATION = (
    "this loader has a sampler, whose order and repeats are unknown here, so results could not be matched to samples. "
    "Evaluate on a loader without one: it shards by itself, and marks its filler."
)
BUCKETS_REORDER = (
    "buckets sort the samples by size, so predictions could not be matched to them. Predict on a stream without "
    "buckets, or loop over the loader and keep loader.info.ids."
)


def callers() -> Iterator[tuple[str, FrameType]]:
    """Yield the module name and the frame of each caller on the stack, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame.f_globals.get("__name__") or "", frame
        frame = frame.f_back


def _outside_caller() -> str:
    """Return the name of the module that has called into batchwell."""
    return next((module for module, _ in callers() if module.partition(".")[0] != "batchwell"), "")


def refuse_use_as_dataset() -> None:
    """Raise ConfigError if the caller is a DataLoader that is indexing a loader as its data set."""
    if _outside_caller().startswith(("torch.utils.data.", "torchdata.")):
        raise ConfigError(f"a DataLoader is using a loader as its dataset, and would repeat epoch 0. {_HOW_TO_USE}")


def refuse_rebuilding() -> None:
    """Raise AttributeError if Accelerate wants a loader's `dataset`, from which it would make a DataLoader."""
    if _outside_caller() == "accelerate.data_loader":
        raise AttributeError(
            "Accelerate cannot rebuild a loader from its dataset. To resume, use register_for_checkpointing(loader) or "
            "load_state_dict, instead of skipping batches."
        )


def restores_one_state() -> bool:
    """Return whether the caller is a framework whose checkpoints hold only rank 0's state, and give it to all ranks."""
    return any(name.partition(".")[0] in (*_SHARDING_FRAMEWORKS, "transformers") for name, _ in callers())


def expects_sharding(sampler: Any, world_size: int) -> bool:
    """Return whether a sampler gives all data to each rank, under a framework that would shard a DataLoader for it."""
    inner = type(getattr(sampler, "sampler", sampler))
    is_whole = inner.__module__.startswith("torch.") and inner.__name__ in _UNSHARDED_SAMPLERS
    return world_size > 1 and is_whole and any(name in sys.modules for name in _SHARDING_FRAMEWORKS)


def refuse_second_sharding(world_size: int, has_own_rank: bool) -> None:
    """Raise ConfigError if a DataLoader's workers would repeat the batches, or Accelerate would shard them again."""
    data = sys.modules.get("torch.utils.data")
    if data and data.get_worker_info() and not has_own_rank:
        raise ConfigError(
            f"this loader runs in a DataLoader's worker, and each would give the same batches. {_HOW_TO_USE}"
        )
    if (
        world_size > 1
        and "accelerate" in sys.modules
        and any(name == "accelerate.data_loader" for name, _ in callers())
    ):
        raise ConfigError(
            f"Accelerate would shard this loader's batches a second time, and leave most of them out. {_HOW_TO_USE}"
        )


def _fitting_lightning() -> Any:
    """Return the Lightning Trainer whose `fit` is the caller, or None."""
    loops = (frame for name, frame in callers() if name.startswith(_LIGHTNING_LOOPS))
    trainer = next(filter(None, (getattr(frame.f_locals.get("self"), "trainer", None) for frame in loops)), None)
    return trainer if trainer and trainer.state.fn == "fit" else None


def correct_lightnings_limit(loader: object, steps: int) -> None:
    """Tell a resuming Lightning the restored epoch's steps. It has measured the loader before loading its state."""
    if not (trainer := _fitting_lightning()) or (combined := trainer.fit_loop._combined_loader) is None:
        return
    limit = trainer.limit_train_batches  # a count, or a share
    for at, each in enumerate(combined.flattened):
        if each is loader:
            combined.limits[at] = min(steps, limit) if isinstance(limit, int) else max(int(steps * limit), 1)


def restart_lightnings_count(history: History, series: Series, position: Position) -> None:
    """Make Lightning count from 0 if it has resumed from an epoch's last step, and the next epoch is longer.

    It takes the saved count for a place in that next epoch, and would end it early by as many steps.
    """
    epoch, offset = position
    if offset or not epoch or history.steps_in(series, epoch) <= history.steps_in(series, epoch - 1):
        return
    if (trainer := _fitting_lightning()) and trainer.training:
        progress = trainer.fit_loop.epoch_loop.batch_progress
        if progress.is_last_batch:
            progress.reset_on_run()
            trainer.fit_loop._data_fetcher.fetched = 0


def check_lightning_measures_epochs(history: History, series: Series, first: int, epoch: int) -> None:
    """Raise ConfigError if the caller is a Lightning `fit` that would keep one length for epochs that differ.

    After the `first` epoch that the loader has run, as when a reload has brought the change, this only warns.
    """
    if (other := history.first_of_other_length(series, first)) is None:
        return
    if not (trainer := _fitting_lightning()) or trainer.reload_dataloaders_every_n_epochs == 1:
        return
    if trainer.training and 0 <= (trainer.max_epochs or -1) <= other:
        return
    problem = (
        f"the stream's epochs have {history.steps_in(series, first)} steps, and {history.steps_in(series, other)} from "
        f"epoch {other} on. Lightning measures a loader only once, so it would cut longer epochs short, and would not "
        "validate after shorter ones. Give its Trainer reload_dataloaders_every_n_epochs=1"
    )
    if epoch == first:
        raise ConfigError(f"{problem}.")
    log.warning("batchwell: %s, and resume from a checkpoint.", problem)


class EpochEnd:
    """The attributes that Accelerate reads from its own loaders.

    It uses them to sync gradients at an epoch's last step, and to drop filler rows when it gathers metrics.
    """

    def __init__(self) -> None:
        self.end_of_dataloader, self.remainder = False, -1

    def note(self, series: Series, position: Position) -> None:
        self.end_of_dataloader = series.after(position).epoch != position.epoch
        self.remainder = min(series.samples - position.offset, series.span) if series.batch_size else -1

    def note_batch(self, batch: Batch) -> None:
        """With buckets, only the batch itself says how many of its step's rows are real."""
        self.remainder = batch.step_rows or self.remainder


@contextlib.contextmanager
def told_to_accelerate(series: Series) -> Iterator[EpochEnd]:
    """Provide an EpochEnd. If Accelerate is in use with the same world size, register it as the active loader."""
    end = EpochEnd()
    module: Any = sys.modules.get("accelerate.state")
    if not (
        module
        and module.GradientState._shared_state
        and module.PartialState._shared_state.get("num_processes") == series.world_size
    ):
        yield end
        return
    state = module.GradientState()
    state._add_dataloader(end)
    try:
        yield end
    finally:
        state._remove_dataloader(end)
