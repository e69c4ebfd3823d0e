"""Sends Python objects from `local()` to its own workers, in an unnamed temporary file.

The file holds the offset of a table, then the parts, then that table of the parts' spans. Arrays are stored outside the
pickle, so that all workers map one copy of them.
"""

import contextlib
import importlib
import inspect
import io
import mmap
import os
import pickle
import re
import sys
import tempfile
import zlib
from collections.abc import Callable, Mapping
from importlib.machinery import SourceFileLoader
from typing import IO, Any

import numpy as np

from batchwell._local import module_origins, module_settings
from batchwell._wire.frame import align
from batchwell.errors import ConfigError

MODULE = "<local>"  # `call = "<local>:NAME"` names one of the pickled objects

_SEARCHED = 1 << 20  # bytes at each end of a pickle


def pack(objects: Mapping[str, Any]) -> IO[bytes]:
    """Write `objects`, and what a worker needs to import their modules, to a temporary file. Return the file."""
    import cloudpickle

    buffers: list[pickle.PickleBuffer] = []
    payload = io.BytesIO()
    try:
        _dump(dict(objects), payload, buffers.append)
    except Exception as error:
        culprit = _culprit(dict(objects), "", cloudpickle.dumps, set())
        raise ConfigError(
            f"{culprit} cannot be sent to the workers: {error}. "
            "Make it on first use, inside __getitem__, instead of holding it beforehand."
        ) from None
    torch = sys.modules.get("torch")
    surroundings = pickle.dumps(
        (
            [os.path.abspath(entry) for entry in sys.path],
            module_origins.capture(),
            list(sys.argv),
            module_settings.capture(),
            torch and str(torch.get_default_dtype()),
        )
    )
    file = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
    spans, at = [], align(8)
    parts: list[bytes | memoryview] = [surroundings, payload.getbuffer(), *(buffer.raw() for buffer in buffers)]
    for part in parts:
        file.seek(at)
        spans.append((at, at + file.write(part)))
        at = align(spans[-1][1])
    file.seek(at)
    file.write(pickle.dumps(spans))
    file.seek(0)
    file.write(at.to_bytes(8, "little"))
    file.flush()
    return file


def unpack(descriptor: int, loader: type[SourceFileLoader]) -> tuple[dict[str, Any], list[str]]:
    """Load what `pack` wrote. Return the objects, and the names of the script's settings that differ here."""
    surroundings, payload, *buffers = _read_parts(descriptor)
    # A module may parse argv as it is imported.
    theirs, modules, sys.argv, scripts, torch_dtype = pickle.loads(surroundings)
    sys.path[:] = theirs + [entry for entry in sys.path if entry not in theirs]
    sys.meta_path.append(module_origins.Finder(modules, loader))
    if torch_dtype not in (None, "torch.float32"):
        torch = importlib.import_module("torch")
        torch.set_default_dtype(getattr(torch, torch_dtype.removeprefix("torch.")))
    objects: dict[str, Any] = pickle.loads(payload, buffers=buffers)
    return objects, module_settings.differing(scripts)


def modules_named(descriptor: int) -> tuple[dict[str, str | None], set[str]]:
    """Return the file of each of the script's modules, and the modules that its objects seem to name.

    This imports nothing. It looks for the names in the pickle's bytes, so text in a data set may add some.
    """
    surroundings, payload, *_ = _read_parts(descriptor)
    files = {name: file for name, (file, _) in pickle.loads(surroundings)[1].items()}
    # Pickle writes a short text as a marker and its length. Long data is left out by searching both ends only.
    ends = bytes(payload[:_SEARCHED]) + bytes(payload[_SEARCHED:][-_SEARCHED:])
    texts = {
        ends[found.end() : found.end() + found[1][0]]
        for found in re.finditer(rb"\x8c(.)(?=[A-Za-z_])", ends, re.DOTALL)
    }
    return files, {text.partition(b".")[0].decode(errors="replace") for text in texts} & files.keys()


