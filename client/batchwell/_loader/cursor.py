"""Where a loader stands, and what a `for`, a `break`, `set_epoch` and a loaded state do to that. No I/O."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

from batchwell._wire.address import MAX_POSITION, Position, Series, check_choice, whole_number
from batchwell.errors import ConfigError

STATE_VERSION = 1


class State(NamedTuple):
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
        fix = "Pass what state_dict() returned."
        if not isinstance(saved, Mapping):
            raise ConfigError(f"a loader's state is a dict, not {saved!r:.80}. {fix}")
        if saved.get("version", STATE_VERSION) != STATE_VERSION:
            raise ConfigError(
                f"the state has version {saved['version']!r}, and this batchwell reads version "
                f"{STATE_VERSION}. Upgrade batchwell."
            )
        keys = ("version", "fingerprint", "seed", "shuffle", "epoch", "offset")
        if missing := [key for key in keys if key not in saved]:
            raise ConfigError(f"the state lacks {', '.join(missing)}. {fix}")
        epoch, offset = (whole_number(key, saved[key], 0, MAX_POSITION - 1) for key in ("epoch", "offset"))
        seed, shuffle = (check_choice(key, saved[key]) for key in ("seed", "shuffle"))
        return cls(str(saved["fingerprint"]), seed, shuffle, Position(epoch, offset))


class _Came(Enum):
    """How the cursor came to its position, which decides where the next `for` starts."""

    PLACED = auto()  # here
    LOADED = auto()  # here, and set_epoch of this same epoch leaves it so
    YIELDED = auto()  # a `for` got here and was left: at the following epoch


class Iteration(NamedTuple):
    """One `for`."""

    turn: int
    epoch: int


class Cursor:
    _yields = 0  # of the latest `for`

    def __init__(self) -> None:
        self.position = Position(0, 0)
        self._came = _Came.PLACED
        self._turn = 0  # counts the moves that end a running `for`

    def load(self, position: Position) -> None:
        self._move(position, _Came.LOADED)

    def set_epoch(self, epoch: int) -> None:
        epoch = whole_number("epoch", epoch, 0, MAX_POSITION - 1)
        if not (self._came is _Came.LOADED and self.position.epoch == epoch):
            self._move(Position(epoch, 0), _Came.PLACED)

    @property
    def has_only_peeked(self) -> bool:
        """As `next(iter(loader))` does, which is a `break`."""
        return self._came is _Came.YIELDED and self._yields == 1 and bool(self.position.offset)

    def begin(self) -> Iteration:
        if self._came is _Came.YIELDED and self.position.offset:
            self._move(Position(self.position.epoch + 1, 0), _Came.PLACED)
        self._turn, self._yields = self._turn + 1, 0
        return Iteration(self._turn, self.position.epoch)

    def wanted(self, iteration: Iteration, series: Series) -> Position | None:
        """The position of a lap's next batch, or None at the epoch's end."""
        if iteration.turn != self._turn:
            raise ConfigError(
                "this iterator is stale: a newer `for`, set_epoch() or load_state_dict() has moved its loader. "
                "A loader has one position; use a second loader for a second loop."
            )
        if self.position.epoch == iteration.epoch and not series.has_step(self.position.offset):
            self.advance(Position(iteration.epoch + 1, 0))  # a state from another batch size, in the dropped tail
        return self.position if self.position.epoch == iteration.epoch else None

    def advance(self, position: Position) -> None:
        self.position, self._came, self._yields = position, _Came.YIELDED, self._yields + 1

    def interrupt(self) -> None:
        """A batch failed to arrive. That is no `break`: the next `for` asks for it again."""
        if self._came is _Came.YIELDED:
            self._came = _Came.PLACED

    def _move(self, position: Position, came: _Came) -> None:
        self.position, self._came = position, came
        self._turn += 1
