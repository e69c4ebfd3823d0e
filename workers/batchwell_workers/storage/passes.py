"""Runs a pass over a source's files: finds the results that are stored, and has the workers make the rest."""

import math
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b
from pathlib import Path
from typing import NamedTuple

import numpy as np

from batchwell.errors import from_wire
from batchwell_workers.order.rng import name_key
from batchwell_workers.protocol.jobs import Job, Pass
from batchwell_workers.storage import results
from batchwell_workers.storage.cache_folder import NoRoom, OverBudget
from batchwell_workers.storage.folders import Item
from batchwell_workers.storage.index import IndexBuilder
from batchwell_workers.storage.results import JOB_PIECE, Entry

# A pass is cut into about this many jobs, unless they would be outside the bounds below.
_JOBS = 256
_JOB_BYTES = (1 << 20, 16 << 20)
_JOB_SAMPLES = (64, 1 << 16)
_UNKNOWN_SAMPLE_SIZE = 128  # a sample of unknown size counts as this many bytes of the smallest job


class SourceFile(NamedTuple):
    """A run of consecutive samples that depend on one file, or on one set of files."""

    key: bytes  # 16 bytes that change whenever the samples may have changed
    samples: int
    size: int  # in bytes, as an estimate of the work. 0 if it is unknown
    seed: int = 0  # keys any random numbers that the pass draws for these samples; the same on every machine
    path: str = ""  # of the first file

    @classmethod
    def of(cls, items: Sequence[Item], samples: int, *facts: object) -> "SourceFile":
        """Describe the samples of these files. `facts` is anything else that they depend on, such as a label."""
        identity = [(*_place(item), item.folder.origin(item)) for item in items]
        name, size = os.path.basename(items[0].plain_name), sum(i.stamp.size for i in items)
        path = items[0].folder.show(items[0].name)
        return cls(key_of(identity, facts), samples, size, name_key(ascii((name, size))), path)


def _place(item: Item) -> tuple[str, str, str]:
    """Identify a file without the folders in its name, which depend on the other files that the source has."""
    place, name = item.folder.identity(item)
    path, _, query = name.partition("?")
    return place, os.path.basename(path), query


def key_of(*facts: object) -> bytes:
    return blake2b(ascii(facts).encode(), digest_size=16).digest()


class Run(NamedTuple):
    """Consecutive samples whose results are consecutive in one entry."""

    entry: int
    position: int  # of the first, among the entry's samples
    samples: int


class Stored(NamedTuple):
    """The results of a pass. The runs cover all samples, in order."""

    entries: list[Entry]
    summaries: list[bytes]
    runs: list[Run]


class _Gap(NamedTuple):
    file: int
    start: int
    stop: int