def _read_parts(descriptor: int) -> list[memoryview]:
    data = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    return [data[start:end] for start, end in pickle.loads(data[int.from_bytes(data[:8], "little") :])]


class _Checksum:
    """A file that keeps only the checksum of what is written to it."""

    value = 0

    def write(self, data: bytes | pickle.PickleBuffer) -> None:
        self.value = zlib.crc32(data.raw() if isinstance(data, pickle.PickleBuffer) else data, self.value)


def checksum(value: Any) -> int | None:
    """Return a checksum of what `pack` would send, valid only within this process. None if pickling fails."""
    file = _Checksum()
    try:
        _dump(value, file, file.write)
    except Exception:  # a class of the user's may fail in any way
        return None
    return file.value


def classes_by_value(objects: Mapping[str, Any]) -> list[type]:
    """Return the classes that `pack` would send whole, since a worker could not import them."""
    with contextlib.suppress(Exception):  # `pack` explains what cannot be pickled
        return _dump(dict(objects), _Checksum(), lambda array: None)
    return []


def _dump(value: Any, file: io.BytesIO | _Checksum, on_array: Callable[[pickle.PickleBuffer], None]) -> list[type]:
    """Pickle a value, and return the classes that were pickled by value."""
    import cloudpickle

    classes = []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            reduction = _without_copy(value) or super().reducer_override(value)
            if isinstance(value, type) and reduction is not NotImplemented:
                classes.append(value)
            return reduction

    Pickler(file, protocol=5, buffer_callback=on_array).dump(value)
    return classes


def _without_copy(value: Any) -> tuple[Any, ...] | None:
    """Return a pickle reduction that lets workers share a tensor or a memory-mapped array. None for other values.

    By default, a tensor pickles all of its storage and a mapped array all of its file, and each worker gets a copy.
    """
    torch = sys.modules.get("torch")
    if torch and type(value) is torch.Tensor and not vars(value):
        with contextlib.suppress(TypeError, RuntimeError):  # NumPy has no such dtype, layout or device
            return _to_tensor, (value.numpy(),)
    if type(value) is np.memmap and value.filename and value.mode != "c" and os.path.exists(value.filename):
        whole = value
        while isinstance(whole.base, np.memmap):
            whole = whole.base
        if isinstance(whole.base, mmap.mmap) and value.size:
            start = whole.offset + value.ctypes.data - whole.ctypes.data
            return _map_again, (value.filename, value.shape, value.dtype, start, value.strides)
    return None


def _to_tensor(array: Any) -> Any:
    return importlib.import_module("torch").from_numpy(array)


def _map_again(path: str, shape: tuple[int, ...], dtype: Any, start: int, strides: tuple[int, ...]) -> Any:
    return np.ndarray(shape, dtype, np.memmap(path, mode="r"), start, strides)


def _culprit(value: Any, path: str, dumps: Any, seen: set[int]) -> str:
    """Return the path of the innermost part of `value` that cannot be pickled."""
    seen.add(id(value))
    for step, part in _parts(value) if len(seen) < 32 else []:
        if id(part) not in seen:
            try:
                dumps(part)
            except Exception:
                return _culprit(part, path + step if path else step.strip("[']"), dumps, seen)
    return f"{path} (a {type(value).__name__})"


def _parts(value: Any) -> list[tuple[str, Any]]:
    if inspect.isfunction(value):
        with contextlib.suppress(ValueError):  # a closure's cell that is still empty
            used = inspect.getclosurevars(value)
            return [(f" -> {name}", part) for name, part in {**used.globals, **used.nonlocals}.items()]
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list | tuple) else ()
    methods = {name: part for name, part in vars(type(value)).items() if inspect.isfunction(part)}
    members = {**methods, **getattr(value, "__dict__", {})}
    return [*((f"[{key!r}]", part) for key, part in items), *((f".{name}", part) for name, part in members.items())]
