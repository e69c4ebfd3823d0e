"""What a bare loader must know of the framework around it. None is imported: one that is in use has been already."""

import contextlib
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

from batchwell._wire.address import Position, Series
from batchwell.errors import ConfigError

_USE_IT_BARE = (
    "Iterate over the loader itself: it is batched, shuffled and sharded already, and has its own workers. "
    "For Hugging Face's Trainer, use batchwell.transformers.Trainer."
)
NO_DATASET = (
    "a Loader has no dataset, since the service holds it. For its size, use loader.samples. "
    "To resume, use load_state_dict (with Accelerate, register_for_checkpointing) instead of skipping batches."
)


def callers() -> Iterator[tuple[str, FrameType]]:
    """The frames on the stack with their modules' names, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame.f_globals.get("__name__") or "", frame
        frame = frame.f_back


def refuse_use_as_dataset() -> None:
    caller = next((module for module, _ in callers() if module.partition(".")[0] != "batchwell"), "")
    if caller.startswith(("torch.utils.data.", "torchdata.")):
        raise ConfigError(f"a DataLoader is using a loader as its dataset, and would repeat epoch 0. {_USE_IT_BARE}")


def refuse_second_sharding(world_size: int, has_own_rank: bool) -> None:
    data = sys.modules.get("torch.utils.data")
    if data and data.get_worker_info() and not has_own_rank:
        raise ConfigError(
            f"this loader runs in a DataLoader's worker, and each would give the same batches. {_USE_IT_BARE}"
        )
    if (
        world_size > 1
        and "accelerate" in sys.modules
        and any(name == "accelerate.data_loader" for name, _ in callers())
    ):
        raise ConfigError(
            f"Accelerate would shard this loader's batches a second time, and leave most of them out. {_USE_IT_BARE}"
        )


class EpochEnd:
    """What Accelerate reads of its own loaders, to sync gradients at the last step and to gather without filler."""

    def __init__(self) -> None:
        self.end_of_dataloader, self.remainder = False, -1

    def note(self, series: Series, position: Position) -> None:
        self.end_of_dataloader = series.after(position).epoch != position.epoch
        self.remainder = min(series.samples - position.offset, series.span)


@contextlib.contextmanager
def told_to_accelerate(series: Series) -> Iterator[EpochEnd]:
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
