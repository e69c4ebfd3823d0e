"""`sample_info()`, which tells user code in a worker which sample it is working on."""

from typing import NamedTuple

from batchwell.errors import ConfigError


class SampleInfo(NamedTuple):
    """Where the sample that is being built stands in its stream.

    Attributes:
        epoch: The epoch, counted from 0. None in code that is marked `deterministic`.
        offset: The sample's position in that epoch; with buckets, its batch's. None in `deterministic` code.
        id: The sample's id in its source.
    """

    epoch: int | None
    offset: int | None
    id: int


class _Current:
    """What a worker is working on. Only workers write to it."""

    sample: tuple[int | None, int | None, int] | None = None
    is_deterministic = False


current = _Current()


def sample_info() -> SampleInfo:
    """Return the `epoch`, `offset` and `id` of the sample that the calling code is working on.

    Call it in an op, a filter, or a data set's `__getitem__`. Code that is marked `deterministic` is cached and
    measured once for all epochs, so it gets None for the epoch and the offset.

    Example::

        def crop(sample):
            side = min(128 + 8 * batchwell.sample_info().epoch, 224)
            return sample | {"image": sample["image"][:side, :side]}

    Raises:
        ConfigError: No single sample is being built, as in the trainer, in `collate` or in a generator.
    """
    if current.sample is None:
        raise ConfigError(
            "sample_info() works only while a worker builds one sample: in an op, a filter or a data set."
        )
    return SampleInfo(None, None, current.sample[2]) if current.is_deterministic else SampleInfo(*current.sample)
