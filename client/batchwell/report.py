"""One reporter for every framework: to stdout, to TensorBoard, to pictures, and to the service."""

import contextlib
import json
import logging
import math
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, urlencode

from batchwell._loader.rank import is_first_process
from batchwell._report.report_sender import Report, ReportSender
from batchwell._report.tensorboard_events import Events
from batchwell._transport.endpoint import Endpoint
from batchwell._wire import points
from batchwell._wire.address import whole_number
from batchwell.errors import ConfigError
from batchwell.loader import AsyncLoader, Loader

log = logging.getLogger("batchwell")

MAX_IMAGES = 32
_MOST_EXCEPTED = 16


class Reporter:
    """Reports one run. `service` is a loader or a URL. In a job of several ranks, only the first one reports.

    Nothing that goes wrong with a value, a disk or the service stops training: it is a warning, given once.
    """

    def __init__(
        self,
        run: str | None = None,
        service: Loader | AsyncLoader | str | None = None,
        *,
        logdir: str | os.PathLike[str] | None = None,
        limit_images: int = 3,
        preview_every: int = 1,
        stdout: bool = True,
        token: str | None = None,
        ca: str | os.PathLike[str] | None = None,
    ) -> None:
        stamp = time.strftime("%Y%m%d-%H%M%S")
        self.run = points.check_run_name(stamp if run is None else run)
        self.folder = Path(
            "batchwell-previews" if logdir is None else logdir, stamp if run is None else f"{run}-{stamp}"
        )
        self.loader = service if isinstance(service, Loader | AsyncLoader) else None
        self.limit_images = whole_number("limit_images", limit_images, 0, MAX_IMAGES)
        self.preview_every = whole_number("preview_every", preview_every, 0, 2**31)
        self.after_progress_bar = False  # a line must then begin with a break of its own
        self._endpoint = self.loader._remote.endpoint if self.loader else service and Endpoint(service, token, ca)  # type: ignore[arg-type]
        self._stdout, self._writes_events = stdout, logdir is not None
        self._path = f"/v1/runs/{quote(self.run, safe='')}"
        self._names: set[str] = set()
        self._counted_otherwise: set[str] = set()
        self._warned: set[str] = set()
        self._series: dict[str, Any] | None = None
        self._calls = 0
        self._destinations: _Destinations | None = None
        if self._writes_events:
            Events.require()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_outlets": None}

    def log(
        self, values: Mapping[str, Any] = {}, /, *, step: int | None = None, epoch: float | None = None, **more: Any
    ) -> None:
        """With neither `step` nor `epoch`, the step is that of the loader's last batch, or else counts the calls."""
        info = self.loader.info if self.loader else None
        place = points.place(step, int(epoch) if isinstance(epoch, float) and 0 <= epoch < math.inf else epoch) or {
            "step": info.step if info else self._calls
        }
        self._calls += 1
        if not is_first_process() or not (numbers := self._numbers({**values, **more})):
            return
        lines = "".join(points.to_line({"metric": name, "value": value, **place}) for name, value in numbers.items())
        destinations = self._open()
        if self._stdout:
            with self._borne("stdout"):
                print(("\n" if self.after_progress_bar else "") + lines, end="", flush=True)
        if destinations.events:
            with self._borne("the event file"):
                destinations.events.scalars(numbers, next(iter(place.values())))
        if destinations.sender:
            self._tell_series(destinations.sender, place.get("step"), numbers)
            destinations.sender.send(Report(f"{self._path}/metrics", "application/x-ndjson", lines.encode()))

    def _wants_preview(self, epoch: int) -> bool:
        return (
            bool(self.limit_images and self.preview_every)
            and not (epoch + 1) % self.preview_every
            and is_first_process()
        )

    def preview(self, loader: Loader, predict: Callable[[Any], tuple[Any, Any]], *, epoch: int, step: int = 0) -> None:
        """Every `preview_every` epochs, show `predict(loader[step])`, which gives a batch's inputs and outputs."""
        if self._wants_preview(epoch):
            with self._borne("a preview"):
                self.show(*predict(loader[step]), epoch=epoch, classes=loader.classes)

    def show(self, inputs: Any, outputs: Any, *, epoch: int, classes: list[str] | None = None) -> None:
        """The first `limit_images` rows of `inputs`, each beside its row of `outputs`."""
        from batchwell._report import pictures

        place = points.place(None, epoch)
        if not (self.limit_images and is_first_process()):
            return
        destinations = self._open()
        with self._borne("a picture"):
            pairs = pictures.pairs(inputs, outputs, self.limit_images, classes)
            sheet = pictures.join(pairs, across=False)
            while len(png := pictures.to_png(sheet)) > points.MAX_PICTURE:
                sheet = sheet.reduce(2)
            if destinations.sender:
                destinations.sender.send(Report(f"{self._path}/pictures?{urlencode(place)}", "image/png", png))
            for at, pair in enumerate(pairs):
                if destinations.events:
                    destinations.events.image(
                        f"input_and_output/{at}", pictures.to_png(pair), pair.size, place["epoch"]
                    )
            if not _show_inline(png):
                self.folder.mkdir(parents=True, exist_ok=True)
                (self.folder / f"epoch-{place['epoch']:04}.png").write_bytes(png)

    def flush(self, timeout: float = 2.0) -> bool:
        """Wait until the service has answered all that was reported. False if it has not in time."""
        return not (self._destinations and self._destinations.sender) or self._destinations.sender.flush(timeout)

    def close(self) -> None:
        """Waits up to 2 s for the service. A closed reporter opens again when it is used."""
        destinations, self._destinations = self._destinations, None
        if destinations:
            destinations.close()

    def _open(self) -> "_Destinations":
        """On first use, when the ranks are known and any fork is over."""
        if not self._destinations or self._destinations.pid != os.getpid():
            self._destinations = _Destinations(ReportSender(self._endpoint) if self._endpoint else None)
            if self._writes_events:
                with self._borne("the event file"):
                    self._destinations.events = self._destinations.opened.enter_context(
                        contextlib.closing(Events(self.folder))
                    )
            weakref.finalize(
                self, self._destinations.close
            )  # a script that ends without `with` still sends its last epoch
        return self._destinations

    def _numbers(self, values: Mapping[str, Any]) -> dict[str, float]:
        numbers = {}
        for name, value in values.items():
            with self._borne(f"the value {name!r:.140}"):
                number = value.item() if hasattr(value, "item") else value
                if not isinstance(number, int | float) or not math.isfinite(number):
                    raise ConfigError(f"it is {number!r:.40}, not a finite number")
                if name not in self._names and len(self._names) == points.MAX_METRICS:
                    raise ConfigError(f"a run has at most {points.MAX_METRICS} names")
                self._names.add(points.check_name("its name", name))
                numbers[name] = number + 0  # a bool as 0 or 1
        return numbers

    def _tell_series(self, sender: ReportSender, step: int | None, names: Iterable[str]) -> None:
        """So that the dashboard can find the batch of a step, for the metrics whose steps are the loader's."""
        loader, told = self.loader, dict[str, Any]()
        if step is None:
            return
        if loader and loader.info and loader.samples and not loader.info.offset % (series := loader.series).span:
            self._counted_otherwise.update(names if step != loader.info.step else ())
            described = loader._describe()
            told = {"stream": described.name, "fingerprint": described.fingerprint, **series._asdict()}
            told |= {"seed": str(series.seed), "except": sorted(self._counted_otherwise)}
            told = told if len(self._counted_otherwise) <= _MOST_EXCEPTED else {}
        if told != self._series:
            self._series = told
            sender.send(Report(f"{self._path}/series", "application/json", json.dumps(told).encode()))

    @contextlib.contextmanager
    def _borne(self, what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if what not in self._warned and len(self._warned) < 100:
                self._warned.add(what)
                reason = str(error) if isinstance(error, ConfigError) else repr(error)
                log.warning("batchwell: %s is left out of the report: %.500s", what, reason)


class _Destinations:
    def __init__(self, sender: ReportSender | None) -> None:
        self.sender, self.pid, self.opened = sender, os.getpid(), contextlib.ExitStack()
        self.events: Events | None = None
        if sender:
            self.opened.callback(sender.close)

    def close(self) -> None:
        if self.pid == os.getpid():
            with contextlib.suppress(OSError):  # a full disk, which has had its warning
                self.opened.close()


def _show_inline(png: bytes) -> bool:
    ipython: Any = sys.modules.get("IPython")
    if not (ipython and hasattr(ipython.get_ipython(), "kernel")):
        return False
    ipython.display.display(ipython.display.Image(png))
    return True
