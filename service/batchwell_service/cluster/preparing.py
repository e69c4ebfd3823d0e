"""`prepare --ray`: every node starts the service on the same config, and they share the jobs through the cache folder.

A job is claimed by a lock on its entry, so the nodes need no other coordination. The process that was started by hand
takes part with one worker, which lets it show the progress and print the summary.
"""

import asyncio
import contextlib
import logging
import os
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from batchwell._local.child_service import Service
from batchwell.errors import ConfigError, Error, counted
from batchwell_service.cluster import placement, shipment
from batchwell_service.cluster.shipment import Shipment
from batchwell_service.config.settings import MAX_WORKERS, Config, Document
from batchwell_workers.storage.cache_folder import NoRoom, cache_folder, writing_in
from batchwell_workers.storage.cache_usage import TEMPORARY

log = logging.getLogger("batchwell")

_CHECK_TIME = _FINISH_TIME = 30.0


def _prepare_node(shipped: Shipment, cache: str, workers: int) -> str | None:
    """Start the service on this node and stop it again. Return what went wrong, if anything did."""
    os.environ["BATCHWELL_CACHE_DIR"] = cache
    with tempfile.TemporaryDirectory(prefix="batchwell-prepare-") as folder:
        request = shipped._replace(server=shipped.server | {"workers": workers}).unpack(Path(folder), "127.0.0.1")
        try:
            Service(request, show=lambda line: None).close()
        except (Error, OSError) as error:
            return str(error).replace(f"{folder}/mirror", "")
    return None


@contextlib.asynccontextmanager
async def nodes_preparing(
    document: Document, config: Config, address: str
) -> AsyncIterator[tuple[Config, Callable[[], Awaitable[None]]]]:
    """Start the nodes. Provide this process's own config, and a function that waits for the nodes to finish."""
    if fleeting := [name for name, spec in config.streams.items() if spec.is_measured and not spec.has_lasting_results]:
        raise ConfigError(
            f"streams.{fleeting[0]} needs a `version`, or the nodes cannot share what they measure of it."
        )
    ray = await placement.join(address)
    try:
        if not (nodes := await _nodes_sharing_cache(ray)):
            raise ConfigError(f"no node of the Ray cluster at {address!r} has a CPU.")
        # The graphs are left out, since a node need not have the devices of their models.
        streams = {name: _without(table, "graph") for name, table in document.tables.get("streams", {}).items()}
        local = config._replace(server=replace(config.server, tls_cert="", tls_key="", cache="0"))
        shipped = shipment.pack(document._replace(tables={"streams": streams}), local, 1, None)
        most = config.server.workers if isinstance(config.server.workers, int) else MAX_WORKERS
        workers = {id: min(int(node["Resources"]["CPU"]), most) for id, node in nodes.items()}
        tasks = {
            id: _on(ray, id, _prepare_node, count)(shipped, str(cache_folder()), count) for id, count in workers.items()
        }
        log.info("preparing on %s, with %s", counted(len(nodes), "node"), counted(sum(workers.values()), "worker"))

        async def have_finished() -> None:
            """All results are stored by now. A node that has failed or has not started yet has only cost time."""
            for id, task in tasks.items():
                with contextlib.suppress(TimeoutError):
                    problem = await asyncio.wait_for(_outcome(ray, task), _FINISH_TIME / len(tasks))
                    if problem:
                        log.warning("the node %s could not help: %s", placement.name_of(nodes[id]), problem)

        yield config._replace(server=replace(config.server, workers=1)), have_finished
    finally:
        ray.shutdown()


def _without(table: Any, key: str) -> dict[str, Any]:
    return {name: value for name, value in table.items() if name != key}


def _on(ray: Any, node: str, function: Callable[..., Any], cpus: int) -> Callable[..., Any]:
    place = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
    start: Callable[..., Any] = ray.remote(num_cpus=cpus, max_retries=0, scheduling_strategy=place)(function).remote
    return start


async def _outcome(ray: Any, task: Any) -> Any:
    try:
        return await task
    except ray.exceptions.RayError as error:
        return f"{str(error).strip().splitlines()[-1]} Is this version of batchwell installed there?"


def _unseen(path: str) -> str | None:
    if os.path.exists(path):
        return None
    return f"it does not see {Path(path).parents[1]}. Set BATCHWELL_CACHE_DIR to a folder that all nodes share."


def _live_nodes(ray: Any) -> dict[str, Any]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1}


async def _nodes_sharing_cache(ray: Any) -> dict[str, Any]:
    """Return the nodes that can work, by id. Raise ConfigError if one of them does not see the cache folder."""
    folder, nodes = cache_folder() / TEMPORARY, _live_nodes(ray)
    try:
        with writing_in(folder), tempfile.NamedTemporaryFile(dir=folder) as mark:
            for id, task in {id: _on(ray, id, _unseen, 0)(mark.name) for id in nodes}.items():
                try:
                    problem = await asyncio.wait_for(_outcome(ray, task), _CHECK_TIME)
                except TimeoutError:
                    problem = f"it did not answer in {_CHECK_TIME:g} s."
                if problem and id in _live_nodes(ray):
                    raise ConfigError(f"the node {placement.name_of(nodes[id])} cannot prepare: {problem}")
                if problem:  # Ray lists a node for some seconds after it has died
                    log.warning("the node %s has left the cluster", placement.name_of(nodes.pop(id)))
    except NoRoom as reason:
        raise ConfigError(f"the nodes share their results through the cache folder, but {reason}.") from None
    return nodes
