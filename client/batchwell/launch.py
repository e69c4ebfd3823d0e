"""`serve()` and `local()`: a service as a child process, which is started here and never imported."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import IO, Any, Self

from batchwell import parcel
from batchwell.errors import ConfigError, ServiceError, from_wire, suggest
from batchwell.loader import Loader

_LAST_RESORT = 60.0  # seconds; the service stops itself within its own `grace`


class Service:
    """A running child service. It stops on `close`, and when this process ends in any way."""

    def __init__(self, request: Mapping[str, Any], objects: IO[bytes] | None = None) -> None:
        if sys.platform == "win32":
            raise ConfigError("the service runs on Linux and macOS. From Windows, use a Loader, or WSL.")
        descriptors = [objects.fileno()] if objects else []
        try:
            line = json.dumps(_plain({**request, "parcel": descriptors[0] if objects else None}))
        except (TypeError, RecursionError) as error:
            raise ConfigError(f"the config holds something that a config file could not: {error}") from None
        self._owner = os.getpid()
        # Its own session: a Ctrl-C in a notebook or a terminal is for the trainer alone.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "batchwell_service.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=descriptors,
            start_new_session=True,
        )
        try:
            self.url = self._start(line)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc: object) -> None:
        self.close()

    @property
    def pid(self) -> int:
        return self._process.pid

    def wait(self) -> int:
        """Until it has ended. Gives its exit status."""
        return self._process.wait()

    def close(self) -> None:
        if self._owner != os.getpid():
            return
        with contextlib.suppress(BrokenPipeError), self._process as process:
            process.terminate()
            try:
                process.wait(_LAST_RESORT)
            except subprocess.TimeoutExpired:
                process.kill()

    def _start(self, line: str) -> str:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(line.encode() + b"\n")
            self._process.stdin.flush()
        answer = self._process.stdout.readline()
        if not answer:
            raise ServiceError(f"the service ended with status {self._process.wait()} before it was ready.")
        reply = json.loads(answer)
        if "error" in reply:
            raise from_wire(reply["error"])
        return str(reply["url"])


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        if odd := [key for key in value if not isinstance(key, str)]:  # JSON would turn it into text
            raise TypeError(f"the key {odd[0]!r:.80}, which is not text. For live objects, use batchwell.local().")
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"{value!r:.80}. For live objects, use batchwell.local().")


def serve(config: str | os.PathLike[str] | Mapping[str, Any], **server: Any) -> Service:
    """Run a service for the length of a `with` block.

    `config` is a dict shaped like a config file, or any TARGET of `batchwell serve`. Keywords override
    `[server]` keys. The port is a free one unless it is set.
    """
    return Service({"config" if isinstance(config, Mapping) else "target": config, "server": server})


class _LocalLoader(Loader):
    service: Service | None = None
    dataset: Any = None  # as a DataLoader has it

    def close(self) -> None:
        super().close()
        if self.service:
            self.service.close()


_SERVER_KEYS = ("workers", "memory", "cache", "queue", "sample_timeout")
_STREAM_KEYS = (
    "ragged",
    "version",
    "deterministic",
    "on_error",
    "max_bad",
    "subset",
    "weights",
    "samples",
    "outputs",
    "annotations",
)


def local(
    dataset: Any,
    batch_size: int | None = None,
    *,
    ops: Sequence[Mapping[str, Any] | Callable[..., Any]] = (),
    collate: Callable[..., Any] | None = None,
    collate_fn: Callable[..., Any] | None = None,
    **options: Any,
) -> Loader:
    """A Loader over anything with `__len__` and `__getitem__`, served by a private child service.

    `ops` are op tables or functions of a sample; `collate_fn` is DataLoader's name for `collate`. `options` are
    Loader's and DataLoader's arguments, server keys such as workers and memory, and the other stream keys.
    """
    if isinstance(dataset, str | os.PathLike):
        raise ConfigError(f"local() takes a dataset object. For the path {dataset!r}, use batchwell.serve().")
    if not (hasattr(type(dataset), "__len__") and hasattr(type(dataset), "__getitem__")):
        raise ConfigError(f"local() needs an object with __len__ and __getitem__, not {dataset!r:.80}.")
    options = _in_our_words({**options, "batch_size": batch_size})
    server = {key: options.pop(key) for key in _SERVER_KEYS if key in options}
    stream = {key: options.pop(key) for key in _STREAM_KEYS if key in options}
    objects: dict[str, Any] = {}

    def send(name: str, value: Any) -> str:
        objects[name] = value
        return f"{parcel.MODULE}:{name}"

    def tables(prefix: str, ops: Any) -> Any:
        if not isinstance(ops, list | tuple):
            return ops
        return [{"op": "call", "call": send(f"{prefix}{at}", op)} if callable(op) else op for at, op in enumerate(ops)]

    stream["source"] = {"type": "dataset", "call": send("dataset", dataset)}
    stream["ops"] = tables("op", ops)
    if isinstance(outputs := stream.get("outputs"), Mapping):
        stream["outputs"] = {name: tables(f"output{at}_", ops) for at, (name, ops) in enumerate(outputs.items())}
    if collate or collate_fn:
        stream["collate"] = send("collate", collate or collate_fn)

    token = secrets.token_urlsafe()  # loopback is open to every user of this machine
    _check_options(options)
    private = {"host": "127.0.0.1", "port": 0, "tls_cert": "", "tls_key": ""}
    request = {"config": {"streams": {"default": stream}}, "server": server | private, "token": token}
    with parcel.pack(objects) as file:
        service = Service(request, file)
    loader = _LocalLoader(service.url, token=token, **options)
    loader.service, loader.dataset = service, dataset
    weakref.finalize(loader, service.close)  # a notebook's cell that is run again drops its loader
    return loader


_NOT_NEEDED = {
    "sampler": "Ranks and shuffling are built in; for others, see `weights` and `subset`.",
    "batch_sampler": "Use batch_size, and a `collate_fn` or the `pad` op for rows of unequal length.",
    "worker_init_fn": "The random generators are seeded for each sample; open files on first use in __getitem__.",
    "generator": "Use seed.",
}


def _in_our_words(options: dict[str, Any]) -> dict[str, Any]:
    """DataLoader's arguments, as ours."""
    for name, fix in _NOT_NEEDED.items():
        if options.pop(name, None) is not None:
            raise ConfigError(f"local() has no argument {name!r}. {fix}")
    options.pop("persistent_workers", None)  # they always are
    workers, last = options.pop("num_workers", None), "drop" if options.pop("drop_last", False) else None
    for theirs, ours, value in (
        ("num_workers", "workers", 1 if workers == 0 else workers),
        ("drop_last", "last", last),
        ("prefetch_factor", "prefetch", options.pop("prefetch_factor", None)),
    ):
        if value is not None and options.setdefault(ours, value) != value:
            raise ConfigError(f"{theirs} contradicts {ours}. Give one or the other.")
    return options


def _check_options(options: Mapping[str, Any]) -> None:
    """Refuse a bad argument before any process is started."""
    known = [*(Loader.__init__.__kwdefaults__ or ()), *_SERVER_KEYS, *_STREAM_KEYS]
    known.remove("token")
    for name in options:
        if name not in known:
            raise ConfigError(f"local() has no argument {name!r}. {suggest(name, known)}")
    Loader("127.0.0.1", **options)
