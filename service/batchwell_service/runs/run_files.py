"""Stores what trainers report, in plain files. The methods block, and any thread may call them.

A run's folder holds `metrics.jsonl`, `pictures/` and `run.json`. `run.json` has the format's version, the run's name,
and the loaders that the run's steps belong to. It also has the latest values up to some byte of the log, so that
start-up reads only the rest of the log.

`entries.jsonl` adds what a line of `metrics.jsonl` cannot say: values that are not finite, batches, restarts and
reloads. Each entry names the bytes of `metrics.jsonl` that it stands for. A folder is whole without this file.

Several services may share the folder. A service locks a run's log to write to it, and locks `.lock` to add a run.
"""

import contextlib
import fcntl
import io
import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from batchwell._wire.points import MAX_METRICS, Point, check_point, to_line
from batchwell.errors import RequestError, ServiceError
from batchwell_service.runs.formats import Entry, encode_entry
from batchwell_service.runs.pictures import Picture, is_restart, read_pictures, restart_at
from batchwell_service.runtime.whole_files import write_whole

VERSION = 1
MAX_LOG = 1 << 30
MAX_ENTRY_LOG = 4 << 30  # an entry is up to four times as long as its point
MAX_PICTURES = 10_000
MAX_PICTURE_BYTES = 1 << 30  # of one run
MAX_SERIES = 1000
_UNSUMMED = 256 << 10  # bytes that the log may grow before the summary in run.json is saved again


def cannot_write(folder: Path, error: OSError) -> ServiceError:
    return ServiceError(f"cannot write to {folder}: {error.strerror}. Check server.runs.")


def _write_durably(file: io.FileIO, data: bytes | bytearray) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[file.write(rest) :]
    os.fsync(file.fileno())


