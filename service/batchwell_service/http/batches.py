"""The routes that serve batches: one at a time, by given ids, as an HTTP stream, and over a websocket."""

import asyncio
import contextlib
import functools
import json
from collections.abc import Callable
from urllib.parse import unquote

from aiohttp import WSMsgType, web

from batchwell._loader.job_identity import JOB_HEADER, MAX_JOB_NAME, PROCESS_HEADER
from batchwell._loader.wait_reporter import TRAINER_HEADER
from batchwell._transport.remote_stream import DECODERS_HEADER, OTHER_SAMPLES, SAMPLE_DIGEST_HEADER
from batchwell._transport.shared_memory import TAKEN
from batchwell._wire.address import whole_number
from batchwell._wire.compression import CODEC
from batchwell._wire.frame import pack_head
from batchwell._wire.history import HISTORY_HEADER
from batchwell.errors import ConfigError, Error, RequestError, StreamChanged, Unavailable, no_address, printable
from batchwell_service.engine import Engine
from batchwell_service.http import body, frame_writer, given_ids, query
from batchwell_service.http.connections import Connection
from batchwell_service.http.frame_writer import AnySubscription, FrameWriter
from batchwell_service.http.query import MAX_CREDIT, Query, as_bad_request
from batchwell_service.http.readahead import ReadAhead
from batchwell_service.http.shared_memory import SharedMemoryWriter
from batchwell_service.metrics.trainers import Identity
from batchwell_service.streams.generator_feed import FeedSubscription
from batchwell_service.streams.probes import sample_digest
from batchwell_service.streams.served_stream import ServedStream
from batchwell_service.streams.subscription import AddressRange, Subscription
from batchwell_workers.protocol.timers import timer
from batchwell_workers.protocol.view import VIEW, ViewRequest, is_view

WAIT_INTERVAL = timer("wait frame", 0.5)
MAX_TEXT_MESSAGE = 1024

_CLOSE_TIME = 0.2  # seconds to wait for the end of a closing handshake
_WAIT, _END = pack_head({"type": "wait"}), pack_head({"type": "end"})
_FORMATS = {
    "frame": "application/octet-stream",
    "npz": "application/zip",
    "png": "image/png",
    "json": "application/json",
}
# Without these, nginx buffers all that it is sent, which defeats backpressure.
_HEADERS = {"X-Accel-Buffering": "no", "Cache-Control": "no-store, no-transform"}


def _identity(request: web.Request, gives_ids: bool = False) -> Identity:
    id = printable(request.headers.get(TRAINER_HEADER, "")[:64])
    asks_singly = bool(id) and (gives_ids or DECODERS_HEADER in request.headers)
    process, job = (unquote(request.headers.get(name, "")[:1000]) for name in (PROCESS_HEADER, JOB_HEADER))
    names = printable(process[:64]), printable(job[:MAX_JOB_NAME])
    return Identity(id, request.remote or "", asks_singly, not (asks_singly or gives_ids), *names)


class Credit:
    """How many more batches a trainer will accept. `left` is None if there is no limit."""

    def __init__(self, left: int | None = None) -> None:
        self.left = left
        self.error: Error | None = None

    def add(self, message: str) -> None:
        try:
            amount = whole_number("credit", json.loads(message)["credit"], 0, MAX_CREDIT)
        except (ValueError, KeyError, TypeError, RecursionError):
            form = f'{{"credit": n}}, with n from 0 to {MAX_CREDIT}'
            self.error = RequestError(f"the message {message!r:.80} is not the text {form}.")
            return
        if self.left is not None:
            self.left += amount
            if self.left > MAX_CREDIT:
                self.error = RequestError(f"the unused credit is {self.left}; the limit is {MAX_CREDIT}.")


async def _pump(subscription: AnySubscription, out: FrameWriter, credit: Credit) -> None:
    """Send batches in order, and then `end` or an error."""
    try:
        while not subscription.finished():
            if credit.error:
                raise credit.error
            if credit.left == 0:
                await subscription.wait_for_wake()
            elif await subscription.ready(WAIT_INTERVAL):
                credit.left = credit.left and credit.left - 1
                await out.send_batch(subscription)
            elif not subscription.finished():
                await out.send(_WAIT)
        last = _END
    except Error as error:
        last = pack_head({"type": "error", **error.to_wire()})
    subscription.close()
    await out.send(last)


def _format(given: Query, *others: str) -> str:
    """Return how a single batch is to be encoded."""
    format = given.one_of("format", [*_FORMATS, *others]) or "frame"
    if format != "frame" and given.frames() != "frame":
        raise ConfigError(f"compress is for frames, not for format={format}.")
    return given.frames() if format == "frame" else format


