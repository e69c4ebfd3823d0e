"""Finds the dtype and the position of the tokens in a token file, and refuses files of other formats."""

import codecs
import re
import struct
import zlib
from typing import Any, NamedTuple

import numpy as np

from batchwell.errors import ConfigError
from batchwell_workers.formats import npy
from batchwell_workers.sources.npy_files import read_outlines
from batchwell_workers.storage.folders import Item, Span, local_item
from batchwell_workers.storage.index import IndexBuilder

MEGATRON_MAGIC = b"MMIDIDX\0\0"

_HEAD = 4096
_LLM_C_DTYPES, _LLM_C_HEADER = {20240520: "uint16", 20240801: "uint32"}, 1024  # by the file's first int32
_LIT_MAGIC, _LIT_HEADER = b"LITPKDS", struct.Struct("<15xBQ")  # LitGPT's packed chunks: a dtype code and a count
_INDEX_MAGICS = {MEGATRON_MAGIC: 17, b"TNTIDX\0\0": 16}  # Megatron's and fairseq's, with the dtype code's offset
_INDEX_SUFFIXES = (".idx", ".index")
# Megatron, fairseq and LitGPT number dtypes alike. 6 and 7 are floats.
_DTYPE_CODES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16", 9: "uint32", 10: "uint64"}

_UNPACK = "Decompress it first"
_NARROW = "Give a path that matches only the token files"
_OWN_LIBRARY = 'Read it through its library, with type = "dataset"'
# Any bytes can be tokens, so each signature is long enough that real tokens do not start with it by chance.
_SIGNATURES = [
    (rb"PK\x03\x04[\0-\x3f]\0..[\0\x08\x0c\x0e]\0", "a zip archive, such as a PyTorch checkpoint or an .npz", _NARROW),
    (rb"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46", "a PyTorch checkpoint", _NARROW),
    (rb'....\0\0\0\0\{"[ -~]{6}', "a safetensors file", _NARROW),
    (rb"GGUF[\x01-\x09]\0\0\0|(lmgg|fmgg|tjgg)..\0\0", "a GGUF or GGML model", _NARROW),
    (rb"\xba\x16\x4f\x2f[\x0b\x0c]\0\0\0", "a fastText model", _NARROW),
    (rb"\x89PNG\r\n\x1a\n|\xff\xd8\xff[\xe0\xe1]..(JFIF|Exif)\0", "an image", _NARROW),
    (rb"SQLite format 3\0", "an SQLite database", _OWN_LIBRARY),
    (rb"\x04\x22\x4d\x18[\x40-\x7f][\x40\x50\x60\x70]", "compressed with LZ4", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "compressed with Zstandard", _UNPACK),
    (rb"\xfd7zXZ\0", "compressed with xz", _UNPACK),
    (rb"BZh[1-9]1AY&SY", "compressed with bzip2", _UNPACK),
    (rb"\x89HDF\r\n\x1a\n", "an HDF5 file", 'Use type = "hdf5"'),
    (rb"PAR1\x15", "a Parquet file", 'Name it .parquet, and use type = "table"'),
    (rb"ARROW1\0\0|\xff{4}...\0\x10\0\0\0\0\0\x0a\0", "an Arrow file", 'Name it .arrow, and use type = "table"'),
    (rb".{257}ustar(\x0000|  \0)", "a tar archive", "Extract it first"),
]


class TokenFile(NamedTuple):
    dtype: np.dtype[Any]
    offset: int  # of the first token, in bytes
    tokens: int


def is_index(item: Item) -> bool:
    """Whether a file is the index of a token file, by its name or its content."""
    return item.name.lower().endswith(_INDEX_SUFFIXES) or item.head(16).startswith(tuple(_INDEX_MAGICS))


def examine(item: Item, given: str | None, index: IndexBuilder) -> TokenFile:
    """Find a file's tokens. `given` is the source's `dtype` key.

    Raises:
        ConfigError: The file is of another format, is truncated, or states another dtype.
    """
    head = item.head(_HEAD)
    if (found := _from_header(item, head, index)) is None:
        _refuse_other_formats(item, head, given)
        return _raw(item, given, index)
    if given not in (None, found.dtype.name):
        raise ConfigError(f"dtype is {given}, but the header of {item} says {found.dtype.name}. Leave dtype out.")
    return found


