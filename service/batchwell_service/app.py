"""The service's lifecycle: bind the port, open the streams, serve, and stop within `grace`."""

import asyncio
import contextlib
import gc
import itertools
import logging
import signal
from collections.abc import AsyncIterator, Callable

from batchwell.errors import ConfigError
from batchwell_service.config.settings import Config, within
from batchwell_service.engine import Engine
from batchwell_service.http.listener import Listener
from batchwell_service.metrics import readings
from batchwell_service.metrics.forms import as_lines
from batchwell_service.metrics.monitor import Monitor
from batchwell_service.metrics.printer import print_every
from batchwell_service.pool.slow_start import report_slow_start
from batchwell_service.runs.run_store import Runs
from batchwell_service.runtime.console import Bars, set_log_format
from batchwell_service.runtime.tasks import first
from batchwell_service.streams.probes import probe_changes, probe_fields
from batchwell_service.streams.reloading import Reloader
from batchwell_service.streams.reproducibility import CodeTests

log = logging.getLogger("batchwell")

_EXIT_TIME = 1.0  # seconds of `grace` that are reserved for cutting connections and exiting


class Stop:
    """The first SIGINT or SIGTERM asks for a clean stop, and a second for an immediate one."""

    def __init__(self) -> None:
        self.asked, self.urged = asyncio.Event(), asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, self.ask)

    def ask(self) -> None:
        (self.urged if self.asked.is_set() else self.asked).set()


@contextlib.asynccontextmanager
async def spawned(config: Config, bars: Bars) -> AsyncIterator[Engine]:
    """Create an engine and start its workers. The engine is closed when the block ends."""
    engine = Engine(config, bars)
    try:
        engine.spawn()
        yield engine
    finally:
        await engine.close()


async def open_streams(engine: Engine, bars: Bars) -> None:
    """Open every stream and graph, and warn if two streams give one class different labels."""
    try:
        with bars:
            await first(engine.open(), report_slow_start(lambda: [worker.process for worker, _ in engine.roles()]))
        for stream in engine.streams.values():
            stream.note(stream.plan.scan_result.notes)
        for stream in engine.streams.values():
            # Probe now, so that a wrong op stops the start. User code is not probed: it may be slow, or hang.
            if not stream.plan.has_user_code:
                await probe_fields(engine, stream)
                await probe_changes(engine, stream)
    except ConfigError as error:
        raise within(engine.config.origin, error) from None
    labelled = [(stream.name, stream.plan.scan_result.classes) for stream in engine.streams.values()]
    for (one, ours), (other, theirs) in itertools.pairwise(entry for entry in labelled if entry[1]):
        their_labels = {name: label for label, name in enumerate(theirs or [])}
        if ours != theirs and any(their_labels.get(name, label) != label for label, name in enumerate(ours or [])):
            log.warning("streams %s and %s number a class differently; give both the same `classes`.", one, other)


async def serve(
    config: Config,
    read_config: Callable[[], Config],
    token: str | None,
    stop: Stop,
    announce: Callable[[str], None],
    is_child: bool = False,
) -> None:
    """Serve until `stop` is requested.

    `read_config` reads the config again, for a reload. `announce` is called with the URL once every stream is open.
    """
    set_log_format(config.server.log_format)
    listener, bars = Listener(config.server, token, config.most_workers), Bars()
    with listener.socket:
        async with spawned(config, bars) as engine:
            # These imports take a third of a second, so they run while the workers start.
            from batchwell_service.http.routes import routes
            from batchwell_service.http.server import HttpServer

            gc.freeze()  # modules are never freed, and the collector would spend 0.1 s on them at exit alone
            runs = Runs(config.root / config.server.runs)
            runs.read()
            monitor, code_tests = Monitor(engine), CodeTests(engine)
            reloader = Reloader(engine, read_config, runs.note_reload)
            http_server = HttpServer(routes(monitor, runs, reloader), config.server, listener)

            async def lines() -> str:
                return as_lines(readings.read(monitor, runs))

            await http_server.start()
            try:
                await first(open_streams(engine, bars), stop.asked.wait())
                if not stop.asked.is_set():
                    await code_tests.plan(at_start=not is_child)
                    for stream in engine.streams.values():
                        log.info("%s", stream.headline())
                    for graph in engine.graphs.values():
                        log.info("%s", graph.headline())
                    monitor.look()
                    announce(listener.url)
                    await first(monitor.run(), print_every(config.server.log_metrics_seconds, lines), stop.asked.wait())
                    log.info("stopping")
                engine.refuse_all()
                grace = config.server.grace_seconds
                draining = first(http_server.drained(), stop.urged.wait(), timeout=max(grace - _EXIT_TIME, grace / 2))
                await asyncio.gather(draining, reloader.stop(), engine.stop_workers())
            finally:
                await asyncio.gather(code_tests.end(), reloader.stop())
                reloader.close()
                await http_server.stop()
