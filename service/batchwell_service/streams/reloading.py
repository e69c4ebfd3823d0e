"""Reloading: new workers open the config as it is now, and take over if nothing has changed that a run has been given.

The workers are new because the old ones hold the user's code as it was. They share the arena and the sample cache.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable
from typing import Any

import msgspec

from batchwell._wire.address import Position
from batchwell._wire.history import show
from batchwell.errors import ConfigError, Error, RequestError
from batchwell_service.config.settings import Config, within
from batchwell_service.engine import Engine
from batchwell_service.memory.arena import nameless_file
from batchwell_service.pool.worker_pool import Pool
from batchwell_service.runtime.progress import TaskProgress
from batchwell_service.runtime.tasks import cancel_all
from batchwell_service.streams.readers import GONE_AFTER
from batchwell_service.streams.served_stream import ServedStream
from batchwell_workers.protocol.messages import Open, Scan
from batchwell_workers.protocol.plan import Plan
from batchwell_workers.storage.cache_usage import Usage

log = logging.getLogger("batchwell")


def ignored_keys(running: Config, read: Config) -> list[str]:
    """Return what differs in a config that has been read again, and takes a restart."""
    old, new = msgspec.structs.asdict(running.server), msgspec.structs.asdict(read.server)
    graphs = sorted(running.graphs.keys() | read.graphs.keys())
    changed = [f"graphs.{name}" for name in graphs if running.graphs.get(name) != read.graphs.get(name)]
    return [f"server.{key}" for key in old if old[key] != new[key]] + changed


def already_running() -> RequestError:
    return RequestError("another reload is running. Wait for its answer, and then ask again.", "reload_running")


class Reloader:
    """`read_config` reads the service's own config again. `on_reloaded` is called once new streams have taken over."""

    def __init__(self, engine: Engine, read_config: Callable[[], Config], on_reloaded: Callable[[], None]) -> None:
        self._engine, self._read_config, self._on_reloaded = engine, read_config, on_reloaded
        self._running: asyncio.Task[dict[str, Any]] | None = None
        self._held = contextlib.ExitStack()  # the index and the cache entries of the latest reload's workers
        self._retiring: set[asyncio.Task[None]] = set()

    async def reload(self, is_dry_run: bool) -> dict[str, Any]:
        """Return the route's answer. Whatever fails, the old streams keep serving."""
        self._engine.check_open()
        if self._running and not self._running.done():
            raise already_running()
        # In a task of its own, so that it is never left half done because its client has gone.
        running = self._running = asyncio.create_task(self._reload(is_dry_run))
        running.add_done_callback(lambda task: task.cancelled() or task.exception())
        await asyncio.wait([running])
        if running.cancelled():
            self._engine.check_open()
        try:
            return running.result()
        except ConfigError as error:
            log.warning("the reload failed: %s", error)
            raise RequestError(f"{error}\nThe streams keep serving as they were.") from None

    async def stop(self) -> None:
        """End a reload that is running, and the workers that an earlier one has replaced."""
        await cancel_all([*self._retiring, *filter(None, [self._running])])

    def close(self) -> None:
        self._held.close()

    async def _reload(self, is_dry_run: bool) -> dict[str, Any]:
        engine, config = self._engine, await asyncio.to_thread(self._read_config)
        self._check_fixed_parts(config)
        async with contextlib.AsyncExitStack() as undo:
            held = undo.enter_context(contextlib.ExitStack())
            held.callback(os.close, index := nameless_file("index"))
            held.callback((usage := Usage()).release)
            setup, server = (
                engine.worker_setup._replace(root=config.root, indexes=index, calls=config.calls),
                engine.config.server,
            )
            workers, engine.reloading = server.worker_count if config.streams else 0, TaskProgress()
            pool = Pool(workers, server.timeout_seconds, setup, engine.dispatcher, engine.reloading.update)
            undo.push_async_callback(pool.stop)
            try:
                plans = await self._open(pool, config, usage)
            except ConfigError as error:
                raise within(config.origin, error) from None
            finally:
                engine.reloading = None
            # Nothing is awaited from here on, so no batch is promised between the check and the switch.
            engine.check_open()
            answer: dict[str, Any] = self._compare(config, plans) | {"dry_run": is_dry_run}
            if not is_dry_run:
                self._switch(config, plans, pool, held.pop_all())
                for name in plans:
                    engine.streams[name].note_exclusions(index)
                undo.pop_all()
                states = {name: each["state"] for name, each in answer["streams"].items()}
                engine.reloads.append({"time": time.time(), "streams": states})
                self._on_reloaded()
        return answer

    def _check_fixed_parts(self, config: Config) -> None:
        """Generators have their own workers and memory, and graphs their own models, so both stay as they started."""
        running = self._engine.config
        for name in running.streams.keys() | config.streams.keys():
            old, new = running.streams.get(name), config.streams.get(name)
            if old != new and "generator" in (old and old.kind, new and new.kind):
                raise ConfigError(f"streams.{name} is a generator, which only a restart can add, change or remove.")
            if new and new.graph and new.graph not in running.graphs:
                raise ConfigError(f"streams.{name} needs the graph {new.graph!r}, which only a restart can add.")

    async def _open(self, pool: Pool, config: Config, usage: Usage) -> dict[str, Plan]:
        specs = {name: spec for name, spec in config.streams.items() if spec.kind != "generator"}
        pool.spawn()
        scanned = await pool.ask_first(Scan(specs, usage.name, config.lock, probes=True)) if pool.size else Open([], {})
        usage.hold()
        assert isinstance(scanned, Open)
        for plan in scanned.plans:
            if plan.spec.graph:
                plan.pass_through(self._engine.graphs[plan.spec.graph].fingerprint)
        await pool.open(scanned.for_workers())
        return {plan.name: plan for plan in scanned.plans}

    def _compare(self, config: Config, plans: dict[str, Plan]) -> dict[str, Any]:
        """Return what the reload changes. Raise RequestError if that includes a batch that a loader has been given."""
        streams = {name: {"state": "added"} for name in plans}
        for name, stream in self._engine.streams.items():
            if not stream.plan.is_generator:
                start = stream.history.first_difference(plans[name].history) if name in plans else Position(0, 0)
                streams[name] = {"state": "removed" if name not in plans else "changed" if start else "unchanged"}
                if start is not None and start < (reached := stream.readers.furthest(time.monotonic())):
                    raise _refusal(stream, name in plans, start, reached, config.lock is not None)
        histories = {name: [period.to_dict() for period in plan.history.periods] for name, plan in plans.items()}
        return {
            "streams": {name: each | {"history": histories.get(name)} for name, each in streams.items()},
            "ignored": ignored_keys(self._engine.config, config),
        }

    def _switch(self, config: Config, plans: dict[str, Plan], pool: Pool, held: contextlib.ExitStack) -> None:
        engine, old = self._engine, self._engine.streams
        streams = {name: old[name] if name not in plans else self._served(plans[name]) for name in config.streams}
        for stream in engine.by_fingerprint.values():
            stream.is_retired = streams.get(stream.name) is not stream
        # A retired stream is kept while a job or a subscription still names it.
        named = {key.fingerprint for key in engine.scheduler.jobs}
        named |= {fingerprint for fingerprint, accounts in engine.scheduler.accounts.items() if accounts}
        engine.by_fingerprint = {key: stream for key, stream in engine.by_fingerprint.items() if key in named}
        engine.by_fingerprint |= {stream.plan.fingerprint: stream for stream in streams.values()}
        engine.streams, engine.config = streams, engine.config._replace(streams=config.streams, lock=config.lock)
        task = asyncio.create_task(self._retire(engine.dispatcher.switch(pool), self._held))
        self._retiring.add(task)
        task.add_done_callback(self._retiring.discard)
        self._held = held
        log.info("reloaded")

    def _served(self, plan: Plan) -> ServedStream:
        """Return the stream that serves a plan: the running one with its counters, if the two start alike."""
        stream = self._engine.streams.get(plan.name)
        if stream and stream.plan.fingerprint == plan.fingerprint:
            if (plan.periods, plan.spec) != (stream.plan.periods, stream.plan.spec):
                stream.last_stop.trouble = None  # the change may be the remedy. If not, the next trainer finds out
            stream.adopt(plan)
        else:
            stream = ServedStream(plan)
            log.info("%s", stream.headline())
        stream.note(plan.scan_result.notes)
        return stream

    async def _retire(self, pool: Pool, held: contextlib.ExitStack) -> None:
        with held:
            try:
                await self._engine.dispatcher.retire(pool)
            finally:
                await pool.stop()


