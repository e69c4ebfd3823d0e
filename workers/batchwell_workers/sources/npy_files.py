"""Reads the headers of .npy and .npz files, and finds where their arrays lie."""

import math
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from batchwell.errors import ConfigError, counted
from batchwell_workers.formats import array_formats, npy
from batchwell_workers.sources.named_arrays import Outline
from batchwell_workers.storage.index import IndexBuilder

_ZIP_ENTRY = struct.Struct("<26xHH")  # a local header ends with the sizes of the name and of the extra field
BLOCK = 4 << 20
_NO_HEADER = (
    "is not a whole .npy or .npz file: it has no header, like a file that numpy.memmap wrote. If it holds tokens, "
    'as those of OLMo and Dolma do, use type = "tokens" with a dtype. Otherwise save its array with numpy.save'
)
_DAMAGED = (ValueError, EOFError, OSError, zipfile.BadZipFile, zlib.error, struct.error, RuntimeError)


class Saved(NamedTuple):
    """The location and the header of one array in a .npy or .npz file."""

    path: Path
    member: zipfile.ZipInfo | None
    outline: Outline
    fortran: bool
    header_size: int


def read_outlines(path: Path, index: IndexBuilder) -> dict[str, Saved]:
    """Return the arrays of a .npy or .npz file by name. Only their headers are read."""
    try:
        with open(path, "rb") as file:
            head = os.pread(file.fileno(), array_formats.HEAD_SIZE, 0)
            if head and not head.startswith((b"PK", npy.MAGIC[: len(head)])):
                raise ConfigError(f"{path} {array_formats.describe(head, path) or _NO_HEADER}.")
            if not head.startswith(b"PK"):
                return {path.stem: _read_npy(file, path, index)}
            found = {}
            with zipfile.ZipFile(file) as archive:
                for member in archive.infolist():
                    if member.filename.endswith(".npy"):
                        with archive.open(member) as inside:
                            found[member.filename[:-4]] = _read_header(inside, path, member, member.file_size)
            if not found:
                raise ValueError("it is a zip file with no array in it")
            return found
    except _DAMAGED as error:
        if re.search("descriptor: '.(f1|g2)'", str(error)):  # what libraries that add dtypes to NumPy write
            raise ConfigError(f"{path} holds float8 or bfloat16, which NumPy lacks. Save it as float32.") from None
        raise ConfigError(f"{path} is not a whole .npy or .npz file: {error}. Save or copy it again.") from None


def _read_npy(file: IO[bytes], path: Path, index: IndexBuilder) -> Saved:
    size = os.fstat(file.fileno()).st_size
    saved = _read_header(file, path, None, size)
    dtype, shape, _ = saved.outline
    if not dtype.hasobject and (extra := size - saved.header_size - math.prod(shape) * dtype.itemsize):
        index.note(
            f"left out the last {counted(extra, 'byte')} of {path.name}, after its array of shape {shape}. If arrays "
            "were appended to the file, only the first is served: save each in a file of its own."
        )
    return saved


def _read_header(file: IO[bytes], path: Path, member: zipfile.ZipInfo | None, size: int) -> Saved:
    header = npy.read_header(file, size, member.filename if member else "it")
    return Saved(path, member, Outline(header.dtype, header.shape), header.is_fortran, header.size)


def member_start(path: Path, member: zipfile.ZipInfo) -> int:
    """Return the offset of a member's stored bytes in its .npz file."""
    with open(path, "rb") as file:
        sizes = _ZIP_ENTRY.unpack(os.pread(file.fileno(), _ZIP_ENTRY.size, member.header_offset))
    return member.header_offset + _ZIP_ENTRY.size + sum(sizes)


def member_blocks(path: Path, member: zipfile.ZipInfo) -> Iterator[bytes]:
    """Yield a member's unpacked bytes. Its checksum is checked after the last block."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open(member) as file:
            while block := file.read(BLOCK):
                yield block
    except _DAMAGED as error:
        raise ConfigError(f"{member.filename} in {path} is damaged: {error}. Save or copy it again.") from None
