"""`batchwell status`: what a running service is doing."""

import json
from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from batchwell._transport.endpoint import Endpoint, check_timeout, read_body
from batchwell._transport.http_client import HttpClient
from batchwell.errors import ProtocolError, counted
from batchwell_service.runtime.console import plain
from batchwell_workers.protocol.units import show_size


def fetch_status(url: str, timeout: float) -> Any:
    caller = HttpClient(Endpoint(url, None, None), check_timeout(timeout))
    try:
        return json.loads(caller.ask("GET", "/v1/status", read_body))
    except ValueError:
        raise ProtocolError(f"{url} does not answer as a batchwell service does. Check the url.") from None
    finally:
        caller.close()


def run(arguments: Namespace) -> int:
    status = fetch_status(arguments.url, arguments.timeout)
    for line in [json.dumps(status)] if arguments.json else _lines(status):
        print(plain(line).replace("\n", "\\n"))
    return 0


def _lines(status: dict[str, Any]) -> Iterator[str]:
    own = status["service"]
    yield (
        f"batchwell {status['version']}: {counted(own['workers/alive'], 'worker')}, "
        f"{own['workers/busy_ratio']:.0%} busy, {counted(own['workers/restarts'], 'restart')}; "
        f"{show_size(own['memory/bytes'])} of {show_size(own['memory/limit_bytes'])} for batches"
    )
    for replica in status.get("replicas", []):
        state = replica["problem"] or f"{replica['samples_per_second']:,.0f} samples/s"
        yield f"replica {replica['url']} on {replica['node']}: {state}"
    if (reloading := status.get("reloading")) is not None:
        share = "" if reloading["share"] is None else f", {reloading['share']:.0%}"
        yield f"reloading: {reloading['what'] or 'opening the streams'}{share}"
    for job in status.get("jobs", []):
        if len(job["streams"]) > 1:
            names = ", ".join(stream["name"] for stream in job["streams"])
            yield f"{job['name']}: {counted(job['trainers'], 'trainer')} on {names}"
            yield f"  {job['verdict']['text']}"
    for stream in status["streams"]:
        yield from _stream(stream)
    for graph in status["graphs"]:
        load = graph["load"]
        rate = f"{load['requests_per_second']:,.0f} requests/s"
        yield f"graph {graph['name']}: {rate}, {load['failed']} failed, {load['refused']} refused"
        for node in graph["nodes"]:
            load = node["load"]
            median = f"{load['latency_p50_seconds'] * 1000:,.1f} ms"
            yield f"  {node['name']}: {load['busy_ratio']:.0%} busy, {load['queue_depth']} queued, median {median}"


def _stream(stream: dict[str, Any]) -> Iterator[str]:
    rate = f"{stream['samples_per_second']:,.0f} samples/s"
    bad = counted(stream["bad_samples"], "bad sample")
    may_skip = stream.get("on_error") == "skip" or stream.get("mix")  # a mix's children have their own on_error
    if may_skip and stream["bad_samples"] > stream["max_bad"]:
        bad += f", past its max_bad of {stream['max_bad']:,}"
    if stream.get("left_out"):
        bad += f", {stream['left_out']:,} left out by measuring"
    if stream.get("excluded"):
        bad += f", {stream['excluded']:,} excluded"
    yield f"stream {stream['name']}: {rate}, {stream['queue_depth']} queued, {bad}"
    yield f"  {stream['verdict']['text']}"
    if total := sum(stream["stages"].values()):
        stages = sorted(stream["stages"].items(), key=lambda stage: -stage[1])
        yield "  time: " + ", ".join(f"{name} {s / total:.0%}" for name, s in stages if s >= total / 200)
    for trainer in stream["trainers"]:
        sent = f", sent step {trainer['sent']['step']} of epoch {trainer['sent']['epoch']}" if trainer["sent"] else ""
        waits = "" if trainer["wait_ratio"] is None else f", waits {trainer['wait_ratio']:.0%}"
        waits = ", reading another stream" if trainer.get("paused") else waits
        yield f"  rank {trainer['rank']} of {trainer['world_size']} at {trainer['peer']}{sent}{waits}"
    for each in stream.get("padding", []):
        yield f"  padding of {each['field']}: {each['padding'] / (each['items'] or 1):.1%}"
    children = (stream.get("mix") or {}).get("children", [])
    for child in children if (rows := sum(child["rows"] for child in children)) else ():
        share = f"{child['rows'] / rows:.1%} of the rows, weight {child['weight']:.1%}"
        yield f"  child {child['name']}: {share}, read {child['repeats']:,.2f} times"