def _content_type(format: str) -> str:
    if is_view(format):
        return "audio/wav" if ViewRequest.of(format).part == "sound" else "application/json"
    return _FORMATS.get(format, _FORMATS["frame"])


async def _send_one(
    request: web.Request, subscription: Subscription, format: str, served: Callable[[], None]
) -> web.StreamResponse:
    """Answer with the subscription's next batch, and then call `served`. If there is no batch, close it."""
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(subscription)
        subscription.finished()
        while not await subscription.ready():
            pass
        response = web.StreamResponse(headers={**_HEADERS, "Content-Type": _content_type(format)})
        response.content_length = len(subscription.pin())
        await response.prepare(request)
        out = FrameWriter(request, frame_writer.bare)
        on_failure.pop_all()
    subscription.on_reset = out.cut
    try:
        await out.send_pinned(subscription, subscription.pin())
    finally:
        # A client that closes right after the last byte looks like one that left early, so both count as served.
        subscription.advance()
        served()
    return response


async def _send_many(request: web.Request, subscribe: Callable[[], AnySubscription]) -> web.StreamResponse:
    """Answer with a stream of frames."""
    response = web.StreamResponse(headers={**_HEADERS, "Content-Type": _FORMATS["frame"]})
    is_chunked = request.version >= (1, 1)  # nginx speaks HTTP/1.0 to its upstream unless told otherwise
    if not is_chunked:
        response.force_close()
    await response.prepare(request)
    with subscribe() as subscription:
        envelope = frame_writer.chunk if is_chunked else frame_writer.bare
        await _pump(subscription, FrameWriter(request, envelope), Credit())
    return response


