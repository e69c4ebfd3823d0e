"""The lifecycle of `serve --ray`: bind the port, join the cluster, start the replicas, and stop them at the end."""

import contextlib
import logging
from collections.abc import Callable

from batchwell_service.app import Stop
from batchwell_service.cluster import placement, shipment
from batchwell_service.cluster.fleet import Fleet
from batchwell_service.cluster.routes import ClusterRoutes
from batchwell_service.config.settings import Config, Document
from batchwell_service.http.listener import Listener
from batchwell_service.http.server import HttpServer
from batchwell_service.metrics.forms import as_lines
from batchwell_service.metrics.printer import print_every
from batchwell_service.runs.run_store import Runs
from batchwell_service.runtime.console import set_log_format
from batchwell_service.runtime.tasks import first
from batchwell_service.streams.reloading import ignored_keys
from batchwell_workers.usercode import code_snapshot

log = logging.getLogger("batchwell")


async def serve(
    document: Document,
    config: Config,
    read: Callable[[], tuple[Document, Config]],
    token: str | None,
    address: str,
    replicas: int,
    announce: Callable[[str], None],
) -> None:
    """Serve until a signal comes. `read` reads the document and its config again, for a reload."""
    set_log_format(config.server.log_format)
    stop, listener, runs = Stop(), Listener(config.server, token), Runs(config.root / config.server.runs)
    runs.read()

    def pack_again() -> tuple[shipment.Shipment, list[str]]:
        """Only the streams are taken from the config as it is now."""
        assert routes.fleet
        latest, its_config = read()
        code_snapshot.sources.clear()
        tables = {**document.tables, "streams": latest.tables.get("streams", {})}
        packed = shipment.pack(latest._replace(tables=tables), config, routes.fleet.workers, token)
        return packed, ignored_keys(config, its_config)

    routes = ClusterRoutes(runs, pack_again)

    async def lines() -> str:
        return as_lines(await routes.readings(True))

    async def run() -> None:
        ray = await placement.join(address)
        stack.callback(ray.shutdown)
        workers = placement.fit(ray.nodes(), replicas, config.server.workers)
        fleet = Fleet(ray, shipment.pack(document, config, workers, token), config)
        stack.push_async_callback(lambda: first(fleet.stop(), stop.urged.wait()))
        fleet.scale(replicas)
        await fleet.started()
        routes.fleet = fleet
        announce(listener.url)
        await print_every(config.server.log_metrics_seconds, lines)

    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(listener.socket)
        http_server = HttpServer(routes.all(), config.server, listener)
        await http_server.start()
        stack.push_async_callback(http_server.stop)
        await first(run(), stop.asked.wait())
        log.info("stopping")
        routes.fleet = None
        await first(http_server.drained(), stop.urged.wait(), timeout=config.server.grace_seconds / 2)
