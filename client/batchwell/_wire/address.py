"""Addresses, and the arithmetic of steps, ranks and epoch ends that client and service share."""

from typing import Any, NamedTuple

from batchwell.errors import ConfigError, RequestError

MAX_POSITION = 2**53  # exclusive; a JSON number holds every integer below it
LAST_RULES = ("keep", "pad", "drop")
RANGES = {
    "batch_size": (1, 2**20),
    "world_size": (1, 2**20),
    "rank": (0, 2**20 - 1),
    "seed": (0, 2**64 - 1),
}


class Position(NamedTuple):
    epoch: int
    offset: int


class Series(NamedTuple):
    """The parameters that decide which batches one rank gets from a stream. With a Position, it forms an Address."""

    samples: int  # the positions in an epoch
    batch_size: int | None  # None in a stream with buckets, where a position is a whole batch
    rank: int
    world_size: int
    seed: int
    shuffle: bool
    last: str

    @property
    def span(self) -> int:
        """The number of positions in one step, over all ranks."""
        return (self.batch_size or 1) * self.world_size

    @property
    def steps(self) -> int:
        """The number of steps in a whole epoch."""
        return self.samples // self.span if self.last == "drop" else -(-self.samples // self.span)

    def position_of(self, step: int) -> Position:
        epoch, within = divmod(step, self.steps)
        return Position(epoch, within * self.span)

    def step_of(self, position: Position) -> int:
        return position.epoch * self.steps + position.offset // self.span

    def has_step(self, offset: int) -> bool:
        """Whether a batch can start at `offset`. False past the end, and in the tail that `drop` leaves out."""
        return self.samples - offset >= (self.span if self.last == "drop" else 1)

    def after(self, position: Position) -> Position:
        """Return the position of the step that follows the one at `position`."""
        offset = position.offset + self.span
        return Position(position.epoch, offset) if self.has_step(offset) else Position(position.epoch + 1, 0)

    def rows(self, offset: int) -> range:
        """Return this rank's positions in the step at `offset`. Those from `samples` up are filler."""
        size, left = self.batch_size or 1, self.samples - offset
        if self.last == "keep" and left < self.span:
            size = -(-left // self.world_size)
        return range(offset + self.rank * size, offset + (self.rank + 1) * size)

    def check(self) -> None:
        for name in RANGES:
            if (value := getattr(self, name)) is not None:
                check_choice(name, value)
        check_choice("last", self.last)
        check_rank(self.rank, self.world_size)
        if self.steps == 0 and self.batch_size is None:
            raise ConfigError(
                f"an epoch has no step: last is 'drop', and its {self.samples} batches are too few for "
                f"{self.world_size} ranks. Use a smaller budget or fewer rows in buckets, or last = 'keep'."
            )
        if self.steps == 0:
            raise ConfigError(
                f"an epoch has no step: last is 'drop', and {self.samples} samples do not fill one step of "
                f"{self.span} (batch_size {self.batch_size} × world_size {self.world_size}). "
                "Use a smaller batch_size, or last = 'keep' or 'pad'."
            )

    def check_position(self, position: Position) -> None:
        if not 0 <= position.offset < self.samples:
            raise ConfigError(f"offset is {position.offset}; it must be from 0 to {self.samples - 1}.")
        if not 0 <= position.epoch * self.samples + position.offset < MAX_POSITION:
            raise ConfigError(
                f"epoch {position.epoch} is out of range: epoch × samples + offset must be from 0 to 2^53 - 1."
            )


class Address(NamedTuple):
    """Identifies a batch. The batch's bytes depend only on this and on the stream's fingerprint."""

    series: Series
    position: Position


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or not low <= value <= high:
        raise ConfigError(f"{name} is {value!r:.80}; it must be a whole number from {low} to {high}.")
    return int(value)


def check_choice(name: str, value: Any) -> Any:
    """Validate one field of a Series, and return it as a plain Python value."""
    if name in RANGES:
        return whole_number(name, value, *RANGES[name])
    if name == "last" and value not in LAST_RULES:
        raise ConfigError(f"last is {value!r:.80}; it must be 'keep', 'pad' or 'drop'.")
    if name == "shuffle":
        if value not in (True, False):
            raise ConfigError(f"shuffle is {value!r:.80}; it must be true or false.")
        return bool(value)
    return value


def no_batch_size(stream: str, given: Any) -> RequestError:
    return RequestError(
        f"batch_size is {given}, but stream {stream!r} has buckets, whose `budget` and `rows` decide the size of each "
        "batch. Leave batch_size out."
    )


def check_rank(rank: int, world_size: int) -> None:
    if rank >= world_size:
        raise ConfigError(f"rank is {rank} but world_size is {world_size}; ranks count from 0 to world_size - 1.")
