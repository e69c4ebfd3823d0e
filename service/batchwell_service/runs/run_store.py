"""Stores what trainers report, in plain files. The methods block, and any thread may call them.

A run's folder holds `metrics.jsonl`, `pictures/` and `run.json`. `run.json` has the format's version, the run's name,
and the loaders that the run's steps belong to. It also has the latest values up to some byte of the log, so that
start-up reads only the rest of the log.

Several services may share the folder. A service locks a run's log to write to it, and locks `.lock` to add a run.
"""

import contextlib
import fcntl
import hashlib
import io
import json
import logging
import os
import re
import struct
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from batchwell._wire.points import MAX_METRICS, Point, check_point, check_run_name, to_line
from batchwell.errors import ConfigError, RequestError, ServiceError, suggest
from batchwell_service.runtime.whole_files import write_whole
from batchwell_workers.storage.text import decode_text

log = logging.getLogger("batchwell")

VERSION = 1
MAX_RUNS = 10_000
MAX_LOG = 1 << 30
MAX_PICTURES = 10_000
MAX_PICTURE_BYTES = 1 << 30  # of one run
MAX_SIDE = 32_768
MAX_SERIES = 1000
_UNSUMMED = 256 << 10  # bytes that the log may grow before the summary in run.json is saved again
_PNG = struct.Struct(">16sII")
_PICTURE = re.compile(r"(step|epoch)-(\d{1,16})\.png")


def parse_lines(body: bytes) -> list[Point]:
    found = []
    try:
        text = decode_text(body)
    except UnicodeDecodeError as error:
        number = body.count(b"\n", 0, error.start) + 1
        raise RequestError(f"line {number}: it is not UTF-8. Nothing of this request was stored.") from None
    for number, line in enumerate(re.split(r"\r*\n|\r", text), 1):
        try:
            found += [check_point(json.loads(line))] if line.strip() else []
        except (ValueError, RecursionError) as error:
            reason = error if isinstance(error, ConfigError) else f"{line!r:.80} is not one JSON object."
            raise RequestError(f"line {number}: {reason} Nothing of this request was stored.") from None
    if not found:
        raise RequestError('the request is empty. Send lines such as {"metric": "loss", "value": 0.5, "step": 1}.')
    return found


