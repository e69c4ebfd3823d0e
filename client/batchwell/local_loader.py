"""`local()`: a Loader in a DataLoader's place, over a private service."""

import os
import secrets
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from batchwell import parcel
from batchwell.errors import ConfigError
from batchwell.habits import in_our_words, unknown_argument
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
    shuffle: bool | None = None,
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
    _check_dataset(dataset)
    options = in_our_words({**options, "batch_size": batch_size, "shuffle": shuffle})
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


def _check_dataset(dataset: Any) -> None:
    if isinstance(dataset, str | os.PathLike):
        raise ConfigError(f"local() takes a dataset object. For the path {dataset!r}, use batchwell.serve().")
    if type(dataset) is dict and dataset and 0 not in dataset:
        raise ConfigError("the dataset is a dict without the key 0. Save named arrays as a .npz, and serve that.")
    if not (hasattr(type(dataset), "__len__") and hasattr(type(dataset), "__getitem__")):
        fix = "Serve what can only be iterated as a generator source."
        fix = f"Make one, as {dataset.__name__}(...)." if isinstance(dataset, type) else fix
        fix = "Pass its .dataset." if hasattr(dataset, "dataset") else fix
        raise ConfigError(f"local() needs an object with __len__ and __getitem__, not {dataset!r:.80}. {fix}")


def _check_options(options: Mapping[str, Any]) -> None:
    """Refuse a bad argument before any process is started."""
    known = [*(Loader.__init__.__kwdefaults__ or ()), *_SERVER_KEYS, *_STREAM_KEYS]
    known.remove("token")
    for name in options:
        if name not in known:
            raise unknown_argument("local()", name, known)
    Loader("127.0.0.1", **options)
