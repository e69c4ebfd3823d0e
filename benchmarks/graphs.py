"""Latency and requests a second through a chain of three nodes, beside Mosec and LitServe."""

import asyncio
import contextlib
import http.client
import json
import re
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import uvloop

import batchwell
from batchwell._wire.message import pack_message, unpack_message
from harness import arguments, compare, kill_family, run_parts

CHAIN = Path(__file__).with_name("chain.py")
SMALL = {"count": 0, "text": "a short sentence to classify"}
TENSOR = np.zeros(3 * 224 * 224, np.float32)  # 602 KB
CROWD = 32
BOUNDARY = "benchmark-boundary"


@contextlib.contextmanager
def ours(length=3):
    nodes = {f"n{at}": {"call": f"{CHAIN}:step", "after": [f"n{at - 1}"] * bool(at)} for at in range(length)}
    with batchwell.serve({"graphs": {"chain": {"nodes": nodes}}}) as service:
        yield int(service.url.rpartition(":")[2]), "/v1/graphs/chain"


@contextlib.contextmanager
def peer(python, name, *words):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    own = ["--address", "127.0.0.1", "--port", port, "--log-level", "error"] if name == "mosec" else [port, *words]
    with subprocess.Popen([python, CHAIN, name, *own], stdout=subprocess.DEVNULL) as process:
        try:
            yield int(port), "/inference"
        finally:
            kill_family(process.pid)


def exchange(kind, name):
    """A request's type and body in each server's own cheapest form, and how to read its answer."""
    if kind == "small":
        return "application/json", json.dumps(SMALL).encode(), lambda body: json.loads(body)["count"]
    if name == "batchwell":
        frame = pack_message({"tensor": TENSOR}).join()
        return "application/octet-stream", frame, lambda body: unpack_message(body)["tensor"].mean()
    kind, body = "application/octet-stream", TENSOR.tobytes()
    if name == "litserve":
        head = f'--{BOUNDARY}\r\nContent-Disposition: form-data; name="tensor"; filename="t"\r\n\r\n'
        kind, body = f"multipart/form-data; boundary={BOUNDARY}", head.encode() + body + f"\r\n--{BOUNDARY}--".encode()
    return kind, body, lambda body: np.frombuffer(body, np.float32).mean()


class Asker(asyncio.BufferedProtocol):
    """Sends one request again as soon as it is answered, at as little cost as Python allows."""

    def __init__(self, request, latencies):
        self.request, self.latencies, self.buffer = request, latencies, memoryview(bytearray(1 << 20))

    def connection_made(self, transport):
        self.transport = transport
        self.ask()

    def ask(self):
        self.got, self.wanted, self.since = 0, None, time.perf_counter()
        self.transport.write(self.request)

    def get_buffer(self, hint):
        return self.buffer[self.got :]

    def buffer_updated(self, count):
        self.got += count
        if self.wanted is None and (end := (head := bytes(self.buffer[: min(self.got, 512)])).find(b"\r\n\r\n")) > 0:
            if not head.startswith(b"HTTP/1.1 200"):
                sys.exit(f"the server answered {head}")
            self.wanted = end + 4 + int(re.search(rb"content-length: (\d+)", head, re.I)[1])
        if self.got == self.wanted:
            self.latencies.append(time.perf_counter() - self.since)
            self.ask()


async def load(port, request, callers, seconds):
    latencies, loop = [], asyncio.get_running_loop()
    made = [await loop.create_connection(lambda: Asker(request, latencies), "127.0.0.1", port) for _ in range(callers)]
    await asyncio.sleep(1)
    latencies.clear()
    await asyncio.sleep(seconds)
    for transport, _ in made:
        transport.abort()
    return latencies


def first_answer(port, path, kind, body):
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as client:
            client.request("POST", path, body, {"Content-Type": kind})
            if (response := client.getresponse()).status == 200:
                return response.read()
        time.sleep(0.2)
    sys.exit("a server did not start")


def measure(server, name, work, seconds, steps=3):
    """The median microseconds of a lone caller, and the requests a second of a crowd."""
    kind, body, read = exchange(work, name)
    with server as (port, path):
        if read(first_answer(port, path, kind, body)) != steps:
            sys.exit(f"{name} gave a wrong answer")
        head = f"POST {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: {kind}\r\nContent-Length: {len(body)}\r\n\r\n"
        alone, crowd = (uvloop.run(load(port, head.encode() + body, callers, seconds)) for callers in (1, CROWD))
    return statistics.median(alone) * 1e6, len(crowd) / seconds


def chain(given):
    for work, title in (("small", "a small JSON message"), ("large", "a 602 KB tensor")):
        servers = {
            "batchwell": ours,
            "litserve": lambda work=work: peer(given.peers, "litserve", work, "queue"),
            "litserve, fast_queue": lambda work=work: peer(given.peers, "litserve", work, "zmq"),
            "mosec": lambda: peer(given.peers, "mosec"),
        }
        runs = {name: [] for name in servers if name.partition(",")[0] not in given.without}
        for _ in range(given.rounds):
            for name, found in runs.items():
                found.append(measure(servers[name](), name.partition(",")[0], work, given.seconds))
        for at, (what, unit) in enumerate([("median latency alone", "µs"), (f"{CROWD} callers", "requests/s")]):
            replays = {name: iter([run[at] for run in found]).__next__ for name, found in runs.items()}
            compare(f"{title}: {what}", replays, given.rounds, unit)


def hops(given):
    lengths = {
        f"{count} nodes": lambda count=count: measure(ours(count), "batchwell", "small", given.seconds / 2, count)[0]
        for count in (9, 1)
    }
    long, short = compare("a small message, alone", lengths, given.rounds, "µs").values()
    print(f"  each hop adds {statistics.median((a - b) / 8 for a, b in zip(long, short, strict=True)):.0f} µs")


if __name__ == "__main__":
    parser = arguments(__doc__, seconds=4.0)
    parser.add_argument("--peers", default=sys.executable, help="a Python that has mosec, litserve and numpy")
    parser.add_argument("--without", nargs="+", default=[], choices=["mosec", "litserve"])
    run_parts(parser, chain, hops)