def _from_header(item: Item, head: bytes, index: IndexBuilder) -> TokenFile | None:
    magic, _, count = struct.unpack_from("<3I", head.ljust(12, b"\0"))
    if head.startswith(npy.MAGIC):
        (saved,) = read_outlines(item.path, index).values()
        dtype, shape, _ = saved.outline
        if dtype.kind not in "iu" or len(shape) != 1:
            raise ConfigError(f'{item} holds {dtype} {shape}, not flat tokens. Use type = "arrays".')
        return TokenFile(dtype, saved.header_size, shape[0])
    if magic in _LLM_C_DTYPES:
        found = TokenFile(np.dtype(_LLM_C_DTYPES[magic]), _LLM_C_HEADER, count)
    elif head.startswith(_LIT_MAGIC):
        code, count = _LIT_HEADER.unpack_from(head.ljust(_LIT_HEADER.size, b"\0"))
        found = TokenFile(dtype_of_code(code, item), _LIT_HEADER.size, count)
        # A state that was saved when this header was still read as tokens must not resume.
        index.add_to_fingerprint("LitGPT header")
    else:
        return None
    if item.stamp.size != found.offset + count * found.dtype.itemsize:
        raise ConfigError(f"{item} has {item.stamp.size} bytes, but its header promises {count} tokens. Copy it again.")
    return found


def dtype_of_code(code: int, item: Item) -> np.dtype[Any]:
    if code not in _DTYPE_CODES:
        raise ConfigError(f"{item} states the dtype code {code}, which is no integer type. {_NARROW}.")
    return np.dtype(_DTYPE_CODES[code])


def _raw(item: Item, given: str | None, index: IndexBuilder) -> TokenFile:
    index_path = item.path.with_suffix(".idx")
    stated = _indexed_dtype(local_item(index_path)) if index_path.is_file() else None
    if given and stated and given != stated:
        mismatch = f'dtype is {given}, but {index_path} says that {item.name} holds {stated}. Set dtype = "{stated}"'
        if {given, stated} != {"int32", "uint32"}:  # these two agree on every token id
            raise ConfigError(f"{mismatch}, or leave it out.")
        index.note(f"{mismatch}.")
    if not (name := given or stated):
        raise ConfigError(f'{item} does not say how wide its tokens are. Set dtype, often "uint16" or "uint32".')
    if not given:
        index.add_to_fingerprint(name)
    dtype = np.dtype(name).newbyteorder("<")
    count, odd = divmod(item.stamp.size, dtype.itemsize)
    if odd:
        raise ConfigError(
            f"{item} has {item.stamp.size} bytes, no whole number of {name}. It is truncated, or dtype is wrong."
        )
    return TokenFile(dtype, 0, count)


def _indexed_dtype(index_file: Item) -> str | None:
    head = index_file.head(32).ljust(32, b"\0")
    codes = [head[place] for magic, place in _INDEX_MAGICS.items() if head.startswith(magic)]
    return dtype_of_code(codes[0], index_file).name if codes else None


def _refuse_other_formats(item: Item, head: bytes, given: str | None) -> None:
    if other := _other_format(item, head):
        what, fix = other
        raise ConfigError(
            f"{item} is {what}, not flat tokens. {fix}. If its bytes are meant as tokens, save them with numpy.save."
        )
    if given != "uint8" and _is_text(head):
        raise ConfigError(f'{item} is text, not flat tokens. {_NARROW}, or set dtype = "uint8" to serve its bytes.')


def _is_text(head: bytes) -> bool:
    """Whether a file starts with text.

    Tokens wider than a byte do not look like text, since every id below 8,192 has a control character among its bytes.
    """
    try:
        text = codecs.getincrementaldecoder("utf-8")().decode(head)  # the head may end inside a character
    except UnicodeDecodeError:
        return False
    return bool(re.fullmatch(r"[\t\n\r -\U0010ffff]{32,}", text) and re.search(r"[\s,]", text))


def _other_format(item: Item, head: bytes) -> tuple[str, str] | None:
    """Return the name of a file's format and advice for the user, or None if the file may hold raw tokens."""
    for signature, what, fix in _SIGNATURES:
        if re.match(signature, head, re.DOTALL):
            return what, fix
    if _is_gzip(head):
        return "compressed with gzip", _UNPACK
    # A pickle's first two bytes are also common tokens, so its first and last opcodes must fit too.
    if re.match(rb"\x80[\x02-\x05][\x95c}\](]", head) and Span(item, item.stamp.size - 1, 1).read() == b".":
        return "a Python pickle", _NARROW
    first, second = struct.unpack_from("<2I", head.ljust(8, b"\0"))
    if 20240000 < first < 20300000 and second < 16 and head[512:1024] == bytes(512):  # a date, a version and padding
        return f"an llm.c model, tokenizer or evaluation file (its magic number is {first})", _NARROW
    # Such a chunk starts with a sample count, then each sample's offset, and then the end of the last sample.
    has_offsets = second == 4 * (first + 2) <= item.stamp.size
    if has_offsets and int.from_bytes(Span(item, second - 4, 4).read(), "little") == item.stamp.size:
        return "a LitData or MosaicML chunk", _OWN_LIBRARY
    return None


def _is_gzip(head: bytes) -> bool:
    """Whether a file is gzip. The signature is only three bytes long, so the start must also decompress."""
    try:
        return head.startswith(b"\x1f\x8b\x08") and bool(zlib.decompressobj(31).decompress(head, 1 << 16))
    except zlib.error:
        return False
