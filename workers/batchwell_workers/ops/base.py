"""The base classes of ops. An op's Struct fields are its config keys, and an op can run without a stream."""

import math
from collections.abc import Collection, Mapping, Sequence
from fractions import Fraction
from typing import Annotated, Any, ClassVar, NamedTuple

import msgspec

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.batches import tree
from batchwell_workers.batches.batch import Decode, DisplayHints
from batchwell_workers.batches.columns import Ragged, Values
from batchwell_workers.formats.images.hints import Lines, Shrink
from batchwell_workers.order.rng import Draws
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.usercode.context import Context, Needed

MAX_SIDE = 16_384

Side = Annotated[int, msgspec.Meta(ge=1, le=MAX_SIDE)]
Size = Side | Annotated[list[Side], msgspec.Meta(min_length=2, max_length=2)]  # with a tuple, msgspec 0.23 crashes
Positive = Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)]
Spread = Annotated[float, msgspec.Meta(ge=0)] | Annotated[list[float], msgspec.Meta(min_length=2, max_length=2)]


class LengthLimit(NamedTuple):
    """The most items that a field can have at some point of a stream's ops. `buckets` counts its rows with it."""

    field: str
    items: int
    unit: int = 1  # how many of the measured items each one stands for, such as the samples of a spectrogram's frame
    axis: int = 0


class Op(msgspec.Struct, kw_only=True, dict=True):
    batched: ClassVar[bool] = False  # whether the op implements `apply_batch`
    costly: ClassVar[bool] = True  # whether the op is slow enough that its result is worth caching
    takes_picture: ClassVar[bool] = False  # whether its `field` must be an image, which a request may send encoded
    runs_user_code: ClassVar[bool] = False
    ends_measuring: ClassVar[bool] = False  # whether the measuring pass stops before it, since it evens out sizes
    mixes_rows: ClassVar[bool] = False  # whether it takes a stacked batch, and so belongs in `batch_ops`
    applies_p: ClassVar[bool] = False  # whether the op itself sees to its key `p`. Otherwise `resolve` does
    _window = -1  # the number of frames in a sample, if the source gives windows

    @property
    def chance(self) -> float:
        """The probability that the op is run at all."""
        return 1.0 if self.applies_p else getattr(self, "p", 1.0)

    @property
    def random(self) -> bool:
        return 0 < self.chance < 1

    @property
    def alternatives(self) -> Sequence["Op"]:
        """The ops that `resolve` may return."""
        return (self,)

    def resolve(self, draws: Draws) -> tuple["Op | None", Draws]:
        """Return the op to run on one sample, or None if `p` has left it out, and that op's random numbers."""
        return (self if is_drawn(self.chance, draws) else None), draws

    def pass_over(self, sample: Any) -> Any:
        """Return a sample that the op does not act on, in a form that stacks with those that it does act on."""
        return sample

    @property
    def new_fields(self) -> Collection[str]:
        """The fields that the op creates or renames to. They may be annotations."""
        return ()

    @property
    def ragged_fields(self) -> Collection[str]:
        """The fields that the op creates with a length that differs between samples."""
        return ()

    @property
    def decoders(self) -> Mapping[str, Decode]:
        """For each field of token ids that the op creates, the function that turns them back into text."""
        return {}

    @property
    def reads(self) -> Needed | None:
        """The only fields that the op looks at, or None if it may need any."""
        return None

    @property
    def library_versions(self) -> Sequence[str]:
        """The versions of the libraries that its result depends on. A stored result is reused only under the same."""
        return ()

    @property
    def waits_for_batch(self) -> bool:
        """Whether the op's work is completed only when the batch is stacked."""
        return False

    @property
    def keys_without_effect(self) -> Collection[str]:
        """Keys that are set but change no batch, and so stay out of the fingerprint."""
        return ()

    @property
    def stretch(self) -> Fraction:
        """The most that the op lengthens a sample, as a factor."""
        return Fraction(1)

    def changes(self, field: str) -> bool:
        """Return whether the op may create this field, or change its shape or its value."""
        own = [*self.new_fields, *([self.field] if hasattr(self, "field") else [])]
        return any(f"{field}/".startswith(f"{name}/") for name in own)

    def limit_after(self, limit: LengthLimit) -> LengthLimit:
        """Return the limit that holds after this op. A higher limit before it must never give a lower one."""
        return limit

    def open(self, context: Context) -> None:
        """Load what the op needs, once per worker."""
        self._window = context.window or -1

    def scan(self, index: IndexBuilder | None, place: str) -> str:
        """Find the files that the op needs, and return a digest of their content for the fingerprint.

        It may store them in the index under the name `place`, so that all workers get the same through `attach`.
        Without an index, as in a graph, it keeps them itself.
        """
        return ""

    def attach(self, index: Index, place: str) -> None:
        """Take what `scan` has stored."""

    def warm_up(self) -> None:
        """Load what is slow to load. This is called only in the workers that will run the op."""

    def track(self, display_hints: dict[str, DisplayHints]) -> None:
        """Update the display hints of the fields that the op changes. Raise ConfigError if it cannot take a field."""

    def turn_to(self, id: int) -> None:
        """Learn which sample the next call is for."""

    def __call__(self, sample: Any, draws: Draws) -> Any:
        """Return the changed sample. A ConfigError blames the op, and any other exception blames the sample."""
        raise NotImplementedError

    def lacks_channels(self, shape: tuple[int, ...]) -> bool:
        """Return whether `shape` is T×H×W. Only the stream's `window` distinguishes that from H×W×C."""
        return len(shape) == 3 and shape[0] == self._window and shape[-1] > 4

    def renamed(self, name: str) -> str | None:
        """Return the name that a ragged field has after this op, or None if the field may no longer be ragged."""
        return name

    def lines(self, draws: Draws) -> Lines | None:
        """Return a hint of how many lines of `image` this op reads, so that a decoder can stop early."""
        return None

    def shrink(self) -> Shrink | None:
        """Return a hint of how this op always shrinks `image`, so that a decoder can do part of the shrinking."""
        return None

    def apply_batch(self, columns: Any) -> Any:
        """Apply the op to a whole batch from a ColumnSource, with no Python work per row."""
        raise NotImplementedError


