"""The state of a loader that has a sampler."""

import pickle
from typing import Any, NamedTuple

from batchwell._loader.cursor import SAMPLER_STATE_VERSION, check_saved
from batchwell._loader.sampler_pass import Progress
from batchwell._wire.address import MAX_POSITION, Position, check_choice, whole_number

_KEYS = ("fingerprint", "seed", "rank", "world_size", "batch_size", "epoch", "offset", "batches", "skip")
_OPTIONAL_NUMBERS = ("first_step", "checksum", "next_checksum")


class Place(NamedTuple):
    """Where a loader is in its sampler's epochs."""

    epoch: int = 0
    progress: Progress = Progress()
    first_step: int | None = 0  # the step of the epoch's first batch, or None if that is yet to be worked out
    skip: int = 0  # batches that `skip` has asked to leave out, and the sampler has yet to give
    next_checksum: int | None = None  # of the next batch's ids, if the sampler has given them

    @property
    def position(self) -> Position:
        return Position(self.epoch, self.progress.offset)


class SamplerState(NamedTuple):
    """The contents of such a loader's `state_dict`."""

    fingerprint: str
    seed: int
    rank: int
    world_size: int
    batch_size: int | None  # None with a batch sampler that does not tell its size
    place: Place

    def to_dict(self) -> dict[str, Any]:
        place, progress = self.place, self.place.progress
        return {
            "version": SAMPLER_STATE_VERSION,
            "fingerprint": self.fingerprint,
            "seed": self.seed,
            "rank": self.rank,
            "world_size": self.world_size,
            "batch_size": self.batch_size,
            **place.position._asdict(),
            "batches": progress.batches,
            "skip": place.skip,
            "first_step": place.first_step,
            "checksum": progress.checksum,
            "next_checksum": place.next_checksum,
            "sampler": None if progress.sampler_state is None else pickle.loads(progress.sampler_state),
        }

    @classmethod
    def from_dict(cls, saved: Any) -> "SamplerState":
        check_saved(saved, SAMPLER_STATE_VERSION, (*_KEYS, *_OPTIONAL_NUMBERS, "sampler"))

        def number(key: str) -> int:
            return whole_number(key, saved[key], 0, MAX_POSITION - 1)

        first_step, checksum, next_checksum = (None if saved[key] is None else number(key) for key in _OPTIONAL_NUMBERS)
        sampler_state = None if saved["sampler"] is None else pickle.dumps(saved["sampler"])
        progress = Progress(number("batches"), number("offset"), checksum, sampler_state)
        seed, rank, world_size = (check_choice(key, saved[key]) for key in ("seed", "rank", "world_size"))
        batch_size = None if saved["batch_size"] is None else check_choice("batch_size", saved["batch_size"])
        place = Place(number("epoch"), progress, first_step, number("skip"), next_checksum)
        return cls(str(saved["fingerprint"]), seed, rank, world_size, batch_size, place)
