"""Live objects on their way from `local()` to its own workers, in a file that has no name.

Layout: the offset of a table, the parts, then that table of their spans. Arrays are stored apart from the
pickle, so that all workers map one copy of it.
"""

import contextlib
import inspect
import mmap
import os
import pickle
import sys
import tempfile
from collections.abc import Mapping
from typing import IO, Any

from batchwell.errors import ConfigError
from batchwell.frame import align

MODULE = "<local>"  # `call = "<local>:NAME"` names an object of the parcel


def pack(objects: Mapping[str, Any]) -> IO[bytes]:
    import cloudpickle

    buffers: list[pickle.PickleBuffer] = []
    try:
        payload = cloudpickle.dumps(dict(objects), protocol=5, buffer_callback=buffers.append)
    except Exception as error:
        culprit = _culprit(dict(objects), "", cloudpickle.dumps, set())
        raise ConfigError(
            f"{culprit} cannot be sent to the workers: {error}. "
            "Make it on first use, inside __getitem__, instead of holding it beforehand."
        ) from None
    search_path = pickle.dumps([os.path.abspath(entry) for entry in sys.path])
    file = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
    spans, at = [], align(8)
    for part in (search_path, payload, *(buffer.raw() for buffer in buffers)):
        file.seek(at)
        spans.append((at, at + file.write(part)))
        at = align(spans[-1][1])
    file.seek(at)
    file.write(pickle.dumps(spans))
    file.seek(0)
    file.write(at.to_bytes(8, "little"))
    file.flush()
    return file


def unpack(descriptor: int) -> dict[str, Any]:
    data = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    spans = pickle.loads(data[int.from_bytes(data[:8], "little") :])
    search_path, payload, *buffers = (data[start:end] for start, end in spans)
    theirs = pickle.loads(search_path)
    sys.path[:] = theirs + [entry for entry in sys.path if entry not in theirs]
    objects: dict[str, Any] = pickle.loads(payload, buffers=buffers)
    return objects


def _culprit(value: Any, path: str, dumps: Any, seen: set[int]) -> str:
    """The path of the innermost part of `value` that does not pickle."""
    seen.add(id(value))
    for step, part in _parts(value) if len(seen) < 32 else []:
        if id(part) not in seen:
            try:
                dumps(part)
            except Exception:
                return _culprit(part, path + step if path else step.strip("[']"), dumps, seen)
    return f"{path} (a {type(value).__name__})"


def _parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, dict):
        return [(f"[{key!r}]", part) for key, part in value.items()]
    if isinstance(value, list | tuple):
        return [(f"[{at}]", part) for at, part in enumerate(value)]
    if inspect.isfunction(value):
        with contextlib.suppress(ValueError):  # a closure's cell that is still empty
            used = inspect.getclosurevars(value)
            return [(f" -> {name}", part) for name, part in {**used.globals, **used.nonlocals}.items()]
    members = {**vars(type(value)), **getattr(value, "__dict__", {})}
    own = getattr(value, "__dict__", {})
    return [(f".{name}", part) for name, part in members.items() if name in own or inspect.isfunction(part)]
