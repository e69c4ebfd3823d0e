"""Working out a stream's `subset` and `weights` during the scan, and storing them in its index."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError, counted
from batchwell_workers.order import permutation
from batchwell_workers.order.permutation import Ids
from batchwell_workers.order.selection import Selection
from batchwell_workers.protocol.spec import SENT_SUBSET, SENT_WEIGHTS, StreamSpec
from batchwell_workers.sources.base import Source
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.usercode.context import Context

MAX_WEIGHTS = 2**31
_LISTED = 2**25  # affects the order: up to this source size a subset is stored as sorted ids; above, it is computed
_BLOCK = 1 << 16


class Generations(NamedTuple):
    """The ids of a source that a definition may use: those of a snapshot's generations up to its own, or else all."""

    ends: list[int]  # the first id after each generation
    removed: Ids
    is_only: bool  # whether the source has no other generation, earlier or later
    may_grow: bool = True

    @classmethod
    def only(cls, samples: int) -> "Generations":
        return cls([samples], np.zeros(0, np.int64), True, False)

    def ids(self) -> Ids:
        return np.delete(np.arange(self.ends[-1]), self.removed)


def scan_subset(
    spec: StreamSpec, source: Source[Any], context: Context, index: IndexBuilder, generations: Generations
) -> None:
    if spec.subset == SENT_SUBSET:
        _scan_given_subset(context.sent(SENT_SUBSET), index)
    elif spec.subset:
        _scan_share(spec, source, index, generations)
    elif len(generations.removed):
        keep_only(generations.ids(), index)
    else:
        index.scan_result.meta["subset"] = [0, generations.ends[-1], False]


def keep_only(ids: Ids, index: IndexBuilder) -> None:
    """Make these ids the stream's members."""
    index.add("subset", ids.astype(np.int64))
    index.scan_result.meta["subset"] = [0, len(ids), False]


def keep_share(spec: StreamSpec, ids: Ids, hashes: Array, index: IndexBuilder) -> None:
    """Keep those of these ids whose hash, over 2^64, lies in `subset`. `hashes` covers all of the source."""
    first, last = (np.uint64(math.ceil(end * 2**64) - less) for end, less in zip(spec.share(), (0, 1), strict=True))
    own = hashes[ids]
    if not len(kept := ids[(own >= first) & (own <= last)]):
        values = counted(len(np.unique(own)), "value")
        raise ConfigError(f"none of the {values} of {spec.subset_by!r} falls in {spec.subset!r}. Take a larger share.")
    index.scan_result.summary[-1:] = [f"subset: {len(kept):,} of {len(ids):,} samples, by {spec.subset_by}"]
    keep_only(kept, index)


def count_rows(rows: int, index: IndexBuilder) -> None:
    """Make the stream's members this many packed rows, in place of the source's samples."""
    index.scan_result.meta["rows"] = rows


def load_selection(index: Index) -> Selection:
    if rows := index.meta.get("rows"):
        return Selection(rows, rows, rows)
    first, members, is_scattered = index.meta.get("subset", (0, index.samples, False))
    samples = index.meta.get("epoch", members)
    whole = index.meta.get("divided", index.samples)
    return Selection(whole, members, samples, first, is_scattered, index.get("subset"), index.get("weights"))


def _listed_share(spec: StreamSpec, whole: int) -> Ids:
    places = range(*(round(end * whole) for end in spec.share()))
    parts = (np.arange(at, min(at + _BLOCK, places.stop)) for at in places[::_BLOCK])
    return np.sort(np.concatenate([np.zeros(0, np.int64), *(permutation.subset_ids(whole, part) for part in parts)]))


def _scan_share(spec: StreamSpec, source: Source[Any], index: IndexBuilder, generations: Generations) -> None:
    low, high = spec.share()
    whole, ids = generations.ends[-1], source.share(low, high)
    is_scattered, index.scan_result.meta["divided"] = ids is None, whole
    if ids is not None and not generations.is_only:
        raise ConfigError(
            "its windows overlap, so `subset` divides all of the data at once, and new data would move old samples "
            "between the subsets. Put the new data in a stream of its own, and mix the two."
        )
    if ids is None and whole > _LISTED and not generations.ends[1:]:
        ids = range(round(low * whole), round(high * whole))
    elif ids is None:  # take a slice of a permutation, or a source that is sorted by class would lose whole classes
        spans = itertools.pairwise([0, *generations.ends])
        ids = np.concatenate([first + _listed_share(spec, end - first) for first, end in spans])
        ids = ids[~np.isin(ids, generations.removed)]
    if not len(ids):
        raise ConfigError(f"{spec.subset!r} holds none of the source's {whole} samples. Take a larger share.")
    if not isinstance(ids, range):
        index.add("subset", ids, in_fingerprint=False)
    index.scan_result.meta["subset"] = [ids.start if isinstance(ids, range) else 0, len(ids), is_scattered]


