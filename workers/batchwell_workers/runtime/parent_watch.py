"""Kills a worker, and every process that its user code started, when the service exits for any reason."""

import fcntl
import os
import select
import signal
import threading


def arm(descriptor: int, group: int) -> bool:
    """Have the kernel kill process group `group` when the pipe's other end closes.

    This works even if a process is stopped or holds the GIL. Return False if the platform does not support it.
    """
    if not hasattr(fcntl, "F_SETSIG"):
        return False
    fcntl.fcntl(descriptor, fcntl.F_SETOWN, -group)
    fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(descriptor, fcntl.F_SETFL, fcntl.fcntl(descriptor, fcntl.F_GETFL) | os.O_ASYNC)
    return True


def hold(descriptor: int) -> None:
    """Arrange for this process group to be killed when the pipe's other end closes. Only the service holds that end."""
    if arm(descriptor, os.getpgrp()):
        poller = select.poll()
        poller.register(descriptor)
        if any(event & select.POLLHUP for _, event in poller.poll(0)):
            _die()
    else:
        threading.Thread(target=_watch, args=(descriptor,), name="batchwell-parent-watch", daemon=True).start()


def _watch(descriptor: int) -> None:
    os.read(descriptor, 1)
    _die()


def _die() -> None:
    os.killpg(0, signal.SIGKILL)
