"""MixUp and CutMix, which mix each row of a batch with the one before it, as torchvision's do."""

import math
from statistics import NormalDist
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, counted, some
from batchwell_workers.batches import tree
from batchwell_workers.batches.columns import Column, Ragged, Stack
from batchwell_workers.ops.base import Op, array_at
from batchwell_workers.ops.image_axes import plane_axes, region
from batchwell_workers.order.rng import Draws
from batchwell_workers.protocol.params import Probability
from batchwell_workers.storage.index import Index
from batchwell_workers.usercode.context import Context

MAX_CLASSES = 1_000_000


class MixingOp(Op, kw_only=True):
    """An op that mixes the images of a batch, and their labels in the same proportion."""

    mixes_rows: ClassVar[bool] = True
    field: str = "image"
    label: str = "label"
    alpha: Annotated[float, msgspec.Meta(ge=1e-3, le=1e3)] = 1.0
    p: Probability = 1.0
    num_classes: Annotated[int, msgspec.Meta(ge=1, le=MAX_CLASSES)] | None = None
    label_smoothing: Probability = 0.0

    @property
    def random(self) -> bool:
        return True

    def open(self, context: Context) -> None:
        super().open(context)
        self._annotations, self._classes = context.annotations, self.num_classes

    def attach(self, index: Index, place: str) -> None:
        self._classes = self.num_classes or len(index.classes or ())

    def mix(self, rows: Any, share: float, draws: Draws) -> tuple[Column, float]:
        """Return the mixed images, and the share that each keeps of its own, which should be about `share`."""
        raise NotImplementedError

    def pass_over(self, batch: Any) -> Any:
        """Turn class numbers into rows of class shares."""
        if found := [name for name in self._annotations if tree.find(batch, name)]:
            raise ConfigError(f"it cannot mix {some(found)} with the image. Drop that with `select`, or use `mosaic`.")
        path, labels = array_at(batch, self.label)
        if labels.shape[1:] == (1,) and labels.dtype.kind in "iu" and self._classes != 1:
            labels = labels[:, 0]  # a class's number in an array of its own, as MedMNIST gives it
        if labels.ndim == 2 and labels.dtype.kind in "biuf":
            if labels.dtype.kind in "iu" and (wrong := labels[(labels < 0) | (labels > 1)]).size:
                raise ConfigError(
                    f"field {self.label!r} is a row of whole numbers that holds {wrong[0]}, so it is not class shares. "
                    "To blend those numbers themselves, `cast` it to float32."
                )
            return tree.put(batch, path, labels.astype(np.float32, copy=False))
        if labels.ndim != 1 or labels.dtype.kind not in "iu":
            raise ConfigError(
                f"field {self.label!r} is {labels.dtype} {labels.shape[1:]}; it must be a class's number, or a row of "
                "class shares. Name the right field with `label`."
            )
        if not self._classes:
            raise ConfigError("the stream has no class names to count. Add num_classes.")
        if (wrong := labels[(labels < 0) | (labels >= self._classes)]).size:
            raise ConfigError(f"a label is {wrong[0]}; the classes are numbered from 0 to {self._classes - 1}.")
        shares = np.full((len(labels), self._classes), self.label_smoothing / self._classes, np.float32)
        shares[np.arange(len(labels)), labels] += 1 - self.label_smoothing
        return tree.put(batch, path, shares)

    def __call__(self, batch: Any, draws: Draws) -> Any:
        batch = self.pass_over(batch)
        label_path, labels = array_at(batch, self.label)
        leaf = tree.get(batch, path := tree.path_to(batch, self.field))
        if isinstance(leaf, Ragged):
            raise ConfigError(f"field {self.field!r} is ragged, and only rows of one shape can be mixed.")
        rows = leaf.rows if isinstance(leaf, Stack) else array_at(batch, self.field)[1]
        if len(rows) != len(labels):
            count = counted(len(rows), "row")
            raise ConfigError(f"field {self.field!r} has {count}, and {self.label!r} has {len(labels)}.")
        images, share = self.mix(rows, beta(self.alpha, draws), draws)
        labels = labels * np.float32(share) + np.roll(labels, 1, 0) * np.float32(1 - share)
        return tree.put(tree.put(batch, path, images), label_path, labels)


