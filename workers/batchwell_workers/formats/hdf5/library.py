"""The calls into h5py that the other modules share. h5py is an extra, so it is imported on first use."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from batchwell.errors import ConfigError
from batchwell_workers.formats import array_formats
from batchwell_workers.runtime import extras
from batchwell_workers.storage.folders import Item


@functools.cache  # Python does not remember a failed import, and would search its whole path for each dataset
def _load_plugins() -> None:
    with contextlib.suppress(ImportError):
        __import__("hdf5plugin")  # it adds Blosc, LZ4 and Zstandard


def h5py() -> Any:
    _load_plugins()
    return extras.need("h5py", "hdf5", 'type = "hdf5"')


def open_file(item: Item) -> Any:
    return h5py().File(item.path, "r", locking=False)


@contextlib.contextmanager
def reading(item: Item, dataset: str = "") -> Iterator[None]:
    """Turns h5py's errors into one that names the file, and the dataset if one is being read."""
    try:
        yield
    except (OSError, KeyError, RuntimeError) as error:
        with contextlib.suppress(OSError):
            head = item.head(array_formats.HEAD_SIZE)
            is_hdf5 = head.startswith((b"\x89HDF", b"MATLAB 7.3"))
            if not is_hdf5 and (other := array_formats.describe(head, item.path)):
                raise ConfigError(f"{item} {other}.") from None
        fix = "If it is compressed with a plug-in, pip install hdf5plugin" if dataset else "Save or copy it again"
        raise ConfigError(f"{f'{item} {dataset}'.strip()} cannot be read as HDF5: {error}. {fix}.") from None


def text_attribute(node: Any, name: str) -> str:
    """Return a text attribute of a group or dataset, or "" if it is absent or is not text."""
    value = node.attrs.get(name)
    value = value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
    value = value.decode(errors="replace") if isinstance(value, bytes) else value
    return value if isinstance(value, str) else ""
