"""The stored results of a stream's measuring pass, joined into arrays with an item for each sample of the source."""

from collections import defaultdict
from collections.abc import Iterator

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell_workers.measuring.summary import KEPT, Summary
from batchwell_workers.order.packing import narrowest
from batchwell_workers.storage.index import starts
from batchwell_workers.storage.passes import Stored
from batchwell_workers.storage.token_store import TokenPart


class Measurements:
    def __init__(self, stored: Stored) -> None:
        self._stored = stored
        self._summaries = [msgspec.msgpack.decode(summary, type=Summary) for summary in stored.summaries]
        self.states = self._joined([np.frombuffer(summary.states, np.uint8) for summary in self._summaries])
        self.fields = list(dict.fromkeys(name for summary in self._summaries for name in summary.fields))
        self.reasons: dict[int, str] = {}  # by id, for at least the first bad samples
        self.counted = defaultdict[str, list[int]](list)  # the ids that an op has remarked on, by remark
        for summary, positions, shift in self._runs():
            fewer = positions if len(positions) < len(reasons := summary.reasons) else reasons
            self.reasons |= {at + shift: reasons[at] for at in fewer if at in positions and at in reasons}
            for remark, listed in summary.counted.items():
                self.counted[remark] += [at + shift for at in listed if at in positions]

    def _runs(self) -> Iterator[tuple[Summary, range, int]]:
        """Yield each run's summary, its positions in there, and what to add to a position to get the id."""
        first_id = 0
        for entry, position, samples in self._stored.runs:
            yield self._summaries[entry], range(position, position + samples), first_id - position
            first_id += samples

    def _joined(self, by_entry: list[Array]) -> Array:
        return np.concatenate([by_entry[entry][at : at + count] for entry, at, count in self._stored.runs])

    def _sizes_by_entry(self) -> list[Array]:
        arrays = []
        for summary in self._summaries:
            is_kept = np.frombuffer(summary.states, np.uint8) == KEPT
            arrays.append(np.zeros(len(is_kept), summary.dtype))
            arrays[-1][is_kept] = np.frombuffer(summary.sizes, summary.dtype)
        return arrays

    def sizes(self) -> Array:
        """Return each sample's measure, or 0 if the sample is not kept."""
        return self._joined(self._sizes_by_entry())

    def tokens(self) -> tuple[list[TokenPart], Array]:
        """Return the arguments of `TokenStore.save` for the tokens that the pass has stored."""
        entries, summaries = self._stored.entries, self._summaries
        parts = [TokenPart(entries[at].file, count, summaries[at].columns, True) for at, _, count in self._stored.runs]
        return parts, self._joined([narrowest(starts(lengths)) for lengths in self._sizes_by_entry()])
