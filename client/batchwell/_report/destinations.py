"""Where one process sends a reporter's output, besides stdout."""

import contextlib
import os
import sys
from typing import Any

from batchwell._report.report_sender import ReportSender
from batchwell._report.tensorboard_events import Events


class Destinations:
    """The sender and the event file that one process has open for a Reporter."""

    def __init__(self, sender: ReportSender | None) -> None:
        self.sender, self.pid, self.opened = sender, os.getpid(), contextlib.ExitStack()
        self.events: Events | None = None
        if sender:
            self.opened.callback(sender.close)

    def flush(self, timeout: float) -> bool:
        """Wait for the sender. A forked child has nothing to wait for: the reports and the thread are its parent's."""
        return not self.sender or self.pid != os.getpid() or self.sender.flush(timeout)

    def close(self) -> None:
        if self.pid == os.getpid():
            with contextlib.suppress(OSError):  # a full disk, which has already caused a warning
                self.opened.close()


def show_inline(png: bytes) -> bool:
    """Display the picture if this process is a notebook's kernel, and return whether it was displayed."""
    ipython: Any = sys.modules.get("IPython")
    if not (ipython and hasattr(ipython.get_ipython(), "kernel")):
        return False
    ipython.display.display(ipython.display.Image(png))
    return True
