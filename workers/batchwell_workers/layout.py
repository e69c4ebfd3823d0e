"""What names say about data: its kind, and the splits of a data set. It opens no file."""

import os
import re
from pathlib import Path

from batchwell.errors import ConfigError
from batchwell_workers import files

IMAGE_SUFFIXES = frozenset(
    ".jpg .jpeg .jpe .jfif .png .webp .bmp .gif .tif .tiff .ppm .pgm .pbm .pnm .avif .jp2".split()  # noqa: SIM905
)
ARRAY_SUFFIXES = frozenset({".npy", ".npz"})
TRAIN_NAMES = ("train", "training")
HELD_OUT_NAMES = ("val", "valid", "validation", "test", "testing")

_TYPES = {"images": IMAGE_SUFFIXES, "arrays": ARRAY_SUFFIXES}
_FILES_LOOKED_AT = 2000


def suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def split_of(name: str) -> str | None:
    """The split that a word in a file's or a folder's name stands for, as in `seg_train` or `test-00001.parquet`."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    found = {word.lower() for word in words} & {*TRAIN_NAMES, *HELD_OUT_NAMES, "eval", "dev", "pred"}
    return found.pop() if len(found) == 1 else None


def splits(folder: Path) -> list[Path]:
    """A folder's `train`, then its `val` and `test`. Empty unless it has both kinds."""
    inside = [entry.name for entry in files.entries(folder) if entry.is_dir()]
    train = [name for name in inside if name.lower() in TRAIN_NAMES]
    held_out = [name for known in HELD_OUT_NAMES for name in inside if name.lower() == known]
    return [folder / name for name in train[:1] + held_out] if train and held_out else []


def infer_type(path: Path) -> str:
    """The source type that most of the first files suggest."""
    names = [path.name]
    if path.is_dir():
        names = []
        for _, entries in files.walk(path):
            names += [entry.name for entry in entries]
            if len(names) > _FILES_LOOKED_AT:
                break
    counts = {kind: sum(suffix(name) in suffixes for name in names) for kind, suffixes in _TYPES.items()}
    if any(counts.values()):
        return max(counts, key=counts.__getitem__)
    known = ", ".join(sorted(set().union(*_TYPES.values())))
    found = f"only {files.some(names)}" if names else "no files"
    what = f"the folder {path} holds {found}" if path.is_dir() else f"{path} is not a kind of file that is known"
    raise ConfigError(f"{what}. Give a .toml config, file.py:name, or data that ends in one of: {known}.")
