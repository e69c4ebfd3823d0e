"""The fleet of replicas: starts and stops them, tracks which are live, and checks that they serve the same data."""

import asyncio
import contextlib
import hashlib
import itertools
import logging
import re
import ssl
import time
from typing import Any

import aiohttp

from batchwell._transport.remote_stream import SAMPLE_DIGEST_HEADER, Description, differ, parse_description
from batchwell.errors import ConfigError, Error, Unavailable, from_wire
from batchwell_service.cluster.agreement import check_agreement
from batchwell_service.cluster.placement import fit
from batchwell_service.cluster.shipment import Shipment
from batchwell_service.config.settings import Config
from batchwell_service.streams.reloading import already_running

log = logging.getLogger("batchwell")

WITH_SAMPLE_DIGEST = {SAMPLE_DIGEST_HEADER: "?"}
_INTERVAL, _ANSWER_TIME, _PLACE_TIME = 0.5, 3.0, 90.0
_UNPLACED = "Ray has yet to place it, or its node does not answer"


class Member:
    """What the head knows about one replica."""

    def __init__(self, number: int, actor: Any) -> None:
        self.number, self.actor = number, actor
        self.url: str | None = None
        self.node: str | None = None
        self.problem: str | None = _UNPLACED  # None while the replica is live
        self.is_wrong = False  # True if the problem is an error, False if the replica may still come up
        self.watch: asyncio.Task[None] | None = None


