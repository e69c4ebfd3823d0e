"""A real `batchwell serve`, and clients of it that share no code with batchwell."""

import contextlib
import http.client
import io
import json
import os
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

import msgpack
import numpy as np
import psutil

CAST = Path(__file__).with_name("cast.py")
COMMAND = [sys.executable, "-m", "batchwell_service"]
SHORT_TIMERS = {"read retry": 0.02, "wait frame": 0.1, "respawn": 0.2, "idle": 1.0, "send check": 0.2}


def cast(name, **args):
    """A stream over one of cast.py's datasets."""
    return {"source": {"type": "dataset", "call": f"{CAST}:{name}", "args": args}}


def toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{json.dumps(key)} = {toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(str(value) if isinstance(value, Path) else value)


def write_config(folder, streams, graphs=None, **server):
    path = folder / "config.toml"
    path.write_text(f"server = {toml(server)}\nstreams = {toml(streams)}\ngraphs = {toml(graphs or {})}\n")
    return path


def run(*words, timeout=120, **options):
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, timeout=timeout, **options)


def eventually(condition, timeout=30):
    """For a state of another process that no event announces. Returns the condition's value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the state was never reached"
        time.sleep(0.01)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Served:
    def __init__(self, folder, streams, *, flags=(), env=None, prefix=(), timers=None, **server):
        """`streams` is a dict of them, or a TARGET. `timers` shortens the service's fixed waits, by name."""
        env = {"BATCHWELL_TEST_TIMERS": json.dumps(SHORT_TIMERS | (timers or {})), **(env or {})}
        server = {"workers": 2, "port": 0, **server}
        self.target = write_config(folder, streams, **server) if isinstance(streams, dict) else streams
        self.log_path = folder / f"service-{time.monotonic_ns()}.log"
        self._prefix, self._env = prefix, {**os.environ, **env}
        self._flags = flags if isinstance(streams, dict) else ("--port", 0, "--workers", server["workers"], *flags)
        self.start()

    def start(self, *flags):
        with open(self.log_path, "a") as log:
            command = [*self._prefix, *COMMAND, "serve", *map(str, (self.target, *self._flags, *flags))]
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=self._env)
        self.ready_line = self.process.stdout.readline()
        if not self.ready_line.startswith("batchwell: serving on "):
            self.kill()
            raise AssertionError(self.ready_line + self.log)
        self.url = self.ready_line.split()[-1]
        self.port = int(self.url.rpartition(":")[2])

    def kill(self):
        with self.process:
            self.process.kill()

    def restart(self, *flags):
        self.kill()
        self.start("--port", self.port, *flags)

    def close(self):
        with self.process:
            self.process.terminate()
        assert "Traceback" not in self.log, self.log

    @property
    def log(self):
        return self.log_path.read_text()

    def workers(self):
        return psutil.Process(self.process.pid).children()

    @contextlib.contextmanager
    def request(self, path, headers=None, method="GET", body=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request(method, path, body, headers or {})
            with connection.getresponse() as response:
                yield response

    def get(self, path, status=200, headers=None):
        with self.request(path, headers) as response:
            body = response.read()
            assert response.status == status, body
            return body

    def post(self, path, body, status=200, headers=None):
        """A dict goes as JSON, and JSON comes back parsed."""
        with self.request(path, headers, "POST", json.dumps(body) if isinstance(body, dict) else body) as response:
            answer = response.read()
            assert response.status == status, answer
            return json.loads(answer) if "json" in response.getheader("Content-Type", "") else answer

    def json(self, path, status=200, headers=None):
        return json.loads(self.get(path, status, headers))

    def metric(self, name):
        return next(line["value"] for line in self.json("/metrics?format=json") if line["metric"] == name)

    def stall(self, path):
        """A client that asks and then reads nothing."""
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", self.port))
        client.sendall(f"GET {path} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode())
        return client

    def ws(self, path):
        return f"ws://127.0.0.1:{self.port}{path}"


class Frame:
    """A frame, read as docs/protocol.md describes it and checked against every rule there."""

    def __init__(self, read):
        prefix = read(16)
        magic, header_size, body_size = struct.unpack("<4sIQ", prefix)
        assert magic == b"BWL1"
        packed, padding, body = read(header_size), read(-(16 + header_size) % 64), read(body_size)
        assert not any(padding) and len(body) == body_size
        self.bytes = prefix + packed + padding + body
        self.header = msgpack.unpackb(packed, strict_map_key=False)
        self.type = self.header["type"]
        self.data, end = dict(self.header.get("values", {})), 0
        for entry in self.header.get("arrays", []):
            at, rows = entry["offset"], []
            dtype = np.dtype("uint16" if entry["dtype"] == "bfloat16" else entry["dtype"])
            assert at % 64 == 0 and not any(body[end:at])
            for shape in entry.get("shapes") or [entry["shape"]]:
                rows.append(np.frombuffer(body, dtype, int(np.prod(shape)), at).reshape(shape))
                at += rows[-1].nbytes
            self.data[entry["name"]] = rows if "shapes" in entry else rows[0]
            end = max(end, at)
        assert end == body_size


def frames(data, waits=False):
    file, found = io.BytesIO(data), []
    while file.tell() < len(data):
        found.append(Frame(file.read))
    return [frame for frame in found if waits or frame.type != "wait"]


def next_frame(read):
    while (frame := Frame(read)).type == "wait":
        pass
    return frame
