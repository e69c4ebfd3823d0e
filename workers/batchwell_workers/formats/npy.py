"""NumPy's .npy format. Nothing is unpickled, and a header is checked before any memory is set aside for its array."""

import io
import math
from typing import IO, Any, NamedTuple

import numpy as np

from batchwell._wire.frame import Array

MAGIC = b"\x93NUMPY"
MAX_HEADER = 1 << 20  # NumPy's own limit is too small for records with hundreds of fields


class Header(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    is_fortran: bool
    size: int  # in bytes, and so the offset of the array


def read_header(file: IO[bytes], size: int, name: str = "it") -> Header:
    """Read the header of a file of `size` bytes. Raises ValueError if it is damaged, or if the array is not whole."""
    version = np.lib.format.read_magic(file)
    read = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
    shape, is_fortran, dtype = read(file, max_header_size=MAX_HEADER)
    if version >= (3, 0) and dtype.names:  # the same as 2.0, but with names in UTF-8
        dtype.names = tuple(field.encode("latin-1").decode() for field in dtype.names)
    needed = file.tell() + math.prod(shape) * dtype.itemsize
    if size < needed and not dtype.hasobject:
        raise ValueError(f"{name} is truncated, at {size} of {needed} bytes")
    return Header(dtype, shape, is_fortran, file.tell())


def read_array(file: IO[bytes], size: int) -> Array:
    """Read the array in a file of `size` bytes. Raises ValueError if it is damaged, or holds Python objects."""
    read_header(file, size)
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False, max_header_size=MAX_HEADER)


def parse(data: bytes) -> Array:
    """Return the array in the bytes of a .npy file."""
    return read_array(io.BytesIO(data), len(data))
