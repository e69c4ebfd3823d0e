"""Warnings that come up only once user code runs. They go with the next batch, and the service gives each once."""

_pending: list[str] = []


def add(text: str) -> None:
    if text not in _pending:
        _pending.append(text)


def take() -> list[str]:
    taken, _pending[:] = _pending[:], []
    return taken
