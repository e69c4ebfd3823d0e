"""Collects warnings from code that has no access to the index builder, such as an op.

The warnings are sent with the worker's next batch or error, or with the stream's plan during a scan. The service logs
each warning once.
"""

import contextlib
from collections.abc import Iterable, Iterator

from batchwell.errors import printable

_pending: list[str] = []
_remarks: list[str] | None = None


def add(text: str) -> None:
    if (text := printable(text)) not in _pending:
        _pending.append(text)


def count(remark: str) -> None:
    """Remark on the current sample. The measuring pass counts such samples; at other times, this is a warning."""
    if _remarks is None:
        add(f"{remark} in some samples.")
    elif remark not in _remarks:
        _remarks.append(printable(remark))


@contextlib.contextmanager
def counting() -> Iterator[list[str]]:
    """Collect the calls of `count` in a list, which the caller clears before each sample."""
    global _remarks
    _remarks = []
    try:
        yield _remarks
    finally:
        _remarks = None


def take() -> list[str]:
    taken, _pending[:] = _pending[:], []
    return taken


def discard(texts: Iterable[str]) -> None:
    known = set(texts)
    _pending[:] = [text for text in _pending if text not in known]
