"""The warning that only rank 0 reads a validation stream, which both the client and the service may give."""

import re

from batchwell._wire.address import Series

_NAMES = re.compile(r"(^|[^a-z])(val|valid|validation|eval|evaluation|test|dev)($|[^a-z])", re.IGNORECASE)


def is_validation(stream: str, series: Series) -> bool:
    """Return whether a sharded stream seems to be for validation: it is not shuffled, or is named so."""
    return series.world_size > 1 and (not series.shuffle or bool(_NAMES.search(stream)))


def only_rank_zero(stream: str, world_size: int) -> str:
    return (
        f"rank 0 has read an epoch of stream {stream!r}, and no other rank has started to. The stream is sharded for "
        f"{world_size} ranks, so rank 0 has seen only 1/{world_size} of it. To validate on one rank, pass "
        "world_size=1 to that loader."
    )
