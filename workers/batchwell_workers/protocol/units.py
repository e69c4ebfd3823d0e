"""Parsing and formatting of sizes and durations such as "2GiB" and "500ms"."""

import re
from collections.abc import Mapping

from batchwell.errors import ConfigError

_SIZE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_TIME_UNITS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}


def _quantity(name: str, value: float | str, units: Mapping[str, float], example: str) -> float:
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d*)?|\.\d+)\s*([a-zA-Z]*)\s*", str(value))
    if not match or match[2].lower() not in units:
        raise ConfigError(f"{name} is {value!r:.80}; write it like {example}.")
    return float(match[1]) * units[match[2].lower()]


def parse_size(name: str, value: int | str) -> int:
    return int(_quantity(name, value, _SIZE_UNITS, '"512MiB", "2GiB" or "1.5GB"'))


def parse_duration(name: str, value: float | str) -> float:
    return _quantity(name, value, _TIME_UNITS, '"500ms", "60s" or "5m"')


def show_duration(seconds: float) -> str:
    for unit, size in (("days", 86_400), ("hours", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def show_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g}{unit}"
        size /= 1024
    return f"{size:.4g}TiB"
