"""A service among misbehaving clients: connections that idle or dribble, and answers that are never read."""

import contextlib
import resource
import socket
import tempfile
import threading
import time
from pathlib import Path

import psutil

import batchwell
import harness

LOW_ULIMIT = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh"]
CODE = """
import numpy as np

class Data:
    def __len__(self):
        return 100_000

    def __getitem__(self, id):
        return np.full(1 << 20, id % 251, np.uint8)

def inflate(request):
    return {"text": "x" * request["size"]}
"""
CONFIG = """
[server]
memory = "256MiB"

[streams.default]
source = { type = "dataset", call = "crowd_code.py:Data" }
batch_size = 8

[graphs.inflate.nodes.only]
call = "crowd_code.py:inflate"
"""


def request(method, path, body=b"", length=None):
    size = len(body) if length is None else length
    return f"{method} {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {size}\r\n\r\n".encode() + body


# What each kind of client sends at first. Every further byte that dribbles in leaves the request incomplete.
IDLERS = {
    "nothing": b"",
    "headers": b"GET /v1/streams HTTP/1.1\r\nHost: 127.0.0.1\r\nX-Slow: ",
    "body": request("POST", "/v1/runs/slow/metrics", length=1 << 20),
}


class Crowd(contextlib.ExitStack):
    """Clients that connect, send their opening bytes, and never read. With `dribbles`, single bytes follow."""

    def __init__(self, port, openings, dribbles=False):
        super().__init__()
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        self.clients, self._stop = [], threading.Event()
        for opening in openings:
            self.clients.append(client := self.enter_context(socket.socket()))
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            client.connect(("127.0.0.1", port))
            with contextlib.suppress(ConnectionError):
                client.sendall(opening)
        if dribbles:
            (thread := threading.Thread(target=self._dribble)).start()
            self.callback(thread.join)
            self.callback(self._stop.set)

    def _dribble(self):
        while not self._stop.wait(0.2):
            for client in self.clients:
                with contextlib.suppress(OSError):
                    client.send(b"x")


@contextlib.contextmanager
def service(prefix=()):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "crowd_code.py").write_text(CODE)
        (config := Path(folder, "crowd.toml")).write_text(CONFIG)
        with harness.command_line_service(config, "--port", 0, "--workers", 2, prefix=prefix) as (process, url):
            yield psutil.Process(process.pid), url, int(url.rpartition(":")[2])


def first_batch(url, seed):
    started = time.monotonic()
    with batchwell.Loader(url, seed=seed) as loader:
        next(iter(loader))
        return time.monotonic() - started


def idlers(given):
    print("\nSeconds to a new trainer's first batch, behind 1,000 connections, under ulimit -n 256")
    for name, opening in IDLERS.items():
        with service(LOW_ULIMIT) as (_, url, port):
            alone = first_batch(url, 1)
            with Crowd(port, [opening] * 1000, dribbles=bool(opening)):
                print(f"  that send {name:8} {first_batch(url, 2):.2f}  (alone {alone:.2f})")


def unread_batches(given):
    print("\nSeconds to a new trainer's first batch, behind 200 clients that never read their 8 MiB batches")
    for delay in (0, 0.5, 1, 3):
        openings = [request("GET", f"/v1/streams/default/batches?seed={seed}") for seed in range(200)]
        with service() as (_, url, port), Crowd(port, openings):
            time.sleep(delay)
            print(f"  {delay:3} s after them  {first_batch(url, 1000):.2f}")


def unread_answers(given):
    with service() as (process, _, port):
        before, peak = process.memory_info().rss, 0
        with Crowd(port, [request("POST", "/v1/graphs/inflate", b'{"size": 10000000}')] * 200):
            for _ in range(int(given.seconds * 20)):
                time.sleep(0.05)
                peak = max(peak, process.memory_info().rss)
    print(
        f"\nResident MiB of the service, with 200 unread answers of 10 MB: {before >> 20} before, {peak >> 20} at most"
    )


if __name__ == "__main__":
    harness.run_parts(harness.arguments(__doc__), idlers, unread_batches, unread_answers)
