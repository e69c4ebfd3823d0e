"""A run's `pictures` folder. The functions block, and whoever writes holds the run's lock.

`epoch-3.png` is the latest picture of its epoch. When another reporter takes over at some epoch, the pictures from
there on belong to an earlier attempt. They are renamed, as to `epoch-3.1.png`, where 1 counts such restarts.
The file `reporter` holds the id of whoever sent the last picture.
"""

import contextlib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from batchwell_service.runtime.whole_files import write_whole

_NAME = re.compile(r"(step|epoch)-(\d{1,16})(?:\.([1-9]\d{0,8}))?\.png")


class Picture(NamedTuple):
    restart: int  # the restart that has set it aside, or 0
    number: int
    kind: str
    file: str
    size: int
    time: float

    def to_json(self) -> dict[str, Any]:
        return {"file": self.file, "bytes": self.size, self.kind: self.number, "time": round(self.time, 3)}


def read_pictures(folder: Path) -> dict[str, Picture]:
    found = {}
    for path in folder.glob("*.png"):
        if match := _NAME.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):  # another service is setting it aside
                stat, (kind, number, restart) = path.stat(), match.groups("0")
                found[path.name] = Picture(int(restart), int(number), kind, path.name, stat.st_size, stat.st_mtime)
    return found


def is_restart(folder: Path, reporter: str) -> bool:
    """Return whether another reporter sent the last picture. A client that does not name itself has the id ""."""
    last = folder / "reporter"
    return reporter.encode() != (last.read_bytes() if last.exists() else b"")


def restart_at(folder: Path, pictures: Collection[Picture], kind: str, number: int, reporter: str) -> None:
    """Set aside the pictures from an epoch or a step on, and record that `reporter` has taken over."""
    restart = 1 + max((each.restart for each in pictures), default=0)
    for each in pictures:
        if not each.restart and each.kind == kind and each.number >= number:
            (folder / each.file).rename(folder / f"{kind}-{each.number}.{restart}.png")
    write_whole(folder / "reporter", reporter.encode())
