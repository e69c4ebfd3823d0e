"""Writing a file so that a reader, or a crash, finds either the old one or all of the new one."""

import os
from collections.abc import Callable
from pathlib import Path


def write_whole(path: Path, data: bytes, check: Callable[[], None] = lambda: None) -> None:
    """`check` is called at the last moment before the file is replaced, and may raise to prevent that."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(draft, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        check()
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)
