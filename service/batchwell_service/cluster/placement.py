"""Joins a Ray cluster and checks that the replicas fit on it. Ray itself chooses their nodes."""

import asyncio
import concurrent.futures
import logging
import os
import socket
import threading
from typing import Any
from urllib.parse import urlsplit

from batchwell.errors import ConfigError
from batchwell_service.config.settings import MAX_WORKERS
from batchwell_workers.runtime.extras import need

_JOIN_TIME = 30.0


async def join(address: str) -> Any:
    """Connect to the cluster and return the `ray` module.

    The address is checked first and the wait is limited, because Ray retries a wrong address for minutes.
    """
    fix = "Give the HOST:PORT that `ray start --head` printed, or `auto` on one of its nodes."
    if address != "auto":
        try:
            parts = urlsplit(address if "://" in address else f"//{address}")
            if not (parts.hostname and parts.port):
                raise ValueError("it has no port")
            socket.create_connection((parts.hostname, parts.port), 5).close()
        except (OSError, ValueError) as error:
            raise ConfigError(f"no Ray cluster can be reached at {address!r}: {error}. {fix}") from None
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # else SIGTERM prints what looks like a crash
    ray, joined = need("ray", "ray", "--ray"), concurrent.futures.Future[None]()

    def init() -> None:  # runs in a thread, because on the main thread Ray would take over SIGTERM
        try:
            ray.init(address, logging_level=logging.ERROR)
            joined.set_result(None)
        except Exception as error:
            joined.set_exception(error)

    joined.set_running_or_notify_cancel()
    threading.Thread(target=init, name="batchwell-ray", daemon=True).start()
    try:
        await asyncio.wait_for(asyncio.wrap_future(joined), _JOIN_TIME)
    except Exception as error:
        reason = str(error) or f"it did not answer in {_JOIN_TIME:g} s"
        raise ConfigError(f"cannot join the Ray cluster at {address!r}: {reason.rstrip('.')}. {fix}") from None
    return ray


def name_of(node: dict[str, Any]) -> str:
    return f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']}, {node['NodeID'][:8]})"


def fit(nodes: list[dict[str, Any]], replicas: int, workers: int | str) -> int:
    """Return the number of workers for each replica, or raise ConfigError if the replicas do not fit.

    Each worker reserves one CPU. `auto` picks the largest number with which all replicas fit.
    """
    cpus = {name_of(node): int(node["Resources"].get("CPU", 0)) for node in nodes if node["Alive"]}
    choices = [workers] if isinstance(workers, int) else range(min(max(*cpus.values(), 1), MAX_WORKERS), 0, -1)
    for count in choices:
        if sum(own // count for own in cpus.values()) >= replicas:
            return count
    raise ConfigError(
        f"{replicas} replicas of {count} CPU{'s' if count > 1 else ''} each do not fit on the cluster's nodes: "
        f"{', '.join(f'{node} has {own}' for node, own in cpus.items()):.2000}. Use fewer replicas or workers."
    )
