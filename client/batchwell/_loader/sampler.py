"""`loader.sampler`, for training loops that were written for a DataLoader."""

from typing import Any, Protocol

from batchwell._transport.remote_stream import Description
from batchwell._wire.address import Series


class _Loader(Protocol):
    def _series(self) -> Series: ...
    def _describe(self) -> Description: ...
    def set_epoch(self, epoch: int) -> None: ...


class Sampler:
    """Stands in for a DistributedSampler. It lists no ids, since the service decides the order."""

    def __init__(self, loader: _Loader) -> None:
        self._loader = loader

    def __len__(self) -> int:
        """The rows that this rank gets in a whole epoch. Filler counts, as a DistributedSampler counts its padding.

        With buckets, a rank's rows differ from epoch to epoch, so this is the epoch's rows divided among the ranks.
        """
        series = self._loader._series()
        if series.batch_size is None:
            return -(-(self._loader._describe().rows or 0) // series.world_size)
        last_step = series.rows((series.steps - 1) * series.span)
        return (series.steps - 1) * series.batch_size + len(last_step)

    def __bool__(self) -> bool:
        return True  # `if loader.sampler:` must not need the service

    def __getattr__(self, name: str) -> Any:
        """The loader's other public members, such as `epoch` and `state_dict`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._loader, name)

    def set_epoch(self, epoch: int) -> None:
        """The same as the loader's `set_epoch`."""
        self._loader.set_epoch(epoch)