class Fleet:
    def __init__(self, ray: Any, shipment: Shipment, config: Config) -> None:
        from batchwell_service.cluster.replica import Replica

        self._ray, self._shipment, self._grace = ray, shipment, config.server.grace_seconds
        self.workers: int = shipment.server["workers"]
        devices = [node.device or "" for graph in config.graphs.values() for node in graph.nodes.values()]
        gpus = max((int(device[5:] or 0) + 1 for device in devices if device.startswith("cuda")), default=0)
        options = {"num_cpus": self.workers, "num_gpus": gpus, "max_restarts": -1, "scheduling_strategy": "SPREAD"}
        self._make = ray.remote(**options)(Replica).remote
        self.members: dict[int, Member] = {}
        self._leaving: set[asyncio.Task[None]] = set()
        self._changed = asyncio.Event()
        self._first: tuple[str | None, dict[str, Description], list[str]] | None = None
        self._turns = itertools.count()
        self._is_reloading = False
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=_pinned(shipment.tls.get("tls_cert"))),
            headers={"Authorization": f"Bearer {shipment.token}"} if shipment.token else {},
            timeout=aiohttp.ClientTimeout(sock_connect=_ANSWER_TIME),
            auto_decompress=False,
        )

    @property
    def live(self) -> list[Member]:
        return [member for member in self.members.values() if not member.problem]

    def any_live(self) -> Member:
        if not (live := self.live):
            raise Unavailable("no replica is live. See /v1/status.", "no_workers" if self._first else "starting")
        return live[next(self._turns) % len(live)]

    def scale(self, count: int) -> None:
        if count > len(self.members):
            fit(self._ray.nodes(), count, self.workers)
        while len(self.members) < count:
            number = next(number for number in itertools.count() if number not in self.members)
            member = self.members[number] = Member(number, self._make(self._shipment))
            member.watch = asyncio.create_task(self._watch(member))
        for member in sorted(self.members.values(), key=lambda member: (bool(member.problem), member.number))[count:]:
            self._leaving.add(task := asyncio.create_task(self._dismiss(self.members.pop(member.number))))
            task.add_done_callback(self._leaving.discard)

    async def started(self) -> None:
        """Wait until all replicas are live. Placement by Ray has a time limit, but opening the data has none."""
        deadline = time.monotonic() + _PLACE_TIME
        while len(self.live) < len(self.members):
            for member in self.members.values():
                if member.is_wrong:
                    raise ConfigError(f"the replica on {member.node or 'a node'}: {member.problem}")
                if member.node is None and time.monotonic() > deadline:
                    free = self._ray.available_resources()
                    raise ConfigError(
                        f"Ray has not placed a replica in {_PLACE_TIME:g} s: other jobs leave {free.get('CPU', 0):g} "
                        f"CPUs and {free.get('GPU', 0):g} GPUs free. Use fewer replicas or workers."
                    )
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), max(deadline - time.monotonic(), 1))

    async def stop(self) -> None:
        self.scale(0)
        await asyncio.gather(*self._leaving)
        await self.session.close()

    async def reload(self, shipment: Shipment, is_dry_run: bool) -> dict[str, Any]:
        """Ship the config and the code again, and reload the live replicas if all agree. Return one's answer.

        A replica that misses the reload, or that Ray restarts later, has the old version. `_hear` replaces it.
        """
        if self._is_reloading:
            raise already_running()
        live = self.live or [self.any_live()]  # which raises if there is none
        self._is_reloading, shipment = True, shipment._replace(version=self._shipment.version + 1)
        try:
            await self._stage(live, shipment)
            answers = await self._reload_each(live, True)
            if errors := [answer for answer in answers.values() if isinstance(answer, Error)]:
                raise errors[0]
            check_agreement({f"{member.number} on {member.node}": answer for member, answer in answers.items()})
            if not is_dry_run:
                answers = await self._reload_each(live, False)
                done = {member: answer for member, answer in answers.items() if not isinstance(answer, Error)}
                if not done:
                    raise answers[live[0]]
                await asyncio.gather(*(m.actor.reloaded.remote(shipment.version) for m in done), return_exceptions=True)
                self._shipment, self._first, answers = shipment, None, done
                with contextlib.suppress(aiohttp.ClientError, TimeoutError):  # later replicas are compared with this
                    self._first = await self._describe(next(iter(done)))
            return dict(next(iter(answers.values())))
        finally:
            self._is_reloading = False
            await self._stage(live, self._shipment)

    async def _stage(self, members: list[Member], shipment: Shipment) -> None:
        """An actor that is lost fails here, and then fails its reload too, which is where that is reported."""
        staging = asyncio.gather(*(member.actor.stage.remote(shipment) for member in members), return_exceptions=True)
        await asyncio.wait([staging], timeout=_PLACE_TIME)

    async def _reload_each(self, members: list[Member], is_dry_run: bool) -> dict[Member, Any]:
        """Return each replica's answer to a reload, or its Error."""

        async def ask(member: Member) -> Any:
            try:
                async with self.session.post(f"{member.url}/v1/reload?dry_run={str(is_dry_run).lower()}") as response:
                    answer = await response.json()
            except aiohttp.ClientError as error:
                return Unavailable(f"the replica on {member.node} was lost in the reload: {error!r}.", "replica_lost")
            return answer if response.ok else from_wire(answer["error"])

        return dict(zip(members, await asyncio.gather(*map(ask, members)), strict=True))

    async def get(self, url: str | None, path: str, describes: bool = False) -> Any:
        """GET JSON from a replica.

        With `describes`, ask for the sample digest too. That runs user code, so the request then has no timeout.
        """
        asking = self.session.get(
            f"{url}{path}", headers=WITH_SAMPLE_DIGEST if describes else {}, raise_for_status=True
        )
        async with asyncio.timeout(None if describes else _ANSWER_TIME), asking as response:
            return await response.json()

    async def gather(self, path: str) -> list[tuple[Member, Any]]:
        """GET `path` from every live replica, and return the answers that arrive in time."""
        live = self.live
        answers = await asyncio.gather(*(self.get(member.url, path) for member in live), return_exceptions=True)
        return [pair for pair in zip(live, answers, strict=True) if not isinstance(pair[1], BaseException)]

    async def _watch(self, member: Member) -> None:
        """Poll a replica's state until cancelled. Polling is needed because Ray restarts an actor without notice."""
        while True:
            asking = asyncio.ensure_future(member.actor.state.remote())
            try:
                if not (await asyncio.wait([asking], timeout=_ANSWER_TIME))[0]:
                    self._note(member, _UNPLACED)
                await self._hear(member, await asking)
            except self._ray.exceptions.RayError as error:
                last = str(error).strip().splitlines()[-1]
                is_final = "creation task" in str(error)
                hint = " Is this version of batchwell installed on every node?" if is_final else ""
                member.node = member.node or "".join(re.findall(r"ip=([^,)]+)", str(error))[:1]) or None
                self._note(member, f"its actor was lost: {last}{hint}", is_final)
            except (aiohttp.ClientError, TimeoutError) as error:
                self._note(member, f"{member.url} cannot be reached from here: {error!r}", not self._first)
            finally:
                asking.cancel()
            await asyncio.sleep(_INTERVAL)

    async def _hear(self, member: Member, state: dict[str, Any]) -> None:
        """Record a replica's state. Before it counts as live, compare it with the first replica that served."""
        is_new, member.node, member.url = member.url != state["url"], state["node"], state["url"]
        if state["version"] < self._shipment.version and not self._is_reloading:
            self._note(member, "it has the config from before a reload, and is started again")
            self._ray.kill(member.actor)
            member.actor, member.url = self._make(self._shipment), None
        elif not member.url:
            self._note(member, state["problem"] or "it is starting", bool(state["problem"]))
        elif is_new or member.problem:
            member.problem = member.problem or "it is starting"
            _, streams, graphs = described = await self._describe(member)
            node, ours, our_graphs = self._first = self._first or described
            differences = [differ(ours[name], theirs) for name, theirs in streams.items() if name in ours]
            difference = next(filter(None, differences), None) or (graphs != our_graphs and "their models differ.")
            self._note(
                member, f"it differs from the one on {node}: {difference}" if difference else None, bool(difference)
            )

    async def _describe(self, member: Member) -> tuple[str | None, dict[str, Description], list[str]]:
        """Return a replica's node, its streams, and the fingerprints of its graphs."""
        streams = await self.get(member.url, "/v1/streams?fields=false", True)
        graphs = [each["fingerprint"] for each in await self.get(member.url, "/v1/graphs")]
        return member.node, {each["name"]: parse_description(each) for each in streams}, graphs

    def _note(self, member: Member, problem: str | None, is_wrong: bool = False) -> None:
        if problem != member.problem:
            level = logging.ERROR if is_wrong else logging.INFO if member.problem else logging.WARNING
            log.log(level, "replica %d on %s: %s", member.number, member.node, problem or f"serving on {member.url}")
        member.problem, member.is_wrong = problem, is_wrong
        self._changed.set()

    async def _dismiss(self, member: Member) -> None:
        """Ask a replica to stop cleanly, and then kill its actor."""
        assert member.watch
        member.watch.cancel()
        with contextlib.suppress(self._ray.exceptions.RayError, TimeoutError):
            await asyncio.wait_for(member.actor.stop.remote(), self._grace + 1 if member.problem != _UNPLACED else 0.1)
        self._ray.kill(member.actor)


def _pinned(pem: bytes | None) -> aiohttp.Fingerprint | bool:
    """Return an `ssl` option for aiohttp that accepts only the certificate in `pem`.

    Replicas use the head's own certificate, so its host name and authority need not be checked.
    """
    leaf = re.search(rb"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", pem or b"", re.S)
    return aiohttp.Fingerprint(hashlib.sha256(ssl.PEM_cert_to_DER_cert(leaf[0].decode())).digest()) if leaf else True