def is_drawn(p: float, draws: Draws) -> bool:
    """Return True with probability `p`. This uses a separate key, so it leaves the numbers of `draws` as they are."""
    return p == 1 or Draws(b"p" + draws.again().bits().to_bytes(8, "little")).uniform() < p


def array_at(sample: Any, field: str) -> tuple[list[Any], Array]:
    path = tree.path_to(sample, field)
    leaf = tree.get(sample, path)
    if tree.is_value(leaf) or isinstance(leaf, dict | Values):
        kind = "text" if isinstance(leaf, Values | str | list) else type(leaf).__name__
        raise ConfigError(f"field {field!r} is {kind}, not an array. Name the right one with `field`.")
    return path, tree.to_array(leaf, field)


def with_fields(sample: Any, added: Mapping[str, Any], fix: str) -> Any:
    """Return the sample with further fields, which a tuple gets at its end. `fix` is advice for a name in use."""
    if isinstance(sample, list | tuple):
        return (*sample, *added.values())
    sample = sample if isinstance(sample, Mapping) else {tree.LONE: sample}
    if taken := sample.keys() & added.keys():
        raise ConfigError(f"the sample has a field {min(taken)!r} already. {fix}")
    return {**sample, **added}


class ArrayOp(Op, kw_only=True):
    """An op that changes one array, independently of the rest of the sample and of the batch."""

    batched: ClassVar[bool] = True
    costly: ClassVar[bool] = False
    field: str = "image"

    def change(self, rows: Array) -> Array:
        """Return the changed array. The first axis of `rows` is the batch."""
        raise NotImplementedError

    def __call__(self, sample: Any, draws: Draws) -> Any:
        path, array = array_at(sample, self.field)
        return tree.put(sample, path, self.change(array[None])[0, ...])

    def apply_batch(self, columns: Any) -> Any:
        path = tree.path_to(columns, self.field)
        if isinstance(leaf := tree.get(columns, path), Ragged):
            rows = [self.change(row[None])[0, ...] for row in leaf.rows]
            return tree.put(columns, path, Ragged(rows, rows[0].dtype))
        return tree.put(columns, path, self.change(array_at(columns, self.field)[1]))


def ends(name: str, spread: Spread, centre: float, least: float = -math.inf) -> tuple[float, float]:
    """Return a config value as a range (low, high). A number means `centre` ± that number, and a pair is the range."""
    low, high = (spread[0], spread[1]) if isinstance(spread, list) else (centre - spread, centre + spread)
    if not least <= low <= high:
        floor = f", from {least:g} up" if least > -math.inf else ""
        raise ConfigError(f"{name} is {spread}, which is the range [{low:g}, {high:g}]; it must rise{floor}.")
    return low, high


def both_sides(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])
