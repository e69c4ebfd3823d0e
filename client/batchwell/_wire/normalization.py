"""The arithmetic of the op `normalize`, which runs in a worker or on the trainer's device with the same result."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError

Numbers = float | Sequence[float]


class Normalization:
    """uint8 and uint16 are first scaled to [0, 1], which is the scale of `mean` and `std`."""

    def __init__(
        self, field: str, mean: Numbers | None = None, std: Numbers | None = None, range: Sequence[float] | None = None
    ) -> None:
        self._field, self._mean, self._std = field, mean, std
        if range and not (mean is None and std is None):
            raise ConfigError("give either range, or mean and std.")
        low, high = range or (0.0, 1.0)
        self.means, self.stds = (
            np.array(v if v is not None else unset, float, ndmin=1) for v, unset in ((mean, 0), (std, 1))
        )
        sizes = self.means.size, self.stds.size
        if 0 in sizes or (sizes[0] != sizes[1] and 1 not in sizes):
            raise ConfigError(f"mean has {sizes[0]} values and std has {sizes[1]}; give one, or one a channel.")
        if np.any(self.stds <= 0) or low >= high:
            raise ConfigError(f"std must be above 0 and range must rise; they are {std} and {range}.")
        self.scale, self.shift = np.broadcast_arrays((high - low) / self.stds, low - self.means / self.stds)

    def factors(self, dtype: np.dtype[Any]) -> tuple[Array, Array]:
        """Return the scale to multiply a value of this dtype by, and the shift to add afterwards."""
        full = {"uint8": 255, "uint16": 65535}.get(dtype.name, 1)
        if dtype.kind == "c" or (full == 1 and dtype.kind in "iu" and self._mean is None and self._std is None):
            raise ConfigError(f"field {self._field!r} is {dtype}, which has no natural range. Give mean and std.")
        if full > 1 and (self.means.max() > 1 or self.stds.max() > 4):
            raise ConfigError(
                f"mean is {self._mean} and std is {self._std}, but {dtype} is scaled to [0, 1] first. "
                f"Divide mean and std by {full}."
            )
        return self.scale / full, self.shift

    def shape_for(self, batch: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape in which the factors broadcast over the channels of a batch, in either layout."""
        channels = self.scale.size
        if channels == 1 or (len(batch) > 1 and batch[-1] == channels):
            return (channels,)
        if len(batch) > 3 and batch[-3] == channels:
            return (channels, 1, 1)
        raise ConfigError(f"mean and std have {channels} values, but field {self._field!r} has shape {batch[1:]}.")
