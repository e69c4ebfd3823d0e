"""Infers the source type and the splits of a data set from file and folder names. No file is opened."""

import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from batchwell.errors import ConfigError, some
from batchwell_workers.storage import placeholders
from batchwell_workers.storage.folders import Folder, is_url
from batchwell_workers.storage.locations import folder_at


def _suffixes(words: str) -> frozenset[str]:
    return frozenset(f".{word}" for word in words.split())


IMAGE_SUFFIXES = _suffixes("jpg jpeg jpe jfif png webp bmp gif tif tiff ppm pgm pbm pnm avif jp2")
ARRAY_SUFFIXES = _suffixes("npy npz")
HDF5_SUFFIXES = _suffixes("h5 hdf5 hdf he5")
# Formats built on HDF5. Such files often lie beside a data set, so they are used only if there is no other data.
HDF5_BASED_SUFFIXES = _suffixes("nc nc4 mat h5ad")
TABLE_SUFFIXES = _suffixes("csv tsv tab jsonl ndjson parquet pq")
ARROW_SUFFIXES = _suffixes("arrow arrows feather ipc")  # also a fallback: they often just cache the other files
TAR_SUFFIXES = _suffixes("tar tgz tzst")
COMPRESSED_SUFFIXES = _suffixes("gz bz2 xz zst zstd")
TOKEN_SUFFIXES = _suffixes("bin tokens")
TEXT_SUFFIXES = _suffixes("txt md markdown text")  # a fallback, since such files lie beside any kind of data
VIDEO_SUFFIXES = _suffixes("mp4 m4v mov mkv webm avi mpg mpeg mts m2ts ts wmv flv ogv 3gp y4m h264 hevc")
# A fallback too. Release 0.1.0 took a folder of clips with a table beside them for that table.
AUDIO_SUFFIXES = _suffixes("wav wave flac mp3 ogg oga opus aif aiff sph")
TRANSCRIPTS = ".trans.txt"  # how LibriSpeech's files of transcripts end
TRAIN_NAMES = ("train", "training")
HELD_OUT_NAMES = ("val", "valid", "validation", "test", "testing")  # names of a folder beside `train`
HELD_OUT_WORDS = (*HELD_OUT_NAMES, "eval", "dev", "pred")  # recognised as a word anywhere in a name

_TYPES = {
    "images": IMAGE_SUFFIXES,
    "frames": VIDEO_SUFFIXES,
    "arrays": ARRAY_SUFFIXES,
    "hdf5": HDF5_SUFFIXES,
    "table": TABLE_SUFFIXES,
    "tar": TAR_SUFFIXES,
    "tokens": TOKEN_SUFFIXES,
}
_FALLBACK_TYPES = {"audio": AUDIO_SUFFIXES, "hdf5": HDF5_BASED_SUFFIXES, "table": ARROW_SUFFIXES, "text": TEXT_SUFFIXES}
_LEAST_SHARES = {"audio": 0.2, "text": 0.5}  # of a folder's files, for these fallbacks
_UNSUPPORTED_COMPRESSIONS = {
    ".7z": "7-Zip",
    ".br": "Brotli",
    ".lz": "lzip",
    ".lz4": "LZ4",
    ".lzma": "LZMA",
    ".lzo": "lzop",
    ".rar": "RAR",
    ".snappy": "Snappy",
    ".sz": "Snappy",
    ".z": "Unix compress",
    ".zip": "ZIP",
}
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_INSPECTED_FILES = 2000
_MOST_SPLITS = 8  # the most split folders that are inspected


def suffix(name: str) -> str:
    """Return a name's suffix in lower case. For a compressed table or tar file, return the inner suffix."""
    stem, last = os.path.splitext(name.lower())
    if last in COMPRESSED_SUFFIXES and (inner := os.path.splitext(stem)[1]) in TABLE_SUFFIXES | {".tar", ".json"}:
        return inner
    return last


def fallback_suffixes(suffixes: Collection[str]) -> Collection[str]:
    """Return the suffixes that a source falls back to in a folder that has no file with its usual `suffixes`."""
    return next((others for kind, others in _FALLBACK_TYPES.items() if _TYPES.get(kind) == suffixes), ())


def unsupported_compression(name: str) -> str | None:
    """Return the unsupported compression that a file's suffix stands for, or None."""
    return _UNSUPPORTED_COMPRESSIONS.get(suffix(name))


def compression_error(file: str, compression: str) -> ConfigError:
    return ConfigError(
        f"{file} is compressed with {compression}, which is not read. Decompress it first. Text tables and tar files "
        "may be compressed with gzip, bzip2, xz or Zstandard."
    )


def split_of(name: str) -> str | None:
    """Return the split that a word in a path names, as in `seg_train` or `test-00001.parquet`.

    The outermost part of the path that has such a word decides.
    """
    for part in name.split("/"):
        words = {word.lower().removesuffix("set").removesuffix("data") for word in _WORDS.findall(part)}
        if found := words & {*TRAIN_NAMES, *HELD_OUT_WORDS}:
            return found.pop() if len(found) == 1 else None
    return None


def is_split(name: str) -> bool:
    """Whether a whole name is `train`, `val2017` or the like. A word inside a longer name may mean something else."""
    return name.lower().rstrip("0123456789") in TRAIN_NAMES + HELD_OUT_NAMES


def split_folders(names: list[str]) -> list[str]:
    """Return the names that stand for splits. The training split comes first, so it becomes the default stream."""
    return sorted(filter(split_of, names), key=lambda name: split_of(name) not in TRAIN_NAMES)[:_MOST_SPLITS]