def _refusal(stream: ServedStream, is_kept: bool, start: Position, reached: Position, has_snapshot: bool) -> Error:
    if not is_kept:
        what, fix = "be removed", "Keep it"
    elif start == (0, 0):
        what = "change from its start on, since its data, its code or its own keys differ"
        fix = (
            "An edit to a file that the past has used changes the past, so put new code in a new file. Restore the "
            f"original, and add an entry to its `changes` with {_first_that_works(stream, reached)}"
        )
    else:
        what, fix = f"change from {show(start)} on", f"Start that change with {_first_that_works(stream, reached)}"
        fix += ", with a margin for the steps until you reload"
        if has_snapshot and not start.offset:
            fix += f". If it is new data, run `batchwell snapshot CONFIG --move {start.epoch} --epoch N`"
    return RequestError(
        f"stream {stream.name!r} would {what}, and a loader has been given its batches up to {show(reached)}, "
        f"counting those that are read ahead. {fix}. Or stop that loader, and wait {GONE_AFTER:g} s. "
        "The streams keep serving as they were.",
        "reload_refused",
    )


def _first_that_works(stream: ServedStream, reached: Position) -> str:
    others = (
        [f"an exclusion from {show(reached)}"] if 0 < reached.offset < stream.history.samples_in(reached.epoch) else []
    )
    if "phases" in stream.plan.spec.source:
        others.append(f"a phase from at = {reached.epoch * stream.samples + reached.offset}")
    epoch = reached.epoch + bool(reached.offset)
    return f"epoch = {epoch} or later" + (f" ({', or '.join(others)}, would work too)" if others else "")
