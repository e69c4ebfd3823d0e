"""Recognises a file that stands in for data that was never downloaded: a pointer, or a server's error page."""

import os
import re
from pathlib import Path

HEAD_SIZE = 1024  # bytes that `describe` needs
MAX_SIZE = 4 << 20  # no pointer or error page is larger, so a larger file need not be read

_ANNEX = "is a git-annex pointer: the data was never downloaded. Run `git annex get` or `datalad get` on it"
_DVC = "is a DVC pointer: the data was never downloaded. Run `dvc pull` in its repository"
_DOWNLOAD = "the data was never downloaded. Download it again from a link to the raw file, logged in if need be"
_PROLOGUE = rb"(<\?xml[^>]*>\s*)?(<!--[^>]*-->\s*)*"
_KINDS = [
    (
        rb"version https://(git-lfs|hawser)\.github\.com/spec/",
        "is a Git LFS pointer: the data was never downloaded. Run `git lfs install` and `git lfs pull` in its clone",
    ),
    # The second form is an annexed link that was checked out where there are no symbolic links.
    (rb"/annex/objects/\S+\s*\Z|(\.\./)*\.git/annex/objects/\S+\s*\Z", _ANNEX),
    (rb"(?s)(?=(.*\n)?outs:\s*\n)(?=.*\n[- ] +(md5|hash|etag): )(outs|md5|deps|frozen|wdir):", _DVC),
    (_PROLOGUE + rb"(?i:<!doctype\s+html|<html[\s>]|<head>)", f"is an HTML page: {_DOWNLOAD}"),
    (_PROLOGUE + rb"<Error[\s>]", f"is a storage server's XML error: {_DOWNLOAD}"),
    (
        rb"(40[0-4]:? [A-Za-z ]{3,30}|Not Found|Entry not found|Repository not found|Invalid username or password\."
        rb"|Access to (dataset|model) \S+ is restricted\..*)\s*\Z",
        f"is a server's error message: {_DOWNLOAD}",
    ),
]
_PATTERNS = [(re.compile(pattern), description) for pattern, description in _KINDS]


def describe(head: bytes) -> str | None:
    """Say what a file is, if it is a placeholder for data.

    Args:
        head: The file's first `HEAD_SIZE` bytes, or all of a shorter file. Any more are ignored.

    Returns:
        A phrase to put after the file's name, without a full stop, such as "is a Git LFS pointer: the data was
        never downloaded. Run ...". None for any other file.
    """
    text = head[:HEAD_SIZE].removeprefix(b"\xef\xbb\xbf").lstrip()
    return next((description for pattern, description in _PATTERNS if pattern.match(text)), None)


def describe_absent(path: str | Path) -> str | None:
    """Say why a local file does not exist, if git-annex or DVC has left something in its place.

    Returns:
        A phrase like those of `describe`, or None.
    """
    if os.path.islink(path) and "annex/objects/" in os.readlink(path):
        return _ANNEX
    if os.path.isfile(f"{path}.dvc"):
        return f"is missing, and {os.path.basename(path)}.dvc {_DVC}"
    return None
