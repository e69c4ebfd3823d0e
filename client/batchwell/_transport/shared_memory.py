"""Reads batches from the shared memory (the arena) of a service on this machine.

The service says where a frame lies in the arena, and the client copies it out. That is one copy, where a socket needs
two. The copied arrays belong to the caller, so keeping them holds none of the service's memory.
"""

import contextlib
import mmap
import os
import sys
from typing import Any

import numpy as np

from batchwell._wire.frame import MAX_GROUP, Array, Frame, read_frame
from batchwell.errors import ProtocolError

TAKEN = '{"taken": true}'


def is_offered(offer: Any, port: int) -> bool:
    return isinstance(offer, dict) and offer.get("port") == port and sys.platform == "linux"


def open_arena(offer: Any, port: int) -> Array | None:
    """Map the offered arena, or return None if it cannot be opened.

    The service must be on the same machine, with the same user and container, and not behind a proxy.
    """
    with contextlib.suppress(OSError, KeyError, TypeError, ValueError):
        path = f"/proc/{int(offer['pid'])}/fd/{int(offer['descriptor'])}"
        link = f"/memfd:batchwell-{offer['name']} (deleted)"
        if is_offered(offer, port) and os.readlink(path) == link:
            with open(path, "rb", 0) as file:
                if os.readlink(f"/proc/self/fd/{file.fileno()}") == link:
                    return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    return None


def copy_out(arena: Array, place: dict[str, Any], limit: int) -> Frame | ProtocolError:
    """Copy a frame, or a group of them, out of the arena.

    A ProtocolError is returned instead of raised. The caller raises it only after the service has confirmed that the
    space was not reused during the copy.
    """
    if isinstance(places := place.get("frames"), list):
        copies = [_copy(arena, each if isinstance(each, dict) else {}, limit) for each in places]
        failure = next((copy for copy in copies if isinstance(copy, ProtocolError)), None)
        return failure or Frame({"type": "group"}, {"frames": copies}, 0)
    return _copy(arena, place, limit)


def _copy(arena: Array, place: dict[str, Any], limit: int) -> Frame | ProtocolError:
    at, size = place.get("offset"), place.get("size")
    if type(at) is not int or type(size) is not int or not 0 <= at <= at + size <= len(arena):
        return ProtocolError(f"a `shared` frame has no place in the arena: {place!r:.200}")
    rest = arena.data[at : at + size]

    def read_into(view: memoryview) -> None:
        nonlocal rest
        part, rest = rest[: len(view)], rest[len(view) :]
        if len(view) < MAX_GROUP:
            view[:] = part
        else:  # NumPy lets go of the GIL, which only pays for a long copy
            np.frombuffer(view, np.uint8)[:] = np.frombuffer(part, np.uint8)

    try:
        return read_frame(read_into, min(size, limit))
    except ProtocolError as error:
        return error
