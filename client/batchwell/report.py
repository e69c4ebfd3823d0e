"""Reporter, which sends metrics and pictures from any framework to stdout, TensorBoard, files and the service."""

import contextlib
import json
import logging
import math
import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, urlencode

from batchwell._loader.rank import is_first_process
from batchwell._report.destinations import Destinations, show_inline
from batchwell._report.entries import EntryWriter
from batchwell._report.report_sender import Report, ReportSender
from batchwell._report.tensorboard_events import Events
from batchwell._transport.endpoint import Endpoint
from batchwell._wire import points
from batchwell._wire.address import Position, whole_number
from batchwell.errors import ConfigError
from batchwell.loader import AsyncLoader, Loader

log = logging.getLogger("batchwell")

MAX_IMAGES = 32
_MAX_EXCEPTED = 16
_LINES = "application/x-ndjson"


class Reporter:
    """Reports the metrics and pictures of one training run to stdout, TensorBoard, PNG files and the service.

    In a job of several ranks, only the first rank reports. Reports go to the service from a background thread. A bad
    value, a full disk or an unreachable service never stops training: each causes one warning.

    Example::

        with batchwell.Reporter("first-try", loader, logdir="logs") as reporter:
            for batch in loader:
                reporter.log(loss=train_step(batch))
            reporter.log(val_loss=evaluate(), epoch=0)

    Args:
        run: The run's name: up to 128 printable characters, with no slash and no leading dot. Defaults to the current
            date and time. Using a name again appends to that run on the service, whose charts mark the restart.
        service: A loader, or a service's URL. Reports are sent to that service, or to none by default. A loader also
            supplies the default step of `log`.
        logdir: The folder for TensorBoard event files, which go in `logdir/RUN-TIMESTAMP`. It needs the extra
            `batchwell[tensorboard]`. By default no event files are written.
        limit_images: The number of rows of a batch that `show` draws, from 0 to 32.
        preview_every: The number of epochs between the pictures of `preview`. 0 turns previews off.
        stdout: Whether to print each value as a line of JSON.
        token: The access token, if `service` is a URL. Defaults to the environment variable BATCHWELL_TOKEN.
        ca: The path of a PEM file with the certificate authority to trust, if `service` is an https URL.

    Attributes:
        run: The run's name.
        folder: The folder for event files and pictures. It is under `logdir`, or else under `batchwell-previews`.
        loader: The loader that was given as `service`, or None.

    Raises:
        ConfigError: An argument is invalid, or `logdir` is set and tensorboard is not installed.
    """

    _destinations: Destinations | None = None  # opened on first use, in each process
    _entries: EntryWriter | None = None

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
        self.after_progress_bar = False  # if set, output starts with a newline, to get off the bar's line
        self._endpoint = self.loader._remote.endpoint if self.loader else service and Endpoint(service, token, ca)  # type: ignore[arg-type]
        self._stdout, self._writes_events = stdout, logdir is not None
        self._path = f"/v1/runs/{quote(self.run, safe='')}"
        self._names: set[str] = set()
        self._counted_otherwise: set[str] = set()
        self._warned: set[str] = set()
        self._series: dict[str, Any] | None = None
        self._calls = 0
        self._entries = EntryWriter(self.loader)
        if self._writes_events:
            Events.require()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_destinations": None, "_entries": None}

    def log(
        self,
        values: Mapping[str, Any] = {},
        /,
        *,
        step: int | None = None,
        epoch: float | None = None,
        loader: Loader | AsyncLoader | float | None = None,
        **more: Any,
    ) -> None:
        """Report numbers. A value that is no number is left out, with one warning for its name.

        NaN and infinity go only to the service, whose charts mark them. The service is also told which batches the
        loader has yielded since each metric's last value, so call this before you take the next batch.

        With neither `step` nor `epoch`, the step is that of the loader's last batch. If there is no such batch, the
        step is the number of earlier calls.

        Args:
            values: A mapping from metric names to numbers, or to arrays or tensors with one element.
            step: The step that the values belong to.
            epoch: The epoch that the values belong to. A fraction is rounded down.
            loader: The loader whose batches the values came from, such as that of a validation, if it is not the
                reporter's. It does not change the step. A number is reported as the metric "loader".
            **more: More values, as in `log(loss=0.5)`.

        Raises:
            ConfigError: `step` or `epoch` is negative or otherwise invalid, or `values` is not a mapping.
        """
        if not hasattr(values, "keys"):
            raise ConfigError(f"log() was given {values!r:.80}; each value needs a name, as in log(loss=0.5).")
        info = self.loader.info if self.loader else None
        place = points.place(step, int(epoch) if isinstance(epoch, float) and 0 <= epoch < math.inf else epoch) or {
            "step": info.step if info else self._calls
        }
        self._calls += 1
        named = loader if isinstance(loader, Loader | AsyncLoader) else None
        more |= {} if named or loader is None else {"loader": loader}
        if not is_first_process() or not (reported := self._numbers({**values, **more})):
            return
        numbers = {name: value for name, value in reported.items() if math.isfinite(value)}
        lines = "".join(points.to_line({"metric": name, "value": value, **place}) for name, value in numbers.items())
        destinations = self._open()
        if self._stdout and numbers:
            with self._warn_on_error("stdout"):
                print(("\n" if self.after_progress_bar else "") + lines, end="", flush=True)
        if destinations.events and numbers:
            with self._warn_on_error("the event file"):
                destinations.events.scalars(numbers, next(iter(place.values())))
        if destinations.sender:
            self._send_series(destinations.sender, place.get("step"), numbers)
            entries = self._entry_writer().lines(reported, place, named or self.loader, bool(named))
            fallback = Report(f"{self._path}/metrics", _LINES, lines.encode())
            destinations.sender.send(Report(f"{self._path}/entries", _LINES, entries, fallback))

    def _wants_preview(self, epoch: int) -> bool:
        return (
            bool(self.limit_images and self.preview_every)
            and not (epoch + 1) % self.preview_every
            and is_first_process()
        )

    def preview(self, loader: Loader, predict: Callable[[Any], tuple[Any, Any]], *, epoch: int, step: int = 0) -> None:
        """Every `preview_every` epochs, run the model on one batch and `show` the result.

        Call this after each epoch. The loader's position does not move, and an error in `predict` is only a warning.

        Args:
            loader: The loader that supplies the batch and the class names.
            predict: A function that takes the batch and returns `(inputs, outputs)`.
            epoch: The epoch that has just ended, counted from 0.
            step: The batch to use, as in `loader[step]`. With a sampler, it is that step of the unshuffled stream.
        """
        if self._wants_preview(epoch):
            with self._warn_on_error("a preview"):
                batch = loader._fetch(step, any_order=True)[0] if getattr(loader, "_sampled", None) else loader[step]
                self.show(*predict(batch), epoch=epoch, classes=loader.classes)

    def show(self, inputs: Any, outputs: Any, *, epoch: int, classes: list[str] | None = None) -> None:
        """Draw the first `limit_images` rows of `inputs`, each beside its row of `outputs`.

        The picture is displayed in a notebook, or else saved as a PNG in `folder`. It also goes to TensorBoard and to
        the service, if the reporter has them.

        Args:
            inputs: A batch of model inputs, such as images in any layout and scale.
            outputs: A batch of images, masks, labels or class scores. Only the best few scores are shown.
            epoch: The epoch that the picture belongs to.
            classes: Class names with which to caption labels and scores.

        Raises:
            ConfigError: `epoch` is negative or not a whole number.
        """
        from batchwell._report import pictures

        place = points.place(None, epoch)
        if not (self.limit_images and is_first_process()):
            return
        destinations = self._open()
        with self._warn_on_error("a picture"):
            pairs = pictures.pairs(inputs, outputs, self.limit_images, classes)
            sheet = pictures.join(pairs, across=False)
            while len(png := pictures.to_png(sheet)) > points.MAX_PICTURE:
                sheet = sheet.reduce(2)
            if destinations.sender:
                path, sent_by = f"{self._path}/pictures?{urlencode(place)}", self._entry_writer().id
                destinations.sender.send(Report(path, "image/png", png, headers={points.REPORTER_HEADER: sent_by}))
            for at, pair in enumerate(pairs):
                if destinations.events:
                    destinations.events.image(
                        f"input_and_output/{at}", pictures.to_png(pair), pair.size, place["epoch"]
                    )
            if not show_inline(png):
                self.folder.mkdir(parents=True, exist_ok=True)
                (self.folder / f"epoch-{place['epoch']:04}.png").write_bytes(png)

    def flush(self, timeout: float = 2.0) -> bool:
        """Wait until the service has stored or refused every report so far.

        Args:
            timeout: The longest wait, in seconds.

        Returns:
            False if reports are still pending after `timeout`, and otherwise True.
        """
        return not self._destinations or self._destinations.flush(timeout)

    def close(self) -> None:
        """Wait up to 2 s for pending reports, then close the connection and files. Reporting again reopens them."""
        destinations, self._destinations = self._destinations, None
        if destinations:
            destinations.close()

    def _open(self) -> Destinations:
        """Return this process's destinations. They open on first use, when the ranks are known and any fork is over."""
        if not self._destinations or self._destinations.pid != os.getpid():
            self._destinations = Destinations(ReportSender(self._endpoint) if self._endpoint else None)
            if self._writes_events:
                with self._warn_on_error("the event file"):
                    self._destinations.events = self._destinations.opened.enter_context(
                        contextlib.closing(Events(self.folder))
                    )
            # A script that ends without closing the reporter must still send its last epoch.
            weakref.finalize(self, self._destinations.close)
        return self._destinations

    def _entry_writer(self) -> EntryWriter:
        if not self._entries or self._entries.pid != os.getpid():
            self._entries = EntryWriter(self.loader)
        return self._entries

    def _numbers(self, values: Mapping[str, Any]) -> dict[str, float]:
        numbers = {}
        for name, value in values.items():
            with self._warn_on_error(f"the value {name!r:.140}"):
                number = value.item() if hasattr(value, "item") else value
                if not (isinstance(number, float) or (isinstance(number, int) and abs(number) < 1e308)):
                    raise ConfigError(f"it is {number!r:.40}, not a number that a float can hold")
                if name not in self._names and len(self._names) == points.MAX_METRICS:
                    raise ConfigError(f"a run has at most {points.MAX_METRICS} names")
                self._names.add(points.check_name("its name", name))
                numbers[name] = number + 0  # a bool as 0 or 1
                if not math.isfinite(number):
                    self._warn(f"the value {name!r} is not finite", f"it is {number}. Only the dashboard shows that")
        return numbers

    def _send_series(self, sender: ReportSender, step: int | None, names: Iterable[str]) -> None:
        """Tell the service the loader's stream and batch parameters, whenever they change.

        They tell the batch of a step to those who read only a run's metrics, such as a service of release 0.1.0.
        Metrics that were logged at steps other than the loader's are listed under "except".
        """
        loader, told = self.loader, dict[str, Any]()
        if step is None or (loader and loader._sampled):  # only the trainer knows a sampler's batches
            return
        if loader and loader.info and loader.samples and not loader.info.offset % (series := loader.series).span:
            self._counted_otherwise.update(names if step != loader.info.step else ())
            described = loader._describe()
            fingerprint = loader._history.before(Position(loader.info.epoch, loader.info.offset))
            told = {"stream": described.name, "fingerprint": fingerprint, **series._asdict()}
            told = {name: value for name, value in told.items() if value is not None}  # buckets have no batch size
            told |= {"seed": str(series.seed), "except": sorted(self._counted_otherwise)}
            told = told if len(self._counted_otherwise) <= _MAX_EXCEPTED else {}
        if told != self._series:
            self._series = told
            sender.send(Report(f"{self._path}/series", "application/json", json.dumps(told).encode()))

    @contextlib.contextmanager
    def _warn_on_error(self, what: str) -> Iterator[None]:
        """Suppress any exception in the block, and log one warning for each distinct `what`."""
        try:
            yield
        except Exception as error:
            reason = str(error) if isinstance(error, ConfigError) else repr(error)
            self._warn(f"{what} is left out of the report", reason)

    def _warn(self, what: str, reason: str) -> None:
        if what not in self._warned and len(self._warned) < 100:
            self._warned.add(what)
            log.warning("batchwell: %s: %.500s", what, reason)