class _Mixed(Column):
    """Rows that are mixed as they are written, so that the batch is copied only once."""

    def __init__(self, rows: Any) -> None:
        self._rows = rows
        self.dtype, self.shape = rows[0].dtype, (len(rows), *rows[0].shape)


class _Blended(_Mixed):
    def __init__(self, rows: Any, share: float) -> None:
        super().__init__(rows)
        self._share = share

    def write(self, out: Array) -> None:
        if self.dtype == np.uint8:  # in 256ths, which is three times as fast as floats
            weight = round(self._share * 256)
            self._write(out, np.uint16(weight), np.uint16(256 - weight))
        else:
            kind = np.result_type(self.dtype, np.float32).type
            self._write(out, kind(self._share), kind(1 - self._share))

    def _write(self, out: Array, weight: Any, other_weight: Any) -> None:
        own, other = (np.empty(self.shape[1:], weight.dtype) for _ in range(2))
        for at in range(len(out)):
            own[...], other[...] = self._rows[at], self._rows[at - 1]
            own *= weight
            other *= other_weight
            own += other
            if self.dtype == np.uint8:
                own += 128
                own >>= 8
            elif self.dtype.kind != "f":
                np.rint(own, out=own)
            out[at] = own


class _Patched(_Mixed):
    def __init__(self, rows: Any, patch: tuple[Any, ...]) -> None:
        super().__init__(rows)
        self._patch = patch

    def write(self, out: Array) -> None:
        for at, row in enumerate(out):
            row[...] = self._rows[at]
            row[self._patch] = self._rows[at - 1][self._patch]


class MixUp(MixingOp, kw_only=True):
    def mix(self, rows: Any, share: float, draws: Draws) -> tuple[Column, float]:
        if rows[0].dtype.kind not in "uf":
            raise ConfigError(f"field {self.field!r} is {rows[0].dtype}, which cannot be blended. Cast it afterwards.")
        return _Blended(rows, share), share


class CutMix(MixingOp, kw_only=True):
    def mix(self, rows: Any, share: float, draws: Draws) -> tuple[Column, float]:
        axes, spans, cut = plane_axes(rows[0].shape, self, self.field), [], 1.0
        for side in (rows[0].shape[axis] for axis in axes):
            centre, reach = draws.integer(0, side - 1), int(0.5 * math.sqrt(1 - share) * side)
            spans.append(span := slice(max(centre - reach, 0), min(centre + reach, side)))
            cut *= (span.stop - span.start) / side
        return _Patched(rows, region(axes, *spans)), 1 - cut


def beta(alpha: float, draws: Draws) -> float:
    """Draw from Beta(alpha, alpha). NumPy's and Python's own generators do not promise the same numbers for ever."""
    return 0.5 + math.tanh((_log_gamma_variate(alpha, draws) - _log_gamma_variate(alpha, draws)) / 2) / 2


def _log_gamma_variate(alpha: float, draws: Draws) -> float:
    """Return the logarithm of a draw from Gamma(alpha), by Marsaglia and Tsang's method for Gamma(alpha + 1)."""

    def uniform() -> float:
        return ((draws.bits() >> 12) + 0.5) / 2**52  # never 0 or 1

    d = alpha + 2 / 3
    while True:
        x = NormalDist().inv_cdf(uniform())
        v = (1 + x / math.sqrt(9 * d)) ** 3
        if v > 0 and math.log(uniform()) < x * x / 2 + d * (1 - v + math.log(v)):
            return math.log(d * v) + math.log(uniform()) / alpha