class BatchRoutes:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._read_ahead = ReadAhead(engine)

    async def _stream(self, request: web.Request) -> ServedStream:
        Connection.of(request).is_subscription = True
        self._engine.check_serving()
        stream, expected = self._engine.stream(request.match_info["name"]), request.headers.get(DECODERS_HEADER)
        if expected and expected != stream.decoders:
            raise StreamChanged(
                f"it decodes with {stream.decoders}, and the other replicas with {expected:.300}, so its batches may "
                "differ from theirs. Install the same versions."
            )
        if (theirs := request.headers.get(SAMPLE_DIGEST_HEADER)) and theirs != await sample_digest(
            self._engine, stream
        ):
            raise StreamChanged(f"it differs from the other replicas: {OTHER_SAMPLES}")
        return stream

    def _subscriber(self, request: web.Request, stream: ServedStream, given: Query) -> Callable[[], AnySubscription]:
        """Validate the request now, and return a function that subscribes once the response has started."""
        format = given.frames()  # ignored for a generator, whose frames are built before the receiver is known
        listed, follows_changes = request.query.get("ids"), HISTORY_HEADER in request.headers
        identity = _identity(request, listed is not None)
        if listed is not None:
            addresses = given_ids.address_range(stream, given_ids.from_query(listed), given, follows_changes)
        elif feed := self._engine.feeds.get(stream.name):
            return functools.partial(FeedSubscription, feed, given.generator_steps(feed), identity)
        else:
            addresses = given.address_range(stream, follows_changes)
        return functools.partial(Subscription, self._engine, stream, addresses, format, identity=identity)

    async def one(self, request: web.Request) -> web.StreamResponse:
        stream, step = await self._stream(request), request.match_info.get("step")
        if stream.plan.is_generator:
            raise no_address(stream.name, "give a step")
        with as_bad_request():
            of_view = query.VIEW if request.query.get("format") == VIEW else ()
            known = (*query.ADDRESS, "format", *of_view, *(() if step else query.POSITION))
            given = Query(request.query.items(), known)
            format = given.view().as_format() if _format(given, VIEW) == VIEW else _format(given)
            is_preview = format == "json" or is_view(format)  # it trains nothing, and is not counted as served
            follows_changes = HISTORY_HEADER in request.headers or is_preview
            address = given.address(stream, query.to_number("step", step) if step else None, follows_changes)
            stream.check_unchanged(address, given.only(follows_changes))
            if not address.series.has_step(address.position.offset):
                raise ConfigError(f"offset {address.position.offset} lies in the tail that last=drop leaves out.")
        if is_preview:
            subscription = Subscription(self._engine, stream, AddressRange(*address, steps=1), format, "probe")
            return await _send_one(request, subscription, format, subscription.close)
        subscription = self._read_ahead.subscribe(stream, address, format, _identity(request))
        return await _send_one(
            request, subscription, format, lambda: self._read_ahead.rest(subscription, address, format)
        )

    async def by_ids(self, request: web.Request) -> web.StreamResponse:
        """Serve the batch of the ids in the request's body."""
        asked = await given_ids.read_asked(request)
        stream = await self._stream(request)
        with as_bad_request():
            given = Query([*request.query.items(), *asked.numbers()], (*given_ids.PARAMETERS, "format", "keepalive"))
            format, keeps_alive = _format(given), given.flag("keepalive")
            if keeps_alive and format not in ("frame", CODEC):
                raise ConfigError(f"keepalive is for frames, not for format={format}.")
            wanted = given_ids.address_range(stream, asked, given, HISTORY_HEADER in request.headers)
        del asked  # as Python objects, the ids take several times the memory
        if max(len(wanted.ids), request.content.total_bytes) > body.SMALL:
            # This request holds a part of the bodies' shared budget, so its client may not pause for ever.
            request.app[body.BUDGET].hold(request, len(wanted.ids))
            Connection.of(request).is_subscription = False
        subscribe = functools.partial(
            Subscription, self._engine, stream, wanted, format, identity=_identity(request, True)
        )
        if keeps_alive:
            return await _send_many(request, subscribe)
        return await _send_one(request, subscription := subscribe(), format, subscription.close)

    async def many(self, request: web.Request) -> web.StreamResponse:
        stream = await self._stream(request)
        with as_bad_request():
            given = Query(request.query.items(), (*query.ADDRESS, *query.START_AND_STOP, "format"))
            given.one_of("format", ["frame"])
            subscribe = self._subscriber(request, stream, given)
        return await _send_many(request, subscribe)

    async def websocket(self, request: web.Request) -> web.StreamResponse:
        stream = await self._stream(request)
        with as_bad_request():
            known = (
                (*given_ids.PARAMETERS, "ids") if "ids" in request.query else (*query.ADDRESS, *query.START_AND_STOP)
            )
            given = Query(request.query.items(), (*known, "credit", "shared"))
            credit, subscribe = Credit(given.number("credit", MAX_CREDIT)), self._subscriber(request, stream, given)
        if (shared := request.query.get("shared")) not in (None, self._engine.arena.name):
            raise Unavailable("that arena is another service's. Ask for the stream's description again.", "starting")
        # No heartbeat, because a trainer in a long step answers no ping. No automatic replies, because one could
        # be written in the middle of a frame.
        response = web.WebSocketResponse(
            compress=False,
            autoping=False,
            autoclose=False,
            max_msg_size=MAX_TEXT_MESSAGE + 1,
            timeout=_CLOSE_TIME,
        )
        if not response.can_prepare(request):
            raise RequestError(
                "this route needs a websocket handshake. Behind nginx, pass on the Upgrade and Connection headers."
            )
        await response.prepare(request)
        out = (SharedMemoryWriter if shared else FrameWriter)(request, frame_writer.binary_message)
        with subscribe() as subscription:
            pump = asyncio.create_task(_pump_and_close(subscription, out, credit))
            try:
                await _listen(response, out, credit, subscription)
            finally:
                if out.lock.locked():
                    out.cut()  # cut at once, because the frame's space is freed when this block ends
                pump.cancel()
        if out.said_close:
            out.close()
        await response.close()
        return response


async def _pump_and_close(subscription: AnySubscription, out: FrameWriter, credit: Credit) -> None:
    """Send the batches, and then start the websocket's closing handshake.

    The trainer must close the socket first. Closing it here while credit is still arriving would cause a TCP reset,
    which discards unread frames.
    """
    with contextlib.suppress(ConnectionError):
        await _pump(subscription, out, credit)
        await out.say_close()


async def _listen(
    websocket: web.WebSocketResponse, out: FrameWriter, credit: Credit, subscription: AnySubscription
) -> None:
    """Receive credit and answer pings, until the trainer closes the websocket."""
    async for message in websocket:
        if message.type is WSMsgType.PING:
            async with out.lock:
                await websocket.pong(message.data)
        elif isinstance(out, SharedMemoryWriter) and message.data == TAKEN:
            out.taken()
        elif message.type in (WSMsgType.TEXT, WSMsgType.BINARY):
            was_stuck = credit.left == 0
            credit.add(message.data if message.type is WSMsgType.TEXT else "(binary)")
            if was_stuck or credit.error:
                subscription.wake()
