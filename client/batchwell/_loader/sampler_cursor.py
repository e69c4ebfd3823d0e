"""The position of a loader that has a sampler. It moves by the rules of `Cursor`, and does no I/O."""

import logging
import operator
import pickle
from typing import Any

from batchwell._loader.cursor import Cursor, Iteration
from batchwell._loader.sampler_pass import (
    IdBatch,
    Progress,
    SamplerPass,
    Sampling,
    capture_state,
    checksum,
    draw_base_seed,
)
from batchwell._loader.sampler_state import Place
from batchwell._wire.address import MAX_POSITION, Position

log = logging.getLogger("batchwell")


class SamplerCursor(Cursor):
    """Follows a sampler or a batch sampler through its epochs.

    An epoch is one iteration of the sampler. A `for` that follows an error goes on with the same iteration.
    """

    generator: Any = None  # these two are DataLoader's arguments, which decide what `draw_base_seed` does
    has_persistent_workers = False

    def __init__(self, sampler: Any, is_batched: bool) -> None:
        super().__init__()
        self.sampler, self.is_batched = sampler, is_batched
        self._place = Place()
        self.current: SamplerPass | None = None  # None between epochs, and until a loaded position has been resumed
        self._steps = 0  # the step after the batch last yielded
        self._samplers_epoch: int | None = 0  # the sampler's own `epoch` when it was last looked at
        self._has_drawn = self._has_peeked = self._may_be_exhausted = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_place": self.place, "current": None}

    @property
    def place(self) -> Place:
        """The position as a state holds it."""
        place = self._place
        if self.current and self.current.ahead:
            return place._replace(next_checksum=checksum(self.current.ahead[0].ids))
        if self.current or place.progress.batches:
            return place
        return place._replace(progress=Progress(sampler_state=capture_state(self.sampler)))

    @property
    def first_step(self) -> int:
        return self._place.first_step or 0

    def restore(self, place: Place) -> None:
        """Go to a saved place.

        In mid-epoch, the sampler gets its saved state only when the loop starts, so that a `set_epoch` cannot undo it.
        At the start of an epoch it gets it now, so that it cannot undo a `set_epoch`.
        """
        self.load(place.position)
        self._place = place
        if not place.progress.batches:
            self._may_be_exhausted = self._load_sampler(place.progress)
        self._samplers_epoch = self._read_epoch()

    def leave_out(self, steps: int) -> None:
        self._place = self._place._replace(skip=self._place.skip + steps)
        self._skip_to(self.position)

    def set_epoch(self, epoch: int) -> None:
        super().set_epoch(epoch)
        if owner := next((each for each in self._samplers() if hasattr(each, "set_epoch")), None):
            owner.set_epoch(self.position.epoch)
        self._samplers_epoch = self._read_epoch()

    def begin(self) -> Iteration:
        """Start a `for` loop. If the script has set its sampler's epoch, the loader takes that epoch too."""
        if (epoch := self._read_epoch()) not in (None, self._samplers_epoch):
            super().set_epoch(epoch or 0)
        elif self.has_only_peeked and epoch == self.position.epoch and not self._has_peeked:
            self._has_peeked = True  # after a look at one batch before training, the sampler is still in its epoch
            super().set_epoch(self.position.epoch)
        self._samplers_epoch = epoch
        return super().begin()

    def next_ids(self, iteration: Iteration, sampling: Sampling) -> IdBatch | None:
        """Return the ids of the loop's next batch, or None at the end of its epoch."""
        self.check_current(iteration)
        if self.position.epoch != iteration.epoch:
            return None
        self.interrupt()  # leaving the loop before this batch is yielded must not count as a `break`
        try:
            return self._next_ids(self.current or self._start(sampling))
        except BaseException:
            self.current = None  # an iterator that has raised is finished, so the next `for` resumes a new one
            raise

    def _next_ids(self, current: SamplerPass) -> IdBatch | None:
        self.current = current
        while (batch := current.first()) and self._place.skip:
            self._place = self._place._replace(skip=self._place.skip - 1)
            self._pass_first(current)
            if not self.current:
                return None
        self._samplers_epoch = self._read_epoch()  # some samplers count their epochs themselves
        if batch is None:
            self._end_epoch()
        return batch

    def advance(self, position: Position) -> None:
        """Record that the batch from `next_ids` has been yielded."""
        assert self.current
        self._pass_first(self.current)
        super().advance(self.position)

    def _pass_first(self, current: SamplerPass) -> None:
        progress = current.ahead.popleft().after
        self._place, self._steps = self._place._replace(progress=progress), self.first_step + progress.batches
        self.position = self._place.position
        if current.has_ended:
            self._end_epoch()

    def _end_epoch(self) -> None:
        place = self._place
        self._place = Place(place.epoch + 1, Progress(), self.first_step + place.progress.batches, place.skip)
        self.position, self.current = self._place.position, None

    def _move(self, position: Position, came: Any) -> None:
        super()._move(position, came)
        first_step = self._place.first_step if position.epoch == self._place.epoch else None
        self._place, self.current = Place(position.epoch, first_step=first_step), None

    def _start(self, sampling: Sampling) -> SamplerPass:
        """Iterate the sampler, and bring it to the loader's position."""
        place, saved = self._place, self._place.progress
        if place.first_step is None:  # epochs were left out, or were cut short
            steps = operator.length_hint(sampling.batches) if place.epoch else 0
            place = place._replace(first_step=place.epoch * steps if steps or not place.epoch else self._steps)
        is_restored = bool(saved.batches) and self._load_sampler(saved)
        start = saved if is_restored else Progress(sampler_state=capture_state(self.sampler))
        current = SamplerPass(self.sampler, sampling, start)
        if not (self.has_persistent_workers and self._has_drawn):
            draw_base_seed(self.generator)
        progress = current.run_forward(saved.batches)
        current.fill()
        if self._may_be_exhausted and current.has_ended and not saved.batches:
            current = SamplerPass(self.sampler, sampling, start)  # its state was that of the end of the epoch before
            current.fill()
        if saved.batches:
            self._check_repeated(place, progress, current)
        self._has_drawn, self._may_be_exhausted = True, False
        self._place = place._replace(progress=progress, next_checksum=None)
        self.position = self._place.position
        return current

    def _check_repeated(self, saved: Place, progress: Progress, current: SamplerPass) -> None:
        next_checksum = checksum(current.ahead[0].ids) if current.ahead else None
        if saved.progress.checksum in (None, progress.checksum) and saved.next_checksum in (None, next_checksum):
            return
        log.warning(
            "batchwell: the sampler does not repeat the order that it had when the state was saved, so the rest of "
            "epoch %d repeats some samples and skips others. Call set_epoch before the loop, and let the sampler's "
            "order depend only on a seed and the epoch, or give it state_dict and load_state_dict.",
            saved.epoch,
        )

    def _load_sampler(self, progress: Progress) -> bool:
        """Give the sampler its saved state, and return whether there was one that it could take."""
        if progress.sampler_state is None or not hasattr(self.sampler, "load_state_dict"):
            return False
        self.sampler.load_state_dict(pickle.loads(progress.sampler_state))
        return True

    def _samplers(self) -> list[Any]:
        """Return the sampler, and the one that a batch sampler wraps."""
        return [self.sampler, getattr(self.sampler, "sampler", None)]

    def _read_epoch(self) -> int | None:
        epochs = (getattr(each, "epoch", None) for each in self._samplers() if hasattr(each, "set_epoch"))
        return next((epoch for epoch in epochs if type(epoch) is int and 0 <= epoch < MAX_POSITION), None)
