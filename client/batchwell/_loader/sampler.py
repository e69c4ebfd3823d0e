"""The stand-ins `loader.sampler` and `loader.dataset`, for training loops that were written for a DataLoader."""

from typing import Any, Protocol

from batchwell._wire.address import Series
from batchwell.errors import ConfigError


class _Loader(Protocol):
    @property
    def classes(self) -> list[str] | None: ...
    def _rows(self) -> int: ...
    def _series(self) -> Series: ...
    def set_epoch(self, epoch: int) -> None: ...


class Dataset:
    """Stands in for the data set that the service holds. It has its length and its `classes`, and no samples."""

    def __init__(self, loader: _Loader) -> None:
        self._loader = loader

    def __len__(self) -> int:
        """The samples in the current epoch, over all ranks."""
        return self._loader._rows()

    def __bool__(self) -> bool:
        return True  # `if loader.dataset:` must not need the service

    def __getitem__(self, id: Any) -> Any:
        raise ConfigError("the service holds this loader's samples. To get chosen ones, give a Loader a sampler=.")

    @property
    def classes(self) -> list[str] | None:
        """The stream's class names, indexed by label."""
        return self._loader.classes


class Sampler:
    """Stands in for a DistributedSampler. It lists no ids, since the service decides the order."""

    def __init__(self, loader: _Loader) -> None:
        self._loader = loader

    def __len__(self) -> int:
        """The rows that this rank gets in a whole epoch. Filler counts, as a DistributedSampler counts its padding.

        With buckets or a batch sampler a rank's rows are not known, so this is the epoch's divided among the ranks.
        """
        series = self._loader._series()
        if series.batch_size is None:
            return -(-self._loader._rows() // series.world_size)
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
