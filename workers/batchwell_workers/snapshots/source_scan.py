"""Scanning a source under its snapshot.

The source is scanned once, over the files of all generations. A generation is then only a choice among its ids.
"""

import os
from hashlib import blake2b
from typing import Any

import numpy as np

from batchwell.errors import ConfigError, printable
from batchwell_workers.order.packing import joined_ranges
from batchwell_workers.pipeline.selection_scan import Generations
from batchwell_workers.protocol.plan import Growth, Plan
from batchwell_workers.snapshots.gaps import save_gaps
from batchwell_workers.snapshots.lock_file import Recorded, StreamSnapshot, pack_files, unpack_files
from batchwell_workers.sources.base import Source
from batchwell_workers.storage.files import evenly
from batchwell_workers.storage.index import IndexBuilder, starts, to_fingerprint
from batchwell_workers.storage.pinned import Pinned

DRIFT = "its data or its source's keys differ from the snapshot's, although the files have the same names and sizes"
_SAMPLED_FILES, _SAMPLED_BYTES = 128, 16 << 10
_AFRESH = "To start afresh, delete the .lock file beside the config."
_NEW_STREAM = "Put the new data in a stream of its own, and mix the two."


class SnapshotScan:
    """One stream's snapshot, in the worker that scans. A generation that is a draft is completed in place."""

    def __init__(self, snapshot: StreamSnapshot) -> None:
        self.snapshot, self._files = snapshot, unpack_files(snapshot)
        self._settled = sum(bool(each.digest) for each in snapshot.generations)
        self._is_draft, self._drift = self._settled < len(snapshot.generations), ""
        self._is_scanned = False
        self.growth = Growth(tuple(each.epoch for each in snapshot.generations), not self._files.is_live.all())

    def scan(self, source: Source[Any], index: IndexBuilder) -> None:
        """Scan the source. Its digest stays out of the fingerprint, since each new generation alters it."""
        before, outer, files = index.copy(), index.digest, self._files
        pinned, digest = self._scan_files(source, index, takes_removed=True)
        index.scan_result.meta["source digest"], self._is_gone = digest, ~pinned.is_present
        if not self._is_scanned:
            if (pinned.is_present != files.is_live).any():
                digest = self._scan_files(type(source)(source.params, source.context), before, takes_removed=False)[1]
            if self._is_draft:
                source.open(index.opened())
                self._complete(source, index, pinned, digest)
            elif digest != self.snapshot.digest:
                self._drift = digest
                index.note(f"{DRIFT}, so it has a new fingerprint.")
        if index.scan_result.samples != (recorded := int(files.samples[pinned.is_present].sum())):
            raise ConfigError(
                f"its files have {index.scan_result.samples:,} samples, and had {recorded:,} in the snapshot. Restore "
                f"them and the source's keys. {_AFRESH}"
            )
        self._firsts, self._is_scanned = starts(files.samples), True
        index.scan_result.samples, index.digest = int(self._firsts[-1]), outer
        if self.growth.has_removals:
            gone = np.flatnonzero(self._is_gone & (files.samples > 0))
            save_gaps(index, [files.names[at] for at in gone], self._firsts[gone], files.samples[gone])

    def _scan_files(self, source: Source[Any], index: IndexBuilder, takes_removed: bool) -> tuple[Pinned, str]:
        files, classes = self._files, self.snapshot.generations[-1].classes
        is_open = self._is_draft and not self._is_scanned
        pinned = Pinned(files.names, files.sizes, files.firsts, files.is_live, classes, is_open, takes_removed)
        source.context.pinned, index.digest = pinned, blake2b()
        index.scan_result.samples = source.scan(index)
        source.context.pinned = None
        return pinned, to_fingerprint(index.digest.digest())

    def _complete(self, source: Source[Any], index: IndexBuilder, pinned: Pinned, digest: str) -> None:
        """Record what the scan has found, unless an old sample would get another id, type or label."""
        snapshot, files, found = self.snapshot, self._files, index.scan_result
        types = source.types() | ({"the audio's rate": f"{found.audio_rate} Hz"} if found.audio_rate else {})
        self._check_sampled(pinned)
        if self._settled:
            self._check_types(types)
            classes = snapshot.generations[self._settled - 1].classes
            if (found.classes and found.classes[: len(classes or ())]) != classes:
                raise ConfigError("with these files, its classes would differ. Keep to the old files' folders.")
        counts, old = self._count(source, pinned), files.firsts[self._settled]
        if len(odd := np.flatnonzero(((counts != files.samples) & pinned.is_present)[:old])):
            raise ConfigError(
                f"{printable(files.names[odd[0]])} would have {counts[odd[0]]:,} samples, and had "
                f"{files.samples[odd[0]]:,} in the snapshot, so later samples would get other ids. {_NEW_STREAM}"
            )
        files.samples[pinned.is_present] = counts[pinned.is_present]
        snapshot.digest, snapshot.types = digest, types
        for number, generation in enumerate(snapshot.generations):
            if not generation.digest:
                own = slice(*files.firsts[number : number + 2])
                generation.added = pack_files(files.names[own], files.sizes[own].tolist(), files.samples[own].tolist())
                generation.digest, generation.classes = digest, found.classes

    def _check_sampled(self, pinned: Pinned) -> None:
        """Compare the files that were sampled last time, and sample anew."""
        items = dict(zip(np.flatnonzero(pinned.is_present).tolist(), pinned.taken, strict=True))

        def digest(at: int) -> str:
            return to_fingerprint(items[at].head(_SAMPLED_BYTES) + items[at].tail(_SAMPLED_BYTES))

        for at, recorded in self.snapshot.sampled.items():
            if at in items and digest(at) != recorded:
                raise ConfigError(f"{items[at]} has been edited since the snapshot. Restore it. {_AFRESH}")
        live = np.flatnonzero(self._files.is_live).tolist()
        self.snapshot.sampled = {live[at]: digest(live[at]) for at in evenly(len(live), _SAMPLED_FILES)}

    def _check_types(self, types: dict[str, str]) -> None:
        for name in {**self.snapshot.types, **types}:
            if (old := self.snapshot.types.get(name, "missing")) != (new := types.get(name, "missing")):
                raise ConfigError(
                    f"the files do not fit the snapshot's types: with them, {name!r} is {new}, and it was {old}. Save "
                    "new files like the old ones. To drop a file without this, use `exclude`."
                )

    def _count(self, source: Source[Any], pinned: Pinned) -> Any:
        """Return the samples of each file. Where a sample has several files, it counts for the first."""
        files, counts, reached = self._files, np.zeros_like(self._files.samples), 0
        present = np.flatnonzero(pinned.is_present).tolist()
        numbers = {os.path.normpath(pinned.folder.show(files.names[at])): at for at in present}
        for path, count in source.sample_counts():
            at = numbers.get(os.path.normpath(path), -1)
            if at < reached and self.growth.epochs[1:]:
                raise ConfigError(f"its samples do not follow its files, so they would get other ids. {_NEW_STREAM}")
            counts[reached := max(at, reached)] += count
        return counts

    def generations(self, number: int) -> Generations:
        """Return the ids of the generations up to this one."""
        files = self._files
        removed = np.flatnonzero(files.removed_in <= number)
        ends = self._firsts[files.firsts[1 : number + 2]].tolist()
        return Generations(
            ends, joined_ranges(self._firsts[removed], files.samples[removed]), len(self.growth.epochs) == 1
        )

    def classes_added_after(self, number: int) -> list[str]:
        """Return the classes that a draft brings, if this generation was recorded before it."""
        if not (self._is_draft and number < self._settled):
            return []
        recorded, drafted = (self.snapshot.generations[at].classes or [] for at in (self._settled - 1, -1))
        return drafted[len(recorded) :]

    def identify(self, number: int, index: IndexBuilder) -> None:
        """Put a generation into the fingerprint, in place of the source."""
        own = self.snapshot.generations[number]
        index.add_to_fingerprint(ascii((own.digest, own.removed, own.classes, self._drift)))

    def gone_file(self, number: int) -> str | None:
        """Return a file of this generation that is gone."""
        needed = (self._is_gone & (self._files.removed_in > number))[: self._files.firsts[number + 1]]
        return printable(self._files.names[int(needed.argmax())]) if needed.any() else None

    def record(self, key: str, epoch: int, plan: Plan) -> None:
        """Give a definition the fingerprint that it had before the first snapshot, and record what was found for it."""
        known, computed = self.snapshot.definitions.get(key), plan.fingerprint
        plan.fingerprint = known.fingerprint if known and known.computed == computed else computed
        found = Recorded(epoch, computed, plan.fingerprint, plan.samples, plan.members, plan.scan_result.buckets)
        self.snapshot.definitions[key], plan.scan_result.meta["definition"] = found, key

    def recorded(self, key: str, file: str) -> Recorded:
        if key not in self.snapshot.definitions:
            raise ConfigError(
                f"its order in earlier epochs depends on {file}, which is gone, and its keys or its code are not those "
                f"of the snapshot. Restore either. {_AFRESH}"
            )
        return self.snapshot.definitions[key]
