"""`local()`: a Loader in a DataLoader's place, over a private service."""

import os
import secrets
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from batchwell import parcel
from batchwell.errors import ConfigError, suggest
from batchwell.launch import Service
from batchwell.loader import Loader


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
