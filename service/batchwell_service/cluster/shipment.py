"""What is shipped to a replica: the config, its snapshot, the user's code, the token and the certificate."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from batchwell.errors import ConfigError
from batchwell_service.config.settings import CODE_KEYS, Config, Document
from batchwell_workers.usercode import code_snapshot

MAX_CODE = 64 << 20
_MOST_LINKS = 10_000  # symlinks in each folder of the mirror


class Shipment(NamedTuple):
    tables: dict[str, Any]
    root: str
    server: dict[str, Any]
    code: dict[str, bytes]  # by absolute path
    tls: dict[str, bytes]  # by server key
    token: str | None
    lock: bytes | None
    version: int = 0  # counts the reloads

    def unpack(self, folder: Path, host: str) -> dict[str, Any]:
        """Write the shipped files into `folder`, and return the request that starts the replica's service.

        `folder` must be private, and must last as long as the service.
        """
        server, tables, root = self.server | {"host": host}, self.tables, Path(self.root)
        for key, data in self.tls.items():
            (folder / key).write_bytes(data)
            server[key] = str(folder / key)
        if not (root.is_dir() and all(_holds(path, data) for path, data in self.code.items())):
            self._mirror(folder / "mirror")
            tables = _map_calls(tables, lambda call: f"{folder}/mirror{call}" if os.path.isabs(call) else call)
            root = folder / "mirror" / root.relative_to("/")
        if self.lock is not None:
            (folder / "lock").write_bytes(self.lock)
        given = {"config": tables, "root": str(root), "lock": None if self.lock is None else str(folder / "lock")}
        return given | {"server": server, "token": self.token, "pickled_objects": None}

    def _mirror(self, top: Path) -> None:
        """Write the shipped code under `top`, with symlinks to this node's other files beside it.

        The links let relative paths still reach the node's data.
        """
        files = {top / path.lstrip("/"): data for path, data in self.code.items()}
        folders = {top / self.root.lstrip("/"), *(file.parent for file in files)}
        folders |= {parent for folder in folders for parent in folder.parents if parent.is_relative_to(top)}
        for folder in sorted(folders):
            folder.mkdir(exist_ok=True)
            with contextlib.suppress(OSError), os.scandir(Path("/", folder.relative_to(top))) as entries:
                for entry in itertools.islice(entries, _MOST_LINKS):
                    if (link := folder / entry.name) not in folders and link not in files:
                        link.symlink_to(entry.path)
        for file, data in files.items():
            file.write_bytes(data)


def pack(document: Document, config: Config, workers: int, token: str | None) -> Shipment:
    server, root = config.server, config.root.resolve()
    tables = {key: table for key, table in document.tables.items() if key != "server"}
    calls: list[str] = []
    tables = _map_calls(tables, lambda call: _anchored(call, root, calls))
    code = {str(file): code_snapshot.read(file) for call in calls for file in _files(call, root)}
    if (size := sum(map(len, code.values()))) > MAX_CODE:
        raise ConfigError(
            f"the user code has {size} bytes, and at most {MAX_CODE} are shipped. Install it on the nodes."
        )
    tls = {key: Path(path).read_bytes() for key in ("tls_cert", "tls_key") if (path := getattr(server, key))}
    own = {"workers": workers, "port": 0, "log_metrics": "0", "runs": os.devnull}  # the head stores the runs
    return Shipment(tables, str(root), msgspec.structs.asdict(server) | own, code, tls, token, document.lock)


def _map_calls(node: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of a config with `change` applied to each key that names code, except inside arguments."""
    if isinstance(node, list):
        return [_map_calls(item, change) for item in node]
    if not isinstance(node, dict):
        return node
    changed = dict(node)
    for key, item in node.items():
        if key in CODE_KEYS and isinstance(item, str):
            changed[key] = change(item)
        elif key not in ("args", "template_args", "fields", "types"):
            changed[key] = _map_calls(item, change)
    return changed


def _anchored(call: str, root: Path, calls: list[str]) -> str:
    """Return `call` with its file's path resolved, and append it to `calls`. Files are shipped under that path."""
    place, _, name = call.strip().rpartition(":")
    calls.append(f"{(root / os.path.expanduser(place)).resolve()}:{name}" if place.endswith(".py") else call)
    return calls[-1]


def _files(call: str, root: Path) -> Iterator[Path]:
    """Yield the source files that `call` needs. They are found by reading, since the head never imports user code."""
    place = call.strip().rpartition(":")[0]
    stems = itertools.accumulate(place.split("."), lambda stem, part: stem / part, initial=root)
    modules = (
        [file for stem in list(stems)[1:] for file in (stem / "__init__.py", Path(f"{stem}.py"))]
        if "/" not in place
        else []
    )
    for file in filter(Path.is_file, [Path(place)] if place.endswith(".py") else modules):
        packages = list(itertools.takewhile(Path.is_file, (parent / "__init__.py" for parent in file.parents)))
        for entry in (file, *packages):
            yield from code_snapshot.reachable(
                entry, [file.parent, *(package.parents[1] for package in packages[-1:]), root]
            )


def _holds(path: str, data: bytes) -> bool:
    try:
        return Path(path).read_bytes() == data
    except OSError:
        return False
