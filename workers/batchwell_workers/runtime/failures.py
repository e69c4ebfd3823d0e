"""Classifies an exception from reading a sample as a bad sample or a transient failure, and words the error."""

import errno
import re
import socket
import traceback
import urllib.error
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from batchwell._wire.leaves import is_instance
from batchwell.errors import ConfigError, Error, RequestError, SampleError
from batchwell_workers.protocol.timers import timer
from batchwell_workers.protocol.units import show_size

OWN_FOLDER = str(Path(__file__).parents[1])
PAUSES = [timer("read retry", seconds) for seconds in (0.1, 0.5, 2.0)]  # before each retry of a transient failure

_PERMANENT_ERRNOS = {None, errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.EINVAL, errno.ENAMETOOLONG}
_TRANSIENT_TYPES = (ConnectionError, TimeoutError, MemoryError, socket.gaierror)


def is_transient_status(status: int) -> bool:
    return status in (408, 429) or status >= 500


def is_transient(error: BaseException | None) -> bool:
    """Return whether the same sample might succeed later or on another machine.

    Such a sample must not be replaced, because the same batch would then differ between builds.
    """
    for _ in range(16):  # follow the chain of causes, since libraries wrap network errors in their own
        if error is None:
            break
        if isinstance(error, urllib.error.HTTPError):
            return is_transient_status(error.code)
        status = getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(status, int):
            return is_transient_status(status)
        if isinstance(error, _TRANSIENT_TYPES) or is_instance(error, "http.client", "IncompleteRead"):
            return True
        if isinstance(error, urllib.error.URLError) and re.match("timed out|retrieval incomplete", str(error.reason)):
            return True
        if isinstance(error, OSError) and error.errno not in _PERMANENT_ERRNOS:
            return True
        error = error.__cause__ or error.__context__
    return False


def describe_failure(error: BaseException) -> str:
    """Format an exception with its traceback. If user code was involved, leave out batchwell's own frames."""
    summary = traceback.TracebackException.from_exception(error)
    theirs = [frame for frame in summary.stack if not frame.filename.startswith((OWN_FOLDER, "<frozen"))]
    if not theirs and summary.stack and isinstance(error, ValueError | OSError):
        # This is how our readers refuse a bad file. The message says it all, and our frames would not help the user.
        return f"{type(error).__name__}: {error!s:.1000}"
    summary.stack = traceback.StackSummary.from_list(theirs or summary.stack)
    text = "".join(summary.format())
    text = text if len(text) < 20_000 else f"{text[:8000]}\n...\n{text[-8000:]}"
    return f"{type(error).__name__}: {error!s:.1000}\n\nIn the worker:\n{text.rstrip()}"


def name_sample(stream: str, id: int, file: str | None) -> str:
    return f"stream {stream!r}, sample id {id}" + (f" ({file})" if file else "")


def explain(
    error: BaseException,
    stream: str,
    id: int,
    file: str | None,
    stage: str,
    place: str | None = None,
    tries: int = len(PAUSES) + 1,
) -> Error:
    """Convert an exception into an Error that names the stream, the sample and the stage that failed.

    `place` says more exactly than `file` where the sample lies, as with its line.
    """
    sample = name_sample(stream, id, place or file)
    _hide_contextlib(error)
    if isinstance(error, ConfigError):
        return ConfigError(f"{sample}: {stage}: {error}", id=id, file=file)
    if isinstance(error, Error):
        return type(error)(f"{sample}: {error}", error.code, id=id, file=error.file or file)
    if is_transient(error) and tries > 1:
        message = f"{sample}: {stage} failed {tries} times, last with {describe_failure(error)}"
        return SampleError(message, "read_failed", id=id, file=file)
    return SampleError(f"{sample}: {stage} failed with {describe_failure(error)}", id=id, file=file)


def _hide_contextlib(error: BaseException) -> None:
    """Unlink the frames of a `with` on one of our context managers, or they would be shown as the user's code."""
    link = error.__traceback__
    while link and (following := link.tb_next):
        if following.tb_frame.f_globals.get("__name__") == "contextlib":
            link.tb_next = following.tb_next
        else:
            link = following


def too_large(size: int, limit: int) -> RequestError:
    return RequestError(
        f"this batch takes {show_size(size)} or more, and the limit for a frame is {show_size(limit)}, half of its "
        "share of memory. Use a smaller batch_size (with buckets, a smaller budget or fewer rows), or set "
        f'memory = "{-(-size * 2.1 // 2**20):.0f}MiB" or more.',
        "frame_too_large",
    )


@contextmanager
def at(where: str) -> Iterator[None]:
    """Prefix a ConfigError that is raised in the block with `where`, the config key that it is about."""
    try:
        yield
    except ConfigError as error:
        if str(error).startswith(where):
            raise
        raise ConfigError(f"{where}: {error}") from error.__cause__
