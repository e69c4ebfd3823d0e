"""Estimates a frame's size before it is built, so that its space can be reserved with the job. It does no I/O."""

from batchwell_service.scheduling.jobs import JobKey
from batchwell_workers.protocol.view import is_view

_FADING = 0.998  # how much of the largest bucketed frame's size is remembered after each further one


class FrameSizes:
    def __init__(self, largest: int) -> None:
        self._largest = largest  # no estimate is above this
        self._row_size: dict[tuple[str, str], float] = {}  # by fingerprint and format

    def likely(self, key: JobKey) -> int:
        """Return a little over the last similar frame's size, rounded so that holes can be reused, or 0 if unknown."""
        row_size = self._row_size.get((key.fingerprint, key.format))
        if not row_size:
            return 0
        size = int(row_size * _rows(key) * 1.01) + 128
        grain = 1 << max(size.bit_length() - 6, 0)
        return min(-(-size // grain) * grain, self._largest)

    def learn(self, key: JobKey, size: int) -> None:
        if key.purpose == "lookup" or is_view(key.format):  # each has a format of its own
            return
        kind, batch_size = (key.fingerprint, key.format), key.address.series.batch_size
        if batch_size is None:  # bucketed frames differ, and spare space costs less than a frame that does not fit
            self._row_size[kind] = max(size, self._row_size.get(kind, 0) * _FADING)
        elif _rows(key) == batch_size:  # an epoch's last, short batch is mostly header
            self._row_size[kind] = size / batch_size


def _rows(key: JobKey) -> int:
    series, position = key.address
    return series.span if key.ids else len(series.rows(position.offset))
