"""The start of a worker program. A launcher imports libraries once, forks the workers that share them, and exits."""

import contextlib
import gc
import importlib
import os
import sys
from pathlib import Path

import msgspec

from batchwell_workers.protocol.launch import Launch
from batchwell_workers.runtime import parent_watch, status
from batchwell_workers.usercode import code_snapshot
from batchwell_workers.usercode.preload import libraries_used


def become_worker() -> Launch:
    """Return in each worker's process, with a Launch that holds that worker alone."""
    launch = msgspec.json.decode(sys.argv.pop(), type=Launch)  # user code may parse the remaining arguments
    if launch.report is None:
        return launch
    may_share = _import_libraries(launch)
    gc.freeze()  # a collection would write to every object, and so copy the pages that the workers share
    inherited = {launch.report}.union(*(descriptors.open for descriptors in launch.workers.values()))
    for number, own in launch.workers.items():
        if pid := os.fork():
            parent_watch.arm(own.parent_watch, pid)  # the worker may be stopped before it arms this itself
            os.write(launch.report, b"%d\n" % pid)
            continue
        os.setsid()
        for descriptor in inherited - own.open:
            os.close(descriptor)
        alone = Launch({number: own}, launch.pool_size)
        if not may_share:
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:-1], msgspec.json.encode(alone).decode()])
        return alone
    os._exit(0)


def _import_libraries(launch: Launch) -> bool:
    """Import what the workers will need, and return whether they can safely be forked from the result.

    A thread does not survive a fork, and an open file or device, such as a GPU, would be shared by all workers.
    """
    first = next(iter(launch.workers.values()))
    parent_watch.hold(first.parent_watch)
    with contextlib.closing(status.Status(os.dup(first.status))) as page:
        page.own()
        files = os.listdir("/proc/self/fd")
        try:
            for name in libraries_used(Path.cwd(), launch.calls, first.pickled_objects):
                with status.running(f"importing {name}"):
                    importlib.import_module(name)
        except (Exception, SystemExit):  # a fresh worker reports it, if the user's code does need that library
            return False
        code_snapshot.sources.clear()
        return len(os.listdir("/proc/self/task")) == 1 and set(os.listdir("/proc/self/fd")) <= set(files)
