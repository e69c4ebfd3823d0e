"""`batchwell snapshot`: record which files each stream has, or take in those that were added and removed."""

import os
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import uvloop

from batchwell._wire.address import MAX_POSITION, whole_number
from batchwell._wire.history import show
from batchwell.errors import ConfigError, counted, some, suggest
from batchwell_service import app
from batchwell_service.config.settings import Config, configure, server_flags, within
from batchwell_service.config.target import read_snapshot, read_target
from batchwell_service.runtime.console import Bars, plain
from batchwell_service.runtime.whole_files import write_whole
from batchwell_workers.protocol.plan import Plan
from batchwell_workers.runtime import failures
from batchwell_workers.snapshots import drafting
from batchwell_workers.snapshots.lock_file import (
    StreamSnapshot,
    place_of,
    read_lock,
    unpack_files,
    write_lock,
)
from batchwell_workers.snapshots.matching import check_subsets, have_same_files, share_classes
from batchwell_workers.snapshots.source_scan import DRIFT


def run(arguments: Namespace) -> int:
    path = Path(os.path.abspath(os.path.expanduser(arguments.target)))
    if not (document := read_target(arguments.target)).origin:
        raise ConfigError(f"{arguments.target} is no .toml config. A snapshot lies beside one, so write one first.")
    config = configure(document, server_flags(arguments) | {"cache": "0"})
    epoch = arguments.epoch and whole_number("--epoch", arguments.epoch, 1, MAX_POSITION - 1)
    if arguments.move and not epoch:
        raise ConfigError(f"--move {arguments.move} needs --epoch N, the epoch that the generation moves to.")
    try:
        taking = _Taking(config, epoch, arguments.move)
        data = taking.take(taking.choose(arguments.stream))
    except ConfigError as error:
        raise within(config.origin, error) from None
    if data != config.lock:
        _replace(path, config.lock, data)
    outcome = (
        "is unchanged" if data == config.lock else "is written. A running service takes it with `batchwell reload`"
    )
    print(*map(plain, [*taking.lines, f"{path.with_suffix('.lock')} {outcome}."]), sep="\n")
    return 0


def _replace(config: Path, old: bytes | None, new: bytes) -> None:
    path = config.with_suffix(".lock").resolve()

    def check_unchanged() -> None:
        if read_snapshot(config) != old:
            raise ConfigError(f"{path} was changed meanwhile, so it is left as it is. Run the command again.")

    try:
        write_whole(path, new, check_unchanged)
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}.") from None


