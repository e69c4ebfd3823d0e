"""What the batches that were sent consisted of: each child's share of a mix, the padding, and the changes passed."""

import bisect
import time
from collections import Counter, defaultdict, deque
from typing import Any

from batchwell._wire.address import Address, Position
from batchwell_workers.protocol.messages import Contents
from batchwell_workers.protocol.plan import MixPlan, Plan

_MAX_MARKS = 200
SAME_MARK_FOR = 60.0  # seconds in which the other ranks pass the same change


class ServedContents:
    def __init__(self, plan: Plan) -> None:
        self.marks: deque[dict[str, Any]] = deque(maxlen=_MAX_MARKS)
        self._rows = defaultdict[int, Counter[str]](Counter)  # by the start of the phase, and by child
        self._padding: dict[str, tuple[int, int]] = {}
        self._last: Address | None = None
        self._period, self._furthest = "", -1  # the last batch's fingerprint, and the highest number of a period
        self.adopt(plan)

    def adopt(self, plan: Plan) -> None:
        self._plan, self._history = plan, plan.history

    def count(self, address: Address, period: str, contents: Contents | None) -> None:
        """Count a batch that has been sent. `period` is the fingerprint that it carries."""
        if period != self._period:
            self._period = period
            self._mark(address)
        self._last = address
        if not contents:
            return
        if mix := self._plan.mix:
            self._rows[mix.starts[self._phase_at(mix, address.position)]].update(contents.rows)
        for field, (padding, items) in contents.padding.items():
            before = self._padding.get(field, (0, 0))
            self._padding[field] = before[0] + padding, before[1] + items

    def _mark(self, address: Address) -> None:
        """Note the changes that a step has passed. A run that resumes after a change has not passed it."""
        number, now = self._history.number_of_step(address), time.time()
        end, first = self._history.periods[number].start, address.position
        if 0 <= self._furthest < number:  # no step need start at a change: `skip` or `last` may pass over it
            first = min(first, end)
        self._furthest = max(self._furthest, number)
        if first > end:  # as when two runs at different places take turns
            return
        recent = {(each["epoch"], each["offset"]) for each in self.marks if now - each["time"] < SAME_MARK_FOR}
        for change in self._plan.changes:
            if first <= (start := (change.epoch, change.offset)) <= end and start not in recent:
                self.marks.append({"time": now, "epoch": change.epoch, "offset": change.offset, "kind": change.kind})

    def _phase_at(self, mix: MixPlan, position: Position) -> int:
        return bisect.bisect_right(mix.starts, position.epoch * self._plan.samples + position.offset) - 1

    def padding(self) -> list[dict[str, Any]]:
        return [{"field": name, "padding": padding, "items": items} for name, (padding, items) in self._padding.items()]

    def mix(self) -> dict[str, Any] | None:
        """Describe a mix as of the last batch. Repeats follow from that batch's position, so they survive a restart."""
        if not (mix := self._plan.mix):
            return None
        last, samples = self._last, self._plan.samples
        phase = self._phase_at(mix, last.position) if last else 0
        reached = last.position.epoch * samples + min(last.position.offset + last.series.span, samples) if last else 0
        shares = mix.weights
        if mix.quotas:
            shares = [{name: quota / samples for name, quota in zip(self._plan.origins, mix.quotas, strict=True)}]
        drawn = defaultdict[str, float](float)
        for start, end, own in zip(mix.starts, [*mix.starts[1:], reached], shares, strict=True):
            for name, share in own.items() if start < reached else ():
                drawn[name] += share * (min(end, reached) - start)
        children = [
            {
                "name": name,
                "size": size,
                "weight": mix.weights[phase].get(name, 0),
                "rows": self._rows[mix.starts[phase]][name],
                "repeats": drawn[name] / size,
                "repeats_per_epoch": shares[phase].get(name, 0) * samples / size,
            }
            for name, size in zip(self._plan.origins, mix.sizes, strict=True)
        ]
        return {"phase": phase, "phases": len(mix.starts), "reached": reached, "children": children}
