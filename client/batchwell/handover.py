"""Batches from a service on this machine: it says where a frame lies in its arena, and this copies it out.

One copy replaces a socket's two. It makes the arrays the caller's own: keeping them holds nothing of the service.
"""

import contextlib
import os
import sys
from typing import Any

from batchwell.errors import ProtocolError
from batchwell.frame import Frame, read_frame

TAKEN = '{"taken": true}'


def is_offered(offer: Any, port: int) -> bool:
    return isinstance(offer, dict) and offer.get("port") == port and sys.platform == "linux"


def open_arena(offer: Any, port: int) -> int | None:
    """None unless it is really here: the same machine, user and container, and not behind a proxy."""
    with contextlib.suppress(OSError, KeyError, TypeError, ValueError):
        path, link = (
            f"/proc/{int(offer['pid'])}/fd/{int(offer['descriptor'])}",
            f"/memfd:batchwell-{offer['name']} (deleted)",
        )
        if is_offered(offer, port) and os.readlink(path) == link:
            descriptor = os.open(path, os.O_RDONLY)
            if os.readlink(f"/proc/self/fd/{descriptor}") == link:
                return descriptor
            os.close(descriptor)
    return None


def copy_out(arena: int, place: dict[str, Any], limit: int) -> Frame | ProtocolError:
    """The error is for the caller to raise, once it knows that the space was not given to another meanwhile."""
    at, size = place.get("offset"), place.get("size")
    if type(at) is not int or type(size) is not int or not 0 <= at < 2**62:
        return ProtocolError(f"a `shared` frame has no place: {place!r:.200}")
    offset = at

    def read_into(view: memoryview) -> None:
        nonlocal offset
        while view:
            if not (count := os.preadv(arena, [view], offset)):
                raise ProtocolError("a `shared` frame lies past the arena's end.")
            view, offset = view[count:], offset + count

    try:
        return read_frame(read_into, min(size, limit))
    except ProtocolError as error:
        return error
