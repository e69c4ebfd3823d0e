"""The worker's part of the sample route: where a sample lies in its source, and where an epoch serves it."""

import itertools
import json
from typing import Any

import numpy as np

from batchwell._wire.address import Address, Position
from batchwell.errors import RequestError, printable
from batchwell_workers.order.base import MAX_FOUND
from batchwell_workers.pipeline.mix_stream import MixStreamSetup
from batchwell_workers.pipeline.packed_reader import PackedReader
from batchwell_workers.pipeline.timeline import Timeline, TimelineSetup
from batchwell_workers.protocol.excluded import among


def look_up(setup: TimelineSetup, timeline: Timeline, address: Address, question: str) -> bytes:
    """Return the route's JSON. `question` is the JSON of the origin's number and the id."""
    (origin, id), (series, (epoch, _)) = json.loads(question), address
    number = timeline.number_at(Position(epoch, series.samples - 1))  # the epoch's last definition has all its children
    stream, owner = timeline.streams[number], setup.definitions[number].setup
    stream.check_planned()
    has_entered = origin < len(stream.reader.origins)
    owner = setup.children[origin] if isinstance(owner, MixStreamSetup) else owner
    if id >= (count := owner.stream.plan.scan_result.samples):
        raise RequestError(f"stream {owner.name!r} has no sample {id}: its ids run from 0 to {count - 1}.", "not_found")
    found: dict[str, Any] = {"id": id, **owner.source.whereabouts(id), "epoch": epoch}
    found["file"] = found["file"] and printable(found["file"])
    ids = [id]
    if isinstance(reader := owner.stream.reader, PackedReader):
        ids = found["rows"] = reader.rows_holding(id)
    every = (stream.order.offsets_of(series.seed, series.shuffle, epoch, origin, each) for each in ids if has_entered)
    offsets = np.unique(np.fromiter(itertools.islice(itertools.chain.from_iterable(every), MAX_FOUND + 1), np.int64))
    found["truncated"], is_served = len(offsets) > MAX_FOUND, np.ones(len(offsets), np.bool_)
    for rows, excluded in stream.exclusions.of_rows(epoch, offsets, np.full(len(offsets), origin)):
        is_served[rows] = not among(np.array(id), excluded)
    found |= {"offsets": offsets[is_served][:MAX_FOUND].tolist(), "excluded": not is_served.all()}
    return json.dumps(found).encode()
