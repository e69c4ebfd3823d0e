"""The list of a stream's bad samples, with its search and its export as a file for `exclude`."""

import asyncio
import itertools
import re
import sys
from collections.abc import AsyncIterator, Sequence
from typing import Any

import msgspec
import numpy as np

from batchwell_service.runtime.console import plain
from batchwell_workers.order.permutation import Ids
from batchwell_workers.protocol.excluded import among
from batchwell_workers.protocol.messages import Wire
from batchwell_workers.protocol.plan import Plan
from batchwell_workers.protocol.spec import MAX_BAD, MAX_BAD_NAMED

FIRST = 1000  # so many keep their traceback, and are listed unless more are asked for

_MAX_MESSAGE, _MAX_LINE, _MAX_COMMENT = 4000, 500, 200
_AT_ONCE = 1000  # samples that are gone through before the event loop gets its turn


class BadSample(msgspec.Struct, gc=False):
    id: int
    file: str | None
    code: str
    message: str
    origin: str | None = None
    exclude: int | str | None = None  # the item of `exclude` that takes out this sample and no other
    left_out: bool = False  # whether a measuring pass has found it, so that it is never served
    excluded: bool = False  # whether the config excludes it, from the start or from some position on

    @property
    def reason(self) -> str:
        """The message's first line, without the part that names the stream and the id."""
        line = self.message.replace(f" ({self.file})", "", 1).partition("\n")[0]
        line = re.sub(r"^stream '[^']*', sample id \d+:? ", "", line)
        is_placed = line.startswith(place := f"({self.file}, ")  # such as "(rows.csv, line 7): "
        return line.removeprefix(place).replace("): ", ": ", 1) if is_placed else line

    def has_all(self, words: Sequence[str]) -> bool:
        text = f"{self.id} {self.origin or ''} {self.file or ''} {self.code} {self.reason}".casefold()
        return all(word in text for word in words)

    def to_json(self) -> dict[str, Any]:
        listed = msgspec.structs.asdict(self) | {"reason": self.reason}
        return {key: value for key, value in listed.items() if key != "origin" or value is not None}


def from_error(error: Wire, plan: Plan, left_out: bool = False) -> BadSample:
    id, file, origin, message = error["id"], error.get("file"), error.get("origin"), error.get("message", "")
    bad = BadSample(id, file, sys.intern(error["code"]), message, origin, left_out=left_out)
    by = plan.excluded_by[plan.origins.index(origin) if origin in plan.origins else 0]
    if bad.code == "read_failed" or bool(origin) != bool(plan.origins):  # the storage has failed, and not the sample
        return bad
    if by == "path" and file:
        if f"sample id {id} ({file})" in message:  # or else the fault lies in another file, as in a mosaic
            bad.exclude = file if _is_plain_line(file) else id
    elif by or left_out:  # a pass over a packed stream names documents, as `exclude` does
        bad.exclude = id
    return bad


def _is_plain_line(path: str) -> bool:
    """Return whether a file for `exclude` would read this line as this path. A backslash may stand for other bytes."""
    is_other_item = path.isdigit() or path.startswith("#")
    return path.isprintable() and path == path.strip() and not is_other_item and "\\" not in path


class BadSamples:
    """Each sample is listed once, and keeps its place in the list."""

    def __init__(self) -> None:
        self.listed: list[BadSample] = []
        self.left_out = self.excluded = 0
        self._exclusions: Sequence[tuple[str | None, Ids]] = ()
        self.excludable: dict[str, int] = {}  # how many can be excluded, by the child of a mix or else under ""
        self._keys: set[tuple[str | None, int, bool]] = set()

    @property
    def failed(self) -> int:
        """How many have failed in a batch. Only these count towards `max_bad` while the stream is served."""
        return len(self.listed) - self.left_out

    def add(self, bad: BadSample) -> bool:
        """Return whether the sample is new."""
        if (key := (bad.origin, bad.id, bad.left_out)) in self._keys or (self.failed > MAX_BAD and not bad.left_out):
            return False
        if len(self.listed) >= MAX_BAD_NAMED:
            bad.file, bad.message, bad.exclude = None, "", None if bad.exclude is None else bad.id
        elif len(self.listed) >= FIRST:
            end = bad.message.find("\n", bad.message.find(bad.file or "") + len(bad.file or ""))
            bad.message = bad.message[: end if end >= 0 else None][: _MAX_LINE + len(bad.file or "")]
        if len(bad.message) > _MAX_MESSAGE:
            bad.message = bad.message[: _MAX_MESSAGE - 1] + "…"
        self._keys.add(key)
        self.listed.append(bad)
        self.left_out += bad.left_out
        if bad.exclude is not None:
            self.excludable[bad.origin or ""] = self.excludable.get(bad.origin or "", 0) + 1
            self._mark_excluded([bad])
        return True

    def set_exclusions(self, exclusions: Sequence[tuple[str | None, Ids]]) -> None:
        """Take the sorted ids that the config excludes, each with its child if the stream is a mix."""
        self._exclusions, self.excluded = exclusions, 0
        for bad in self.listed:
            bad.excluded = False
        self._mark_excluded(self.listed)

    def _mark_excluded(self, samples: Sequence[BadSample]) -> None:
        for origin, ids in self._exclusions:
            own = [bad for bad in samples if bad.origin == origin and bad.exclude is not None and not bad.excluded]
            for bad in itertools.compress(own, among(np.array([bad.id for bad in own], np.int64), ids)):
                bad.excluded = True
                self.excluded += 1

    async def find(self, search: str, origin: str | None) -> Sequence[BadSample]:
        """Return the samples that have every word of `search` in their id, origin, file, code or reason."""
        if not ((words := search.casefold().split()) or origin):
            return self.listed
        found: list[BadSample] = []
        async for part in _in_parts(self.listed):
            found += [bad for bad in part if origin in (None, bad.origin) and (not words or bad.has_all(words))]
        return found


async def _in_parts(samples: Sequence[BadSample]) -> AsyncIterator[Sequence[BadSample]]:
    for start in range(0, len(samples), _AT_ONCE):
        yield samples[start : start + _AT_ONCE]
        await asyncio.sleep(0)


async def exclude_file(samples: Sequence[BadSample]) -> AsyncIterator[bytes]:
    """Yield the parts of a text file that `exclude` accepts. A comment before each item says what is wrong with it."""
    yield b"# Bad samples, for `exclude`. An id holds only while the source has the same files and rows.\n"
    async for part in _in_parts(samples):
        yield "".join(map(_lines, part)).encode()


def _lines(bad: BadSample) -> str:
    about = f"{bad.file}: {bad.reason}" if bad.file and bad.file != bad.exclude else bad.reason
    comment = plain(about).replace("\n", "\\n")[:_MAX_COMMENT]
    if bad.exclude is None:
        return f"# id {bad.id} is not excluded, since that would not remove the cause: {comment}\n"
    return f"# {comment}\n{bad.exclude}\n" if comment else f"{bad.exclude}\n"