class Run:
    """One run's files.

    Readers use `latest`, `pictures` and `series` without the lock, so these are replaced and never mutated.
    """

    def __init__(self, name: str, folder: Path, saved: dict[str, Any]) -> None:
        self.name, self.folder, self.log = name, folder, folder / "metrics.jsonl"
        self.entry_log, self.picture_folder = folder / "entries.jsonl", folder / "pictures"
        self.latest: dict[str, Point] = {point["metric"]: check_point(point) for point in saved.get("latest", [])}
        self.series: list[dict[str, Any]] = saved.get("series", [])
        self.size = self._summed = int(saved.get("bytes", 0))
        self.points, self.updated = int(saved.get("points", 0)), 0.0
        self.pictures: dict[str, Picture] = {}
        self._noted_reload: float | None = None
        self._lock = threading.Lock()

    def create(self) -> None:
        """Create the run's folder. The run is not served until it holds something."""
        with self._writing():
            pass
        self.updated = 0.0

    def refresh_points(self) -> None:
        """Read the points that were added to the log since the last call, perhaps by another service."""
        with self._lock:
            try:
                with open(self.log, "rb") as file:
                    if file.seek(0, os.SEEK_END) != self.size:
                        with contextlib.suppress(OSError):  # if locking is unsupported, no service can write either
                            fcntl.flock(file, fcntl.LOCK_SH)  # a writer undoes a failed write under this lock
                        self._catch_up()
            except FileNotFoundError:
                self._catch_up()
            used = {self.log.name: self.size, self.entry_log.name: True, "run.json": self.series, "pictures": True}
            for name, is_used in used.items():
                with contextlib.suppress(FileNotFoundError):
                    self.updated = max(self.updated, (self.folder / name).stat().st_mtime if is_used else 0)

    def refresh_details(self) -> None:
        """Read the run's pictures and series again, since another service may have added some."""
        with self._lock, contextlib.suppress(OSError):
            self.pictures, self.series = read_pictures(self.picture_folder), self._saved_series()

    def refresh_series(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            self.series = self._saved_series()

    def sizes(self) -> tuple[int, int]:
        """Return the bytes of the log and of the entries, at a moment when no request is half written."""
        with self._lock, contextlib.suppress(FileNotFoundError), open(self.log, "rb") as file:
            with contextlib.suppress(OSError):
                fcntl.flock(file, fcntl.LOCK_SH)
            return file.seek(0, os.SEEK_END), self.entry_log.stat().st_size if self.entry_log.exists() else 0
        return 0, 0

    def _catch_up(self) -> None:
        """Read the log's new lines.

        An incomplete last line is skipped: its writer was killed before acknowledging it.
        """
        if (self.log.stat().st_size if self.log.exists() else 0) < self.size:  # someone has shortened it
            self.latest, self.size, self.points, self._summed = {}, 0, 0, 0
        latest = dict(self.latest)
        with contextlib.suppress(FileNotFoundError), open(self.log, "rb") as file:
            file.seek(self.size)
            while (line := file.readline()).endswith(b"\n"):
                self.size, self.points = self.size + len(line), self.points + 1
                with contextlib.suppress(ValueError):
                    point = check_point(json.loads(line))
                    latest[point["metric"]] = point
        self.latest = latest

    def append(self, points: Sequence[Point] = (), entries: Sequence[Entry] = (), reload: float | None = None) -> None:
        """Store plain points, and then entries. `reload` is the time of the service's latest reload."""
        data = bytearray("".join(map(to_line, points)).encode())
        points, notes = list(points), []
        for entry in entries:
            points += (finite := entry.points())
            start = len(data)
            data += "".join(map(to_line, finite)).encode()
            notes.append((entry, start, len(data)))
        with self._writing() as file:
            if reload and reload != self._noted_reload and self.updated:
                notes.insert(0, (Entry(reload=reload), 0, 0))
            noted = b"".join(encode_entry(entry, self.size + start, self.size + end) for entry, start, end in notes)
            latest = self.latest | {point["metric"]: point for point in points}
            if len(latest) > MAX_METRICS:
                raise self._full(f"{MAX_METRICS} different metrics")
            if self.size + len(data) > MAX_LOG:
                raise self._full(f"{MAX_LOG >> 20} MiB of points")
            try:
                _write_durably(file, data)
                if noted:  # second, so that no entry ever stands for bytes that were not written
                    self._append_entries(noted)
            except (OSError, RequestError):
                file.truncate(self.size)
                raise
            self._noted_reload = reload
            self.latest, self.size, self.points = latest, self.size + len(data), self.points + len(points)
            if self.size - self._summed > _UNSUMMED:
                with contextlib.suppress(OSError):  # the summary only speeds up the next start
                    self._save(self._saved_series())

    def _append_entries(self, lines: bytes) -> None:
        with open(self.entry_log, "a+b", buffering=0) as file:
            if (size := file.seek(0, os.SEEK_END)) + len(lines) > MAX_ENTRY_LOG:
                raise self._full(f"{MAX_ENTRY_LOG >> 20} MiB of entries")
            is_torn = size and os.pread(file.fileno(), 1, size - 1) != b"\n"  # its writer was killed
            try:
                _write_durably(file, b"\n" + lines if is_torn else lines)
            except OSError:
                file.truncate(size)
                raise

    def add_picture(self, kind: str, number: int, png: bytes, reporter: str = "") -> str:
        """Store a picture that has passed `check_picture`, and return its file name."""
        with self._writing():
            folder, name = self.picture_folder, f"{kind}-{number}.png"
            saved, restarts = read_pictures(folder), is_restart(folder, reporter)
            kept = [each.size for each in saved.values() if restarts or each.file != name]
            if len(kept) >= MAX_PICTURES or sum(kept) + len(png) > MAX_PICTURE_BYTES:
                raise self._full(f"{MAX_PICTURES} pictures, of {MAX_PICTURE_BYTES >> 20} MiB in all")
            folder.mkdir(exist_ok=True)
            if restarts:
                restart_at(folder, saved.values(), kind, number, reporter)
                self.pictures = read_pictures(folder)  # to forget the old names. `refresh_details` finds new ones
            write_whole(folder / name, png)
        return name

    def add_series(self, series: dict[str, Any]) -> None:
        """Record which loader the steps of later points belong to. An empty `series` means no loader."""
        with self._writing():
            self.series = known = self._saved_series()
            if len(known) >= MAX_SERIES - 1:
                series = {}  # at the limit, record no loader, so that later points do not get a wrong one
            if not known or known[-1]["loader"] != series:
                self._save([*known, {"from_byte": self.size, "loader": series}])

    def describe(self) -> dict[str, Any]:
        pictures = sorted(self.pictures.values())
        return self.headline() | {
            "pictures": [each.to_json() for each in pictures if not each.restart],
            "earlier_pictures": [each.to_json() for each in pictures if each.restart],
            "series": self.series,
        }

    def headline(self) -> dict[str, Any]:
        about = {"name": self.name, "points": self.points, "bytes": self.size, "updated": round(self.updated, 3)}
        return about | {"latest": list(self.latest.values())}

    def _saved_series(self) -> list[dict[str, Any]]:
        """Read the series from `run.json`, to which another service may have added."""
        with contextlib.suppress(ValueError, KeyError, TypeError):
            return list(json.loads((self.folder / "run.json").read_bytes())["series"])
        return self.series

    def _save(self, series: list[dict[str, Any]]) -> None:
        summary = {"bytes": self.size, "points": self.points, "latest": list(self.latest.values())}
        saved = {"version": VERSION, "name": self.name, "series": series, **summary}
        write_whole(self.folder / "run.json", json.dumps(saved).encode())
        self.series, self._summed = series, self.size

    @contextlib.contextmanager
    def _writing(self) -> Iterator[io.FileIO]:
        """Yield the log for appending, after reading its new lines. It is locked against other services."""
        with self._lock:
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                with open(self.log, "ab", buffering=0) as file:
                    fcntl.flock(file, fcntl.LOCK_EX)
                    if file.seek(0, os.SEEK_END) != self.size:
                        self._catch_up()
                        file.truncate(self.size)
                    if not (self.folder / "run.json").exists():
                        self.pictures = {}
                        self._save([])
                    yield file
            except OSError as error:
                raise cannot_write(self.folder, error) from None
            self.updated = time.time()

    def _full(self, limit: str) -> RequestError:
        return RequestError(f"run {self.name!r} may hold {limit}. Report less often, or start another run.", "run_full")