class _Taking:
    """Drafts each stream's snapshot from a listing, and has the workers complete the drafts with a scan."""

    def __init__(self, config: Config, epoch: int | None, moved: int | None) -> None:
        self._config, self._epoch, self._old = config, epoch, read_lock(config.lock)
        self._moved = moved  # the epoch of the generation that is to start at `epoch` instead
        self._children = {child for spec in config.streams.values() for child in spec.children}
        self._drafts: dict[str, StreamSnapshot] = {}
        self._intact: list[str] = []  # the streams that can still be scanned as they were before
        self.lines: list[str] = []

    def _sharing(self, name: str) -> list[str]:
        specs = self._config.streams
        return [other for other, spec in specs.items() if have_same_files(spec.source, specs[name].source)]

    def choose(self, name: str | None) -> list[str]:
        specs = self._config.streams
        if name is not None and name not in specs:
            raise ConfigError(f"there is no stream {name!r}. {suggest(name, specs)}")
        if self._epoch and not self._old:
            raise ConfigError("it has no snapshot to add to. Take the first without --epoch, before the files change.")
        if self._epoch and name in self._children:
            raise ConfigError(
                f"{name!r} is a mix's child, which cannot grow. Make new data a new child, in a new phase."
            )
        # Only an addition can be limited to some streams. A stream that is left out of a snapshot may not be served.
        chosen = [each for each in specs if not name or each in self._sharing(name) or each not in self._old]
        names = [each for each in chosen if drafting.can_have_snapshot(specs[each])]
        if not names:
            raise ConfigError("only files can be recorded: not a data set in code, a mix itself, or signed links.")
        last_epochs = {self._old[each].generations[-1].epoch for each in names if each in self._old}
        if self._moved and self._moved not in last_epochs:
            raise ConfigError(
                f"--move {self._moved}: only a stream's last generation can move, and none starts at that epoch. They "
                f"start at: {', '.join(map(str, sorted(last_epochs)))}."
            )
        return names

    def take(self, names: list[str]) -> bytes:
        """Return the new file."""
        for name in sorted(names, key=lambda name: name not in self._old):
            with Bars() as bars:
                listing = drafting.list_files(name, self._config.streams[name], self._config.root, bars.update)
            with failures.at(f"streams.{name}"):
                (self._draft_next if name in self._old else self._draft_first)(name, listing)
        check_subsets(self._config.streams, self._old | self._drafts)
        before = uvloop.run(self._scan(self._intact, self._old))
        after = uvloop.run(self._scan(list(self._drafts), self._old | self._drafts))
        completed = {name: self._completed(plan, before.get(name)) for name, plan in after.items()}
        return write_lock(self._old | completed)

    def _draft_first(self, name: str, listing: drafting.Listing) -> None:
        spec = self._config.streams[name]
        if others := [(self._old | self._drafts)[other] for other in self._sharing(name) if other in self._old]:
            longest = max(others, key=lambda other: len(other.generations))
            if name in self._children and longest.generations[1:]:
                raise ConfigError(
                    "its path has several generations, which a mix's child cannot. Give it its own files."
                )
            self._drafts[name] = drafting.draft_like(spec, listing, longest)
        elif classes := max(self._classes_of_splits(spec.source), key=len, default=None):
            self._drafts[name] = drafting.first_draft(spec, listing, classes)
        else:
            self._drafts[name] = drafting.first_draft(spec, listing)
            self._intact.append(name)

    def _classes_of_splits(self, source: dict[str, Any]) -> Iterator[list[str]]:
        for name, spec in self._config.streams.items():
            if name in self._old and share_classes(source, spec.source):
                yield (self._drafts.get(name) or self._old[name]).generations[-1].classes or []

    def _add_classes_of_splits(self, name: str) -> None:
        """Give a class the number that another split has for it already."""
        draft = self._drafts[name].generations[-1]
        for classes in self._classes_of_splits(self._config.streams[name].source):
            if draft.classes and classes[: len(draft.classes)] == draft.classes:
                draft.classes = classes

    def _draft_next(self, name: str, listing: drafting.Listing) -> None:
        old = self._old[name]
        found = drafting.difference(old, listing)
        if found.returned:
            self.lines.append(
                f"stream {name}: left out {some(found.returned)}: removed earlier. A new name brings it in."
            )
        if self._moved and self._epoch:
            self._draft_moved(name, found, self._epoch)
            return
        if (found.added or found.removed) and (not self._epoch or name in self._children):
            fix = "--epoch N takes them in" if name not in self._children else "A mix's new data must be a new child"
            self.lines.append(f"stream {name}: the snapshot lacks {found}. {fix}.")
            return
        old.place = place_of(self._config.streams[name].source)
        if self._epoch and (found.added or found.removed):
            self._drafts[name] = drafting.next_draft(old, found, self._epoch)
            self.lines.append(f"stream {name}: {found}, from epoch {self._epoch} on")
            self._add_classes_of_splits(name)
        else:
            self._drafts[name] = old
            if self._epoch and (last := old.generations[-1].epoch) not in (0, self._epoch):
                self.lines.append(
                    f"stream {name}: no file is new or gone, so nothing starts at epoch {self._epoch}. Its last "
                    f"generation starts at epoch {last}. To move that one, add --move {last}."
                )
        if found.removed:
            self.lines.append(f"stream {name}: with files gone, an edit to a caption or a label file cannot be noticed")
        else:
            self._intact.append(name)

    def _draft_moved(self, name: str, found: drafting.Difference, epoch: int) -> None:
        if (old := self._old[name]).generations[-1].epoch != self._moved:
            return
        if found.removed:
            raise ConfigError(f"the snapshot lacks {found}. Put the removed files back until the generation has moved.")
        self._drafts[name] = drafting.moved_draft(old, epoch)
        self._intact.append(name)
        self.lines.append(f"stream {name}: its last generation starts at epoch {epoch}, in place of {self._moved}")
        if found.added:
            self.lines.append(f"stream {name}: the snapshot lacks {found}. --epoch N without --move takes them in.")

    async def _scan(self, names: list[str], snapshots: dict[str, StreamSnapshot]) -> dict[str, Plan]:
        streams = {name: self._config.streams[name] for name in names}
        with Bars() as bars:
            config = self._config._replace(streams=streams, graphs={}, lock=write_lock(snapshots))
            async with app.spawned(config, bars) as engine:
                return {plan.name: plan for plan in (await engine.scan(returns_snapshots=True)).plans}

    def _completed(self, plan: Plan, before: Plan | None) -> StreamSnapshot:
        name, snapshot = plan.name, read_lock(plan.snapshot)[plan.name]
        kept_until = min(self._epoch or 0, self._moved or MAX_POSITION)
        if before and name not in self._old:
            for old, new in zip(before.all_definitions, plan.all_definitions, strict=True):
                if old.samples != new.samples:
                    raise ConfigError(f"the files of streams.{name} changed meanwhile. Run the command again.")
                snapshot.definitions[new.scan_result.meta["definition"]].fingerprint = old.fingerprint
        elif before and any(DRIFT in note for note in before.scan_result.notes):
            raise ConfigError(f"streams.{name}: {DRIFT}. Restore them, or delete the .lock file to start afresh.")
        elif before and (start := before.history.first_difference(plan.history)) and start.epoch < kept_until:
            raise ConfigError(
                f"streams.{name}: these files would change its batches from {show(start)} on. Put the new data in a "
                "stream of its own, and mix the two."
            )
        elif name in self._old and not before:
            self._check_first_definition(plan, snapshot)
        files, last = unpack_files(snapshot), plan.history.periods[-1]
        self.lines.append(
            f"stream {name}: {counted(int(files.is_live.sum()), 'file')} in "
            f"{counted(len(snapshot.generations), 'generation')}; its last has {counted(last.samples, plan.unit)}"
        )
        if plan.whole_from:
            self.lines.append(f"stream {name}: batches before epoch {plan.whole_from} need files that are gone")
        return snapshot

    def _check_first_definition(self, plan: Plan, snapshot: StreamSnapshot) -> None:
        """With files gone, the stream cannot be scanned as it was, so compare it with what was recorded."""
        if key := plan.definitions[0].scan_result.meta.get("definition"):
            recorded = self._old[plan.name].definitions.get(key)
            if not recorded or recorded.computed != snapshot.definitions[key].computed:
                raise ConfigError(
                    f"streams.{plan.name}: its earlier batches would change, through these files or through an edit to "
                    "its keys or code. Put the removed files back, and take one step at a time."
                )