def _scan_given_subset(given: Array, index: IndexBuilder) -> None:
    """Store a subset that `local()` sent as ids or as a mask.

    Ids keep their order and repeats, as in torch's Subset.
    """
    whole = index.scan_result.samples
    is_mask = given.dtype.kind == "b" and given.shape == (whole,)
    ids = np.flatnonzero(given) if is_mask else given
    if not ids.size:
        raise ConfigError(f"subset holds none of the source's {whole} samples.")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise ConfigError(
            f"subset holds {given.dtype} {given.shape}; it needs a flat list of whole numbers, which are ids, or a "
            f'bool for each of the source\'s {whole} samples. For a share, write "0%:90%".'
        )
    if (odd := np.flatnonzero((ids < 0) | (ids >= whole))).size:
        raise ConfigError(f"row {odd[0]} of subset is {ids[odd[0]]}; the source's ids run from 0 to {whole - 1}.")
    if given.shape == (whole,) and not is_mask and whole > 2 and ids.max() <= 1:
        raise ConfigError("subset holds a 0 or 1 for each sample, which would be taken for ids. Give a mask as bools.")
    keep_only(ids, index)


def scan_weights(
    spec: StreamSpec, source: Source[Any], context: Context, index: IndexBuilder, generations: Generations
) -> None:
    assert spec.weights
    members = load_selection(index.opened())
    if members.members > MAX_WEIGHTS:
        raise ConfigError(f"the stream has {members.members} samples; the limit for weights is {MAX_WEIGHTS}.")
    ids = members.ids_of(np.arange(members.members))
    rule, _, field = spec.weights.partition(":")
    if rule == "balanced":
        weights = _balanced(source, ids, field, index)
    elif spec.weights.startswith(SENT_WEIGHTS):
        weights = _checked(context.sent(spec.weights), "weights", index.scan_result.samples)[ids]
    else:
        weights = _loaded(context, spec.weights, generations)[ids]
    if not weights.any():
        raise ConfigError("every sample of the stream has the weight 0.")
    index.add("weights", np.cumsum(weights / weights.max(), dtype=np.float64))
    index.scan_result.meta["epoch"] = spec.samples or members.members


def _balanced(source: Source[Any], ids: Ids, field: str, index: IndexBuilder) -> Array:
    numbers: dict[Any, int] = {}
    classes = np.empty(len(ids), np.int64)
    for at in range(0, len(ids), _BLOCK):
        index.progress("counting the classes", at, len(ids))
        labels = source.labels(ids[at : at + _BLOCK], field)
        places: Any = slice(None)
        if isinstance(labels, np.ndarray):
            labels = labels.reshape(-1) if labels.size == len(labels) else labels
            if labels.ndim == 1 and labels.dtype.kind in "biuf":  # look at each distinct number only once
                labels, places = np.unique(labels, return_inverse=True)
            labels = labels.tolist()
        if any(isinstance(label, list | dict | np.ndarray) for label in labels):
            raise ConfigError("'balanced' needs one number or one text a sample. Give a .npy of weights instead.")
        known = (label if label == label and label != "" else None for label in labels)  # NaN and "" are no label
        classes[at : at + _BLOCK] = np.array([numbers.setdefault(label, len(numbers)) for label in known])[places]
    weights: Array = 1 / np.bincount(classes)[classes]
    if None in numbers:
        weights[classes == numbers[None]] = 0
        unlabelled = counted(int(np.count_nonzero(weights == 0)), "sample has", "samples have")
        index.note(f"{unlabelled} no label to balance by, and will never be drawn.")
    return weights


def _loaded(context: Context, text: str, generations: Generations) -> Array:
    if not text.lower().endswith(".npy"):
        raise ConfigError(f'{text!r} is not "balanced", "balanced:FIELD" or a .npy file.')
    path = context.path(text)
    try:
        weights = np.load(path, allow_pickle=False)
    except (ValueError, OSError, EOFError) as error:
        raise ConfigError(f"{path} is not a whole .npy file of numbers: {error}") from None
    if generations.may_grow and isinstance(weights, np.ndarray) and weights.ndim == 1:
        weights = weights[: generations.ends[-1]]  # the rest is for later generations
    return _checked(weights, str(path), generations.ends[-1])


def _checked(weights: Any, name: str, samples: int) -> Array:
    if not isinstance(weights, np.ndarray) or weights.shape != (samples,) or weights.dtype.kind not in "biuf":
        found = f"{getattr(weights, 'dtype', 'arrays')} {getattr(weights, 'shape', '')}"
        raise ConfigError(f"{name} holds {found}; it needs one number for each of the source's {samples} samples.")
    if (odd := np.flatnonzero(~np.isfinite(weights) | (weights < 0))).size:
        raise ConfigError(f"row {odd[0]} of {name} is {weights[odd[0]]}; a weight is finite and not negative.")
    return weights.astype(np.float64)