def run_pass(
    index: IndexBuilder,
    kind: str,
    what: str,
    folder: Path,
    files: Sequence[SourceFile],
    budget: int = sys.maxsize,
    verified: int = sys.maxsize,
) -> Stored:
    """Return the results for all samples of `files`, and first make those that `folder` lacks.

    `kind` selects the function that does a job, and `what` names the pass in progress reports. Of the payloads that
    were stored earlier, the first `verified` bytes are read to check them.

    Raises:
        NoRoom: The results exceed `budget` bytes, or cannot be written.
        Error: A job failed.
    """
    known = {entry.file.path: entry for entry in results.entries_in(folder)}
    summaries: dict[bytes, bytes] = {}
    while True:
        entries, runs, gaps = _cover(files, known.values())
        if (size := sum(entry.size for entry in entries)) > budget:
            raise OverBudget(budget, size * sum(file.samples for file in files) // sum(run.samples for run in runs))
        index.hold([entry.path for entry in entries if entry.file.path not in summaries])
        for at, entry in enumerate(entries):
            if entry.file.path not in summaries:
                index.progress(f"checking the cache for {what}", at, len(entries))
                verified -= entry.size
                if (summary := entry.verified_summary(checks_payload=verified >= 0)) is None:
                    del known[entry.file.path]
                else:
                    summaries[entry.file.path] = summary
        if any(entry.file.path not in known for entry in entries):
            continue
        if not gaps:
            return Stored(entries, [summaries[entry.file.path] for entry in entries], runs)
        jobs = list(_divide(files, gaps, folder))
        _run(index, Pass(kind, what, jobs, budget - size), size)
        for job in jobs:
            if (fresh := Entry.open(Path(os.fsdecode(job.entry)))) is None:
                raise NoRoom(f"{os.fsdecode(job.entry)} was removed right after it was written")
            known[job.entry], verified = fresh, verified - fresh.size
            if (summary := fresh.verified_summary(checks_payload=False)) is not None:
                summaries[job.entry] = summary


def _run(index: IndexBuilder, todo: Pass, stored: int) -> None:
    index.hold([Path(os.fsdecode(job.entry)) for job in todo.jobs])
    result = index.run_pass(todo)
    if result.error:
        raise from_wire(result.error)
    if result.no_room:
        raise NoRoom(result.no_room)
    if result.size > todo.budget:
        raise OverBudget(stored + todo.budget, stored + result.size)


def _cover(files: Sequence[SourceFile], known: Iterable[Entry]) -> tuple[list[Entry], list[Run], list[_Gap]]:
    """Match the files with the stored pieces. Return the entries that are used, their runs, and what is missing."""
    candidates = list(known)
    pieces = defaultdict[bytes, list[tuple[int, int, int, int]]](list)
    for number, entry in enumerate(candidates):
        position = 0
        for key, start, count in entry.pieces.tolist():
            pieces[key].append((start, start + count, number, position))
            position += count
    used: dict[int, int] = {}
    runs: list[Run] = []
    gaps = []
    for at, file in enumerate(files):
        reached = 0
        for start, stop, number, position in sorted(pieces.get(file.key.rstrip(b"\0"), ())):  # as NumPy gives a key
            if (stop := min(stop, file.samples)) <= max(reached, start):
                continue
            if start > reached:
                gaps.append(_Gap(at, reached, start))
                reached = start
            run = Run(used.setdefault(number, len(used)), position + reached - start, stop - reached)
            if runs and (runs[-1].entry, runs[-1].position + runs[-1].samples) == run[:2]:
                runs[-1] = runs[-1]._replace(samples=runs[-1].samples + run.samples)
            else:
                runs.append(run)
            reached = stop
        if reached < file.samples:
            gaps.append(_Gap(at, reached, file.samples))
    return [candidates[number] for number in used], runs, gaps


def _divide(files: Sequence[SourceFile], gaps: list[_Gap], folder: Path) -> Iterator[Job]:
    """Cut the missing samples into jobs.

    The cuts depend only on the files, and not on the workers or on what is missing. So services that share the folder
    arrive at the same jobs, and share them.
    """
    samples = np.array([file.samples for file in files], np.int64)
    sizes = np.array([file.size for file in files], np.float64)
    most_bytes, most_samples = np.clip(sizes.sum() / _JOBS, *_JOB_BYTES), np.clip(samples.sum() / _JOBS, *_JOB_SAMPLES)
    shares = np.where(sizes > 0, sizes / np.maximum(samples, 1) / most_bytes, _UNKNOWN_SAMPLE_SIZE / _JOB_BYTES[0])
    shares = np.maximum(shares, 1 / most_samples)  # how much of a job each sample of a file is
    befores, first_ids = np.cumsum(shares * samples) - shares * samples, np.cumsum(samples) - samples
    pieces = defaultdict[int, list[tuple[bytes, int, int, int, int, int]]](list)
    for at, start, stop in gaps:
        file, before, share, first_id = files[at], float(befores[at]), float(shares[at]), int(first_ids[at])
        while start < stop:
            number = int(before + start * share + 1e-9)
            end = min(stop, max(start + 1, math.ceil((number + 1 - before) / share - 1e-9)))
            pieces[number].append((file.key, start, end - start, at, first_id + start, file.seed))
            start = end
    for own in pieces.values():
        array = np.array(own, JOB_PIECE)
        name = key_of([piece[:3] for piece in own]).hex()
        yield Job(os.fsencode(folder / name), array.tobytes(), float((array["count"] * shares[array["file"]]).sum()))
