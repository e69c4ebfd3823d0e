"""The `spec_augment` op: the time and frequency masks of SpecAugment (Park et al., 2019)."""

from typing import Annotated, Any, ClassVar

import msgspec

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.batches import tree
from batchwell_workers.batches.batch import DisplayHints
from batchwell_workers.ops.base import Op, array_at
from batchwell_workers.ops.pad import length_field
from batchwell_workers.order.rng import Draws
from batchwell_workers.protocol.params import Probability

Masks = Annotated[int, msgspec.Meta(ge=0, le=1000)]
Width = Annotated[int, msgspec.Meta(ge=0, le=1 << 24)]


class SpecAugment(Op, kw_only=True):
    """Masks bands and frames of a spectrogram. Each mask's width is drawn from 0 up to its limit."""

    applies_p: ClassVar[bool] = True
    field: str = "input_features"
    frequency_masks: Masks = 2
    frequency_width: Width = 27
    time_masks: Masks = 2
    time_width: Width = 100
    time_share: Probability = 0.2
    value: float = 0.0
    p: Probability = 1.0
    _hints = DisplayHints()

    @property
    def random(self) -> bool:
        return True

    def track(self, display_hints: dict[str, DisplayHints]) -> None:
        self._hints = display_hints.get(self.field, DisplayHints())

    def __call__(self, sample: Any, draws: Draws) -> Any:
        path, features = array_at(sample, self.field)
        if features.ndim != 2 or features.dtype.kind != "f":
            raise ConfigError(
                f"field {self.field!r} is {features.dtype} {features.shape}; a spectrogram is floats, frames × bands."
            )
        if draws.uniform() >= self.p:
            return sample
        features = features.copy()
        real = features.T if self._hints.is_time_last else features
        if length_path := tree.find(sample, length_field(self.field)):  # masks would be wasted on the padding
            length = tree.get(sample, length_path)
            real = real[len(real) - length :] if self._hints.is_padded_left else real[:length]
        self._mask(real.T, self.frequency_masks, self.frequency_width, draws)
        self._mask(real, self.time_masks, min(self.time_width, int(self.time_share * len(real))), draws)
        return tree.put(sample, path, features)

    def _mask(self, rows: Array, masks: int, widest: int, draws: Draws) -> None:
        for _ in range(masks):
            width = draws.integer(0, min(widest, len(rows)))
            start = draws.integer(0, len(rows) - width)
            rows[start : start + width] = self.value
