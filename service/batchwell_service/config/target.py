"""Turns a TARGET into a config's tables.

A .toml file is read; for a data path or a dataset, the tables are inferred.
"""

import os
import re
import tomllib
from pathlib import Path
from typing import Any

from batchwell.errors import ConfigError, printable, suggest
from batchwell_service.config.settings import Document
from batchwell_workers.snapshots.lock_file import MAX_LOCK
from batchwell_workers.storage import layout, placeholders, vision_layouts
from batchwell_workers.storage.folders import is_url
from batchwell_workers.storage.text import decode_text

MAX_CONFIG = 16 << 20

_MAX_KEY_PARTS = 256
_LONG_KEY = re.compile(rf"""(?:^|[\[{{,])(?:\s*+(?:[\w-]++|"[^"]*+"|'[^']*+')\s*+\.){{{_MAX_KEY_PARTS}}}""")
_HINTS = {
    "[“”‘’]": 'Use straight quotes ("), not curly ones.',
    r'"[^"]*\\[^"]*"': "In double quotes a backslash is an escape: write paths with /, or in single quotes.",
    r"=\s*(True|False|TRUE|FALSE)\b": "Write true and false in lower case.",
    r"^\s*[\w.]+\s*:": "Write key = value, not key: value.",
    r"\{[^}]*$": "A { } table must close on the line where it opens.",
    r"=\s*\d+,\d": "Write numbers with a decimal point and no comma.",
    r"=\s*(?!true|false)(\d+\s*)?[A-Za-z./~]": "Text needs quotes.",
    "[\u00a0\u200b\u202f\ufeff]": "It holds an invisible or non-breaking space; type it again.",
}


def read_target(target: str) -> Document:
    if is_url(target):
        return _inferred(_streams(target))
    path = Path(os.path.abspath(os.path.expanduser(target)))
    if printable(str(path)) != str(path):
        raise ConfigError(f"the path {printable(str(path))} is not valid UTF-8. Rename it, or link to it.")
    if not target or not (os.path.exists(path) or layout.split_pattern(str(path))[1]):
        if re.fullmatch(r"(.+\.py|[\w.]+):[\w.]+", target):
            return _inferred({"default": {"source": {"type": "dataset", "call": target}}})
        if description := placeholders.describe_absent(path):
            raise ConfigError(f"{target} {description}.")
        raise ConfigError(f"{target!r} does not exist. {_nearby(path)}")
    if path.is_file() and layout.suffix(path.name) == ".toml":
        return Document(_read_toml(path, target), path.parent, target, read_snapshot(path))
    if layout.suffix(path.name) == ".py":
        raise ConfigError(f"name the dataset in that file too, as in {target}:MyDataset.")
    return _inferred(_streams(str(path)))


def read_snapshot(config: Path) -> bytes | None:
    """Return the bytes of the snapshot file beside a config, or None if it has none."""
    if not os.path.lexists(path := config.with_suffix(".lock")):
        return None
    try:
        if not path.is_file() or path.stat().st_size > MAX_LOCK:
            raise ConfigError(f"{path} must be the config's snapshot: a file of at most {MAX_LOCK:,} bytes.")
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.") from None


def _inferred(streams: dict[str, Any]) -> Document:
    return Document({"streams": streams}, Path.cwd(), "")


def _streams(path: str) -> dict[str, Any]:
    if layout.suffix(path) in vision_layouts.YAML_SUFFIXES and layout.may_be_file(path):
        return vision_layouts.from_data_yaml(path).streams()
    folder, names = layout.first_names(path)
    may_be_images = layout.commonest_type(names) in ("images", None)  # the first names may all be annotations
    if folder and may_be_images and (found := vision_layouts.infer(folder)):
        return found.streams(folder.name)
    if folder and "validated.tsv" in names and (parts := layout.common_voice_splits(folder)):
        return {part: _stream(part, "audio", folder.show(f"{part}.tsv")) for part in parts[:-1] or parts}
    if folder and (parts := layout.splits(folder)):
        paths = {part.lower(): folder.show(part) for part in parts}
        return {name: _stream(name, layout.infer_type(at, layout.first_names(at)[1]), at) for name, at in paths.items()}
    kind = layout.infer_type(path, names)
    streams = {split: _stream(split, kind, path, split=split) for split in layout.file_splits(kind, names) if folder}
    return streams or {"default": _stream(folder.name.lower() if folder else "", kind, path)}


def _stream(name: str, kind: str, path: str, **keys: str) -> dict[str, Any]:
    held_out = name in layout.HELD_OUT_WORDS
    return {
        "source": {"type": kind, "path": path, **keys},
        "ops": "val" if held_out else "train",
        "shuffle": not held_out,
    }


def _nearby(path: Path) -> str:
    general = "Give a .toml config, a data path, or file.py:name."
    try:
        hint = suggest(path.name, os.listdir(path.parent))
    except OSError:
        return general
    return hint if hint.endswith("?") else general


def _read_toml(path: Path, name: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_CONFIG + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {name}: {error.strerror}.") from None
    if len(data) > MAX_CONFIG:
        raise ConfigError(f"{name} is larger than a config's limit of {MAX_CONFIG} bytes.")
    try:
        text = decode_text(data)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{name}: line {line} is not UTF-8. Save the file as UTF-8.") from None
    lines = re.split(r"\r*\n|\r", text.rstrip("\x1a"))
    for number, written in enumerate(lines, 1):
        if _LONG_KEY.search(written):  # tomllib's time grows with the square of a key's parts
            raise ConfigError(
                f"{name}: line {number} has a key of over {_MAX_KEY_PARTS} dotted parts. Put it in quotes."
            )
    try:
        return tomllib.loads("\n".join(lines))
    except RecursionError:
        raise ConfigError(f"{name} is nested too deeply to be a config.") from None
    except ValueError as error:
        at = re.search(r"at line (\d+)", str(error))
        line_text = lines[int(at[1]) - 1] if at else next((line for line in reversed(lines) if line.strip()), "")
        hint = next((hint for pattern, hint in _HINTS.items() if re.search(pattern, line_text[:2000])), "")
        raise ConfigError(
            f"{name} is not valid TOML: {error}.\n    {line_text.strip()[:200]}\n{hint}".rstrip()
        ) from None