def check_picture(png: bytes) -> None:
    start, *sides = _PNG.unpack(png[: _PNG.size].ljust(_PNG.size))
    if start != b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" or not png.endswith(b"IEND\xaeB`\x82") or max(sides) > MAX_SIDE:
        raise RequestError(f"a picture must be a whole PNG of at most {MAX_SIDE} pixels a side.")


def _cannot_write(folder: Path, error: OSError) -> ServiceError:
    return ServiceError(f"cannot write to {folder}: {error.strerror}. Check server.runs.")


class Run:
    """One run's files.

    Readers use `latest`, `pictures` and `series` without the lock, so these are replaced and never mutated.
    """

    def __init__(self, name: str, folder: Path, saved: dict[str, Any]) -> None:
        self.name, self.folder, self.log = name, folder, folder / "metrics.jsonl"
        self.latest: dict[str, Point] = {point["metric"]: check_point(point) for point in saved.get("latest", [])}
        self.series: list[dict[str, Any]] = saved.get("series", [])
        self.size = self._summed = int(saved.get("bytes", 0))
        self.points, self.updated = int(saved.get("points", 0)), 0.0
        self.pictures: dict[str, int] = {}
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
            for name, is_used in ((self.log.name, self.size), ("run.json", self.series), ("pictures", True)):
                with contextlib.suppress(FileNotFoundError):
                    self.updated = max(self.updated, (self.folder / name).stat().st_mtime if is_used else 0)

    def refresh_details(self) -> None:
        """Read the run's pictures and series again, since another service may have added some."""
        with self._lock, contextlib.suppress(OSError):
            self.pictures, self.series = self._saved_pictures(), self._saved_series()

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

    def append(self, points: list[Point]) -> None:
        data = "".join(map(to_line, points)).encode()
        with self._writing() as file:
            latest = self.latest | {point["metric"]: point for point in points}
            if len(latest) > MAX_METRICS:
                raise self._full(f"{MAX_METRICS} different metrics")
            if self.size + len(data) > MAX_LOG:
                raise self._full(f"{MAX_LOG >> 20} MiB of points")
            try:
                rest = memoryview(data)
                while rest:
                    rest = rest[file.write(rest) :]
                os.fsync(file.fileno())
            except OSError:
                file.truncate(self.size)
                raise
            self.latest, self.size, self.points = latest, self.size + len(data), self.points + len(points)
            if self.size - self._summed > _UNSUMMED:
                with contextlib.suppress(OSError):  # the summary only speeds up the next start
                    self._save(self._saved_series())

    def add_picture(self, kind: str, number: int, png: bytes) -> str:
        """Store a picture that has passed `check_picture`, and return its file name."""
        with self._writing():
            pictures = self._saved_pictures() | {(name := f"{kind}-{number}.png"): len(png)}
            if len(pictures) > MAX_PICTURES or sum(pictures.values()) > MAX_PICTURE_BYTES:
                raise self._full(f"{MAX_PICTURES} pictures, of {MAX_PICTURE_BYTES >> 20} MiB in all")
            (self.folder / "pictures").mkdir(exist_ok=True)
            write_whole(self.folder / "pictures" / name, png)
            self.pictures = pictures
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
        places = (match.groups() for match in map(_PICTURE.fullmatch, self.pictures) if match)
        pictures = [
            {"file": (file := f"{kind}-{n}.png"), "bytes": self.pictures.get(file), kind: int(n)}
            for kind, n in sorted(places, key=lambda p: int(p[1]))
        ]
        return self.headline() | {"pictures": pictures, "series": self.series}

    def headline(self) -> dict[str, Any]:
        about = {"name": self.name, "points": self.points, "bytes": self.size, "updated": round(self.updated, 3)}
        return about | {"latest": list(self.latest.values())}

    def _saved_pictures(self) -> dict[str, int]:
        files = (path for path in self.folder.glob("pictures/*.png") if _PICTURE.fullmatch(path.name))
        return {path.name: path.stat().st_size for path in files}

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
                raise _cannot_write(self.folder, error) from None
            self.updated = time.time()

    def _full(self, limit: str) -> RequestError:
        return RequestError(f"run {self.name!r} may hold {limit}. Report less often, or start another run.", "run_full")


class Runs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._runs: dict[str, Run] = {}
        self._seen: set[str] = set()  # folders already examined, including those that could not be read
        self._lock = threading.RLock()

    def read(self) -> None:
        """Read the runs and points that were added to the folder since the last call."""
        self._discover()
        for run in list(self._runs.values()):
            with contextlib.suppress(OSError):  # a run that cannot be read stays as it was last seen
                run.refresh_points()

    def _discover(self) -> None:
        with self._lock:
            for entry in sorted(self._entries() - self._seen):
                if os.path.exists((folder := self._folder / entry) / "run.json"):
                    self._seen.add(entry)
                    try:
                        self._load(folder)
                    except (OSError, ValueError, KeyError, TypeError) as error:
                        log.warning("the run in %s is left as it is, and not served: %r", folder, error)

    def _load(self, folder: Path) -> None:
        saved = json.loads((folder / "run.json").read_bytes())
        if saved["version"] != VERSION:
            raise ValueError(f"its version is {saved['version']!r}, so it needs a newer batchwell")
        name = check_run_name(saved["name"])
        if name in self._runs:  # a copy, or two services of release 0.1.0 created the run at the same moment
            if folder.name in self._runs:
                raise ValueError(f"another run is named {name!r}. Rename this folder")
            log.warning("two folders hold the run %r, so the one in %s is served as %r.", name, folder, folder.name)
            name = check_run_name(folder.name)
        run = Run(name, folder, saved)
        run.refresh_points()
        self._runs[name] = run

    def _entries(self) -> set[str]:
        try:
            return set(os.listdir(self._folder))
        except OSError:  # the folder is created on first use
            return set()

    def recent(self) -> list[Run]:
        """Return the runs as of the last `read`, the most recently updated first. This does not block."""
        return sorted((run for run in list(self._runs.values()) if run.updated), key=lambda run: -run.updated)

    def __getitem__(self, name: str) -> Run:
        """Return the named run, with all the points that its log holds now."""
        if name not in self._runs:
            self._discover()
        if run := self._runs.get(name):
            with contextlib.suppress(OSError):
                run.refresh_points()
        if not (run and run.updated):
            hint = suggest(name, [run.name for run in self.recent()[:100]])
            raise RequestError(f"there is no run {name!r:.140}. {hint}", "not_found")
        return run

    def open(self, name: str) -> Run:
        """Return the named run, and create it if no service has done so yet."""
        if name not in self._runs:
            try:
                self._folder.mkdir(parents=True, exist_ok=True)
                with self._lock, open(self._folder / ".lock", "ab") as file:
                    fcntl.flock(file, fcntl.LOCK_EX)  # stops two services from each creating a folder for the run
                    self._discover()
                    if name not in self._runs:
                        self._create(name)
            except OSError as error:
                raise _cannot_write(self._folder, error) from None
        return self._runs[name]

    def _create(self, name: str) -> None:
        if len(self._runs) >= MAX_RUNS:
            raise RequestError(f"there are {MAX_RUNS} runs, the limit. Move some out of their folder.", "run_full")
        # Append a hash if some file system would reject the name, or confuse it with another.
        plain = re.sub(r"[^\w.=+,@-]", "_", name)[:50]
        if plain != name or plain.casefold() in {entry.casefold() for entry in self._entries() | self._seen}:
            plain += "-" + hashlib.blake2b(name.encode(), digest_size=8).hexdigest()
        run = Run(name, self._folder / plain, {})
        run.create()
        self._runs[name] = run
        self._seen.add(plain)
