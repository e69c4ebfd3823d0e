"""`batchwell check`: find out before training what would go wrong during it."""

import time
from argparse import Namespace

import uvloop
from msgspec.structs import replace

from batchwell.errors import ConfigError, Error, counted, suggest
from batchwell_service import app
from batchwell_service.commands.check_all import read_all
from batchwell_service.commands.findings import Findings
from batchwell_service.config.settings import Config, configure, server_flags
from batchwell_service.config.target import read_target
from batchwell_service.engine import Engine
from batchwell_service.runtime.console import Bars, plain
from batchwell_service.streams.bad_samples import FIRST
from batchwell_service.streams.generator_feed import FeedSubscription
from batchwell_service.streams.probes import build_one, probe_changes, probe_fields
from batchwell_service.streams.reproducibility import irreproducible
from batchwell_service.streams.served_stream import ServedStream
from batchwell_service.streams.subscription import AddressRange, Subscription
from batchwell_workers.protocol.units import show_size
from batchwell_workers.snapshots.lock_file import read_lock

_SECONDS, _BATCHES = 1.5, 200  # limits on the speed measurement of each stream


def run(arguments: Namespace) -> int:
    from batchwell_workers.snapshots.drafting import difference, list_files

    flags = server_flags(arguments) | {"cache": "0"}  # no cache, so that the speeds are a first epoch's
    config = configure(read_target(arguments.target), flags if arguments.all else {"workers": 2} | flags)
    if name := arguments.stream:
        if name not in config.streams:
            raise ConfigError(f"there is no stream {name!r}. {suggest(name, config.streams)}")
        config = _narrowed(config, name)
    if arguments.inline:
        from batchwell_service.commands.check_inline import check_inline

        each_stream = check_inline(config, arguments.id)
    elif arguments.id is not None:
        raise ConfigError("--id goes with --inline.")
    else:
        each_stream = uvloop.run(_check(config, arguments.all))
    snapshots = read_lock(config.lock)
    for findings in each_stream:
        if snapshot := snapshots.get(name := findings.stream.name):
            with Bars() as bars:
                found = difference(snapshot, list_files(name, config.streams[name], config.root, bars.update))
            if found.added:
                findings.warnings.append(f"the snapshot ignores {found}. `batchwell snapshot --epoch N` takes them in.")
        print(plain(str(findings)))
    problems = sum(len(findings.problems) for findings in each_stream)
    print(f"{counted(problems, 'problem')}." if problems else "No problems.")
    return 2 if problems else 0


def _narrowed(config: Config, name: str) -> Config:
    """Reduce the config to one stream, its children, its graph and the streams whose ops the graph uses."""
    spec = config.streams[name]
    graphs = {spec.graph: config.graphs[spec.graph]} if spec.graph else {}
    lent = [node.stream for graph in graphs.values() for node in graph.nodes.values() if node.stream]
    streams = {key: replace(config.streams[key], graph=None) for key in [*spec.children, *lent]}
    return config._replace(streams={name: spec} | streams | {name: spec}, graphs=graphs)


async def _check(config: Config, all: bool) -> list[Findings]:
    bars = Bars()
    async with app.spawned(config, bars) as engine:
        await app.open_streams(engine, bars)
        for graph in engine.graphs.values():
            print(plain(graph.headline()))
        return [await _check_stream(engine, stream, all) for stream in engine.streams.values()]


async def _check_stream(engine: Engine, stream: ServedStream, all: bool) -> Findings:
    findings = Findings(stream)
    try:
        if all and stream.plan.members:
            await read_all(engine, findings)
        await probe_fields(engine, stream)
        if feed := engine.feeds.get(stream.name):
            feed.check_shape(None, None)
            findings.speed = await _measure(engine, FeedSubscription(feed, _BATCHES))
        else:
            await probe_changes(engine, stream)
            first = stream.first_address(stream.series({}))
            if "input_ids" in (stream.fields or {}) or "tokenizer" in str(stream.plan.spec.ops):
                findings.tokens = (await build_one(engine, stream, first, "tokens")).decode()
            findings.speed = await _measure(engine, Subscription(engine, stream, AddressRange(*first, _BATCHES)))
            if reason := await irreproducible(engine, stream, first):
                findings.problems.append(reason)
    except Error as error:
        if not findings.problems:  # otherwise this error repeats a problem that is already listed
            findings.problems.append(str(error))
    if stream.plan.spec.on_error == "skip" and not all:
        findings.warnings += ["skipped: " + bad.message.partition("\n")[0] for bad in stream.bad.listed[:FIRST]]
    return findings


async def _measure(engine: Engine, subscription: Subscription | FeedSubscription) -> str:
    stream, started = subscription.stream, time.monotonic()
    with subscription, Bars() as bars:
        while not subscription.finished() and (time.monotonic() < started + _SECONDS or not stream.batches_served):
            if await subscription.ready():
                subscription.pin()
                subscription.advance()
                bars.update(f"building {stream.name}", stream.batches_served, None)
    if not stream.batches_served:
        raise ConfigError("the generator finished without filling a batch.")
    rate, size = stream.samples_served / (time.monotonic() - started), stream.bytes_served / stream.batches_served
    return f"{rate:,.0f} samples/s with {counted(engine.pool.size, 'worker')}, {show_size(size)} a batch"