def splits(folder: Folder) -> list[str]:
    """Return a folder's `train` subfolder, then its `val` and `test` ones.

    The list is empty unless both kinds exist.
    """
    inside = folder.subfolders()
    train = [name for name in inside if name.lower() in TRAIN_NAMES]
    held_out = [name for known in HELD_OUT_NAMES for name in inside if name.lower() == known]
    return train[:1] + held_out if train and held_out else []


def split_pattern(path: str) -> tuple[str, str]:
    """Split a path into its base folder and a glob or brace pattern. Without a pattern, return the path and ""."""
    magic = r"\{[^{}]*\}|\*" if path.startswith(("http:", "https:")) else r"\{[^{}]*\}|[*?]|\[[^/]+\]"
    address = without_query(path)
    for found in re.finditer(magic, path):
        if found[0] == "*" and found.start() > len(address):
            continue
        end = f"{path}/".index("/", found.end())
        if not os.path.lexists(path[:end]):  # an existing name may contain these characters literally
            start = address.rfind("/", 0, found.start())
            return path[:start] or "/", path[start + 1 :]
    return (path.rstrip("/") or "/") if address == path else path, ""


def without_query(path: str) -> str:
    return path.partition("?")[0] if path.startswith(("http:", "https:")) else path


def split_name(path: str) -> tuple[str, str]:
    """Split a path into its folder and its last part. The last part keeps a URL's query, which may hold slashes."""
    folder = without_query(path).rpartition("/")[0]
    return folder or "/", path[len(folder) + 1 :]


def may_be_file(path: str) -> bool:
    """Whether a path may name a file. A web server answers for folders too, so for a web URL the name decides."""
    if is_url(path):
        return path.count("/") > 2 and (not path.startswith("http") or not {".", "?"}.isdisjoint(split_name(path)[1]))
    return not os.path.isdir(path)


def first_names(path: str, options: Mapping[str, Any] = {}) -> tuple[Folder | None, list[str]]:
    """Return the folder that an absolute path or a URL names, and the names of its first files.

    The folder is None if the path is a file or a pattern.
    """
    base, pattern = split_pattern(path)
    name = without_query(path).rstrip("/").rpartition("/")[2]
    has_known_suffix = bool(_kind(name)) or suffix(name) in AUDIO_SUFFIXES
    name_is_enough = has_known_suffix if pattern or is_url(base) else not os.path.isdir(base)
    if name_is_enough:
        return None, [name]
    folder, names = folder_at(base, options), []
    if pattern:
        return None, folder.glob(re.sub(r"\{[^{}]*\}", "*", pattern))
    for prefix, entries in folder.walk(lambda name: False):
        names += [prefix + name for name, _ in entries]
        if len(names) > _INSPECTED_FILES:
            break
    return folder, names


def _kind(name: str) -> str | None:
    return next((kind for kind, suffixes in _TYPES.items() if suffix(name) in suffixes), None)


def commonest_type(names: list[str]) -> str | None:
    """Return the source type that most of the names have, or None if no name has a known suffix."""
    kinds = list(filter(None, map(_kind, names)))
    return max(_TYPES, key=kinds.count) if kinds else None


def infer_type(path: str, names: list[str]) -> str:
    """Return the source type that most of the names suggest. Raises ConfigError if they suggest none."""
    if kind := commonest_type(names):
        return kind
    for kind, suffixes in _FALLBACK_TYPES.items():
        # A README beside data of an unknown kind, or beside data that was never fetched, is no data set.
        if sum(suffix(name) in suffixes for name in names) > len(names) * _LEAST_SHARES.get(kind, 0):
            return kind
    if len(names) == 1 and suffix(names[0]) == ".json":
        return "table"
    for name in (name for name in names if name.endswith(".dvc")):
        absent = (path if os.path.isfile(path) else os.path.join(path, name)).removesuffix(".dvc")
        if not os.path.exists(absent) and (description := placeholders.describe_absent(absent)):
            raise ConfigError(f"{absent} {description}.")
    for name in names:
        if compression := unsupported_compression(name):
            raise compression_error(path if path.endswith(name) else f"{name} in {path}", compression)
    known = ", ".join(sorted(set().union(*_TYPES.values(), *_FALLBACK_TYPES.values())))
    what = f"holds only {some(names)}" if names else "holds no files"
    raise ConfigError(
        f"{path} {'is not a kind of file that is known' if os.path.isfile(path) else what}. Name its `type` in a "
        f".toml config, or give file.py:name, or data that ends in one of: {known}."
    )


def file_splits(kind: str, names: list[str]) -> list[str]:
    """Return the splits of a folder in which every data file is named for a split, as in train.csv and test.csv."""
    own = [name for name in names if _kind(name) == kind]
    found = set(map(split_of, own or [name for name in names if suffix(name) in _FALLBACK_TYPES.get(kind, ())]))
    are_splits = len(found) > 1 and None not in found and kind != "images"
    return sorted(filter(None, found), key=lambda split: (split not in TRAIN_NAMES, split)) if are_splits else []


def common_voice_splits(folder: Folder) -> list[str]:
    """Return the splits of one language of Common Voice, which has a TSV file for each and a folder `clips`."""
    splits = ["train", "dev", "test", "validated"]
    stamps = folder.stamps([f"{split}.tsv" for split in splits])
    found = [split for split, stamp in zip(splits, stamps, strict=True) if stamp]
    return found if found and "clips" in folder.subfolders() else []
