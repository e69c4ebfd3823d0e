"""Which arguments and streams go with a sampler, and which saved states a loader with one may take."""

import logging
import operator
from collections.abc import Iterable
from typing import Any

from batchwell._loader import frameworks
from batchwell._loader.sampler_cursor import SamplerCursor
from batchwell._loader.sampler_pass import Progress
from batchwell._loader.sampler_state import Place, SamplerState
from batchwell._transport.remote_stream import Description
from batchwell.errors import ConfigError

log = logging.getLogger("batchwell")


def sampler_cursor(sampler: Any, batch_sampler: Any, choices: dict[str, Any]) -> SamplerCursor | None:
    """Check a loader's arguments, and return the cursor for its sampler, or None if it has none."""
    if sampler is not None and batch_sampler is not None:
        raise ConfigError("sampler contradicts batch_sampler. Give one or the other.")
    name, given = ("sampler", sampler) if batch_sampler is None else ("batch_sampler", batch_sampler)
    if given is None:
        return None
    if isinstance(given, str | bytes | type) or not (isinstance(given, Iterable) or hasattr(given, "__getitem__")):
        wanted = "ids" if batch_sampler is None else "lists of ids"
        raise ConfigError(f"{name} is {given!r:.80}; it must be an object that gives {wanted} when it is iterated.")
    if choices.get("shuffle"):
        raise ConfigError(f"shuffle=True contradicts {name}, which decides the order. Leave shuffle out.")
    if batch_sampler is not None and (choices.get("batch_size", 1), choices.get("last", "keep")) != (1, "keep"):
        raise ConfigError("batch_sampler decides each batch's size. Leave batch_size, last and drop_last out.")
    return SamplerCursor(given, batch_sampler is not None)


def warn_if_held_out(sampler: Any, members: int, stream: Description) -> None:
    """Warn that the stream reads samples which the sampler never gives, unless it clearly gives them all."""
    if stream.beyond_ids and not _gives_all(getattr(sampler, "sampler", sampler), members):
        log.warning(
            "batchwell: stream %r draws %s from all of its %d samples, also from those that the sampler leaves out. "
            "If those are validation data, they get into training. Hold them out with the stream's `subset` instead.",
            stream.name,
            " and ".join(stream.beyond_ids),
            members,
        )


def _gives_all(sampler: Any, members: int) -> bool:
    """Judge by the attributes of PyTorch's samplers, which others copy. Some round their length down a little."""
    dataset = getattr(sampler, "data_source", getattr(sampler, "dataset", None))
    rows = operator.length_hint(sampler) * (getattr(sampler, "num_replicas", None) or 1)
    return operator.length_hint(dataset) == members and rows >= 0.99 * members


def place_to_resume(saved: SamplerState, ours: SamplerState, strict: bool) -> Place:
    """Return where a loader whose own state is `ours` goes on from a saved one."""
    place = saved.place
    if (saved.world_size, saved.batch_size) != (ours.world_size, ours.batch_size):
        difference = (
            f"the state was saved with world size {saved.world_size} and batch size {saved.batch_size}, and this "
            f"loader has {ours.world_size} and {ours.batch_size}. A sampler's position holds only for the same"
        )
        if strict:
            raise ConfigError(f"{difference}. Or pass strict=False to begin epoch {place.epoch} afresh.")
        log.warning("batchwell: %s. With strict=False, epoch %d begins afresh.", difference, place.epoch)
        return Place(place.epoch, first_step=None)
    if saved.rank == ours.rank:
        return place
    if strict and not frameworks.restores_one_state():
        raise ConfigError(
            f"the state is that of rank {saved.rank}, and this is rank {ours.rank}. With a sampler, each rank saves "
            "and loads its own. Or pass strict=False to run this rank's sampler forward by as many batches."
        )
    if place.progress.sampler_state is not None:
        log.warning(
            "batchwell: the state holds the sampler's own state for rank %d only. On rank %d the sampler is run "
            "forward instead, which resumes it exactly only if its order depends on no more than its epoch.",
            saved.rank,
            ours.rank,
        )
    return place._replace(progress=Progress(*place.progress[:2], checksum=None), next_checksum=None)
