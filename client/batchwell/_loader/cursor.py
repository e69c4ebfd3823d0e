"""A loader's position, and how a `for`, a `break`, `set_epoch` and a loaded state move it. This does no I/O."""

from collections.abc import Iterable, Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from batchwell._wire.address import MAX_POSITION, Position, Series, check_choice, whole_number
from batchwell._wire.history import History
from batchwell.errors import ConfigError

STATE_VERSION = 1
SAMPLER_STATE_VERSION = 2


def check_saved(saved: Any, version: int, keys: Iterable[str]) -> None:
    """Raise ConfigError unless `saved` is a state of this version, with these keys."""
    fix = "Pass what state_dict() returned."
    if not isinstance(saved, Mapping):
        raise ConfigError(f"a loader's state is a dict, not {saved!r:.80}. {fix}")
    if (found := saved.get("version", version)) not in (STATE_VERSION, SAMPLER_STATE_VERSION):
        raise ConfigError(
            f"the state has version {found!r}, and this batchwell reads versions up to {SAMPLER_STATE_VERSION}. "
            "Upgrade batchwell."
        )
    if found != version:
        theirs, ours = ("without", "one") if found == STATE_VERSION else ("with", "none")
        raise ConfigError(
            f"the state was saved by a loader {theirs} a sampler, and this loader has {ours}, so their orders differ. "
            "Build the loader as it was, or begin an epoch afresh with set_epoch()."
        )
    if missing := [key for key in ("version", *keys) if key not in saved]:
        raise ConfigError(f"the state lacks {', '.join(missing)}. {fix}")


class State(NamedTuple):
    """The contents of a loader's `state_dict`."""

    fingerprint: str
    seed: int
    shuffle: bool
    position: Position

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": STATE_VERSION,
            "fingerprint": self.fingerprint,
            "seed": self.seed,
            "shuffle": self.shuffle,
            **self.position._asdict(),
        }

    @classmethod
    def from_dict(cls, saved: Any) -> "State":
        check_saved(saved, STATE_VERSION, ("fingerprint", "seed", "shuffle", "epoch", "offset"))
        epoch, offset = (whole_number(key, saved[key], 0, MAX_POSITION - 1) for key in ("epoch", "offset"))
        seed, shuffle = (check_choice(key, saved[key]) for key in ("seed", "shuffle"))
        return cls(str(saved["fingerprint"]), seed, shuffle, Position(epoch, offset))


class _Came(Enum):
    """How the cursor came to its position, which decides where the next `for` starts."""

    PLACED = auto()  # the next `for` starts at the position
    LOADED = auto()  # like PLACED, but set_epoch of the same epoch does not move the position
    YIELDED = auto()  # a `for` stopped here, so the next one skips any rest of this epoch


class Iteration(NamedTuple):
    """Identifies one `for` loop. It is stale once the cursor's turn has moved past `turn`."""

    turn: int
    epoch: int


class Cursor:
    """The position of a loader's next batch."""

    _yields = 0  # batches yielded by the latest `for`

    def __init__(self) -> None:
        self.position = Position(0, 0)
        self._came = _Came.PLACED
        self._turn = 0  # incremented by every move that invalidates a running `for`

    def load(self, position: Position) -> None:
        self._move(position, _Came.LOADED)

    def skip(self, steps: int, history: History, series: Series) -> None:
        """Move on by `steps` steps. A running `for` stays valid, and the next one starts at the new position."""
        series, (epoch, offset) = history.address(series, self.position)
        left = series._replace(samples=series.samples - offset).steps  # in this epoch
        if steps < left:
            position = Position(epoch, offset + steps * series.span)
        else:
            first = history.step_of(history.address(series, Position(epoch + 1, 0)))
            series, position = history.address_of(series, first + steps - left)
        series.check_position(position)
        self._skip_to(position)

    def _skip_to(self, position: Position) -> None:
        self.position, self._came = position, _Came.LOADED

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number("epoch", epoch, 0, MAX_POSITION - 1)
        if not (self._came is _Came.LOADED and self.position.epoch == epoch):
            self._move(Position(epoch, 0), _Came.PLACED)

    @property
    def mark(self) -> tuple[int, Position]:
        """A value that changes whenever the position is moved or another loop begins."""
        return self._turn, self.position

    @property
    def has_only_peeked(self) -> bool:
        """Whether the last loop was left after one batch, as `next(iter(loader))` leaves it."""
        return self._came is _Came.YIELDED and self._yields == 1 and bool(self.position.offset)

    def begin(self) -> Iteration:
        """Start a `for` loop. If the previous loop was left by a `break`, move to the next epoch first."""
        if self._came is _Came.YIELDED and self.position.offset:
            self._move(Position(self.position.epoch + 1, 0), _Came.PLACED)
        self._turn, self._yields = self._turn + 1, 0
        return Iteration(self._turn, self.position.epoch)

    def check_current(self, iteration: Iteration) -> None:
        if iteration.turn != self._turn:
            raise ConfigError(
                "this iterator is stale: a newer `for`, set_epoch() or load_state_dict() has moved its loader. "
                "A loader has one position; use a second loader for a second loop."
            )

    def wanted(self, iteration: Iteration, series: Series) -> Position | None:
        """Return the position of the loop's next batch, or None at the end of its epoch."""
        self.check_current(iteration)
        if self.position.epoch == iteration.epoch and not series.has_step(self.position.offset):
            self.advance(Position(iteration.epoch + 1, 0))  # a state from another batch size fell in the dropped tail
        return self.position if self.position.epoch == iteration.epoch else None

    def advance(self, position: Position) -> None:
        self.position, self._came, self._yields = position, _Came.YIELDED, self._yields + 1

    def interrupt(self) -> None:
        """Note that a batch is awaited. If it fails to arrive, the next `for` asks for it again."""
        if self._came is _Came.YIELDED:
            self._came = _Came.PLACED

    def _move(self, position: Position, came: _Came) -> None:
        self.position, self._came = position, came
        self._turn += 1
