"""Finds and creates the runs in a folder, which several services may share."""

import contextlib
import fcntl
import hashlib
import json
import logging
import os
import re
import threading
import time
from pathlib import Path

from batchwell._wire.points import check_run_name
from batchwell.errors import RequestError, suggest
from batchwell_service.runs.run_files import VERSION, Run, cannot_write

log = logging.getLogger("batchwell")

MAX_RUNS = 10_000


class Runs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._runs: dict[str, Run] = {}
        self._seen: set[str] = set()  # folders already examined, including those that could not be read
        self._lock = threading.RLock()
        self.reloaded: float | None = None  # the time of the service's latest reload

    def note_reload(self) -> None:
        """Record that the service has reloaded its config. Each run stores that with its next points."""
        self.reloaded = time.time()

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
                raise cannot_write(self._folder, error) from None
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
