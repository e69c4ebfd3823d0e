"""Collects warnings from code that has no access to the index builder, such as an op.

The warnings are sent with the worker's next batch or error, or with the stream's plan during a scan. The service logs
each warning once.
"""

from collections.abc import Iterable

from batchwell.errors import printable

_pending: list[str] = []


def add(text: str) -> None:
    if (text := printable(text)) not in _pending:
        _pending.append(text)


def take() -> list[str]:
    taken, _pending[:] = _pending[:], []
    return taken


def discard(texts: Iterable[str]) -> None:
    known = set(texts)
    _pending[:] = [text for text in _pending if text not in known]
