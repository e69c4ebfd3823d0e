"""Validates run names and metric points, for the reporter that writes them and the service that accepts them."""

import json
import math
from typing import Any, NamedTuple

from batchwell._wire.address import MAX_POSITION, whole_number
from batchwell.errors import ConfigError, suggest

MAX_NAME = 128
MAX_METRICS = 1000  # different names in one run
MAX_POINTS_BODY = 4 << 20
MAX_PICTURE = 8 << 20
MAX_RANGES = 64  # of batches, in one entry
REPORTER_HEADER = "Batchwell-Reporter"  # with a picture. Older services would refuse a parameter

Point = dict[str, Any]

_KEYS = ("metric", "value", "step", "epoch")


class BatchRange(NamedTuple):
    """Consecutive steps of one epoch: the step and position of the first, and their number."""

    step: int
    epoch: int
    offset: int
    steps: int


def check_name(what: str, name: Any) -> str:
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME and name.isprintable() and name == name.strip()):
        raise ConfigError(
            f"{what} is {name!r:.140}; it must be 1 to {MAX_NAME} printable characters, with no space around them."
        )
    return name


def check_run_name(name: Any) -> str:
    if check_name("a run's name", name).startswith(".") or "/" in name or "\\" in name:
        raise ConfigError(f"a run's name is {name!r}; it must not start with a dot or hold a slash.")
    return str(name)


def check_point(point: Any) -> Point:
    if not isinstance(point, dict) or "metric" not in point or "value" not in point:
        raise ConfigError(f'{point!r:.80} is not of the form {{"metric": "loss", "value": 0.5, "step": 1}}.')
    if unknown := [key for key in point if key not in _KEYS]:
        raise ConfigError(f"the key {unknown[0]!r:.80} is unknown. {suggest(unknown[0][:80], _KEYS)}")
    value = point["value"]
    if not (math.isfinite(value) if type(value) is float else type(value) is int and abs(value) < 1e308):
        raise ConfigError(f"value is {value!r:.80}; it must be a finite number.")
    return {
        "metric": check_name("metric", point["metric"]),
        "value": value,
        **place(point.get("step"), point.get("epoch")),
    }


def place(step: Any, epoch: Any) -> dict[str, int]:
    """Return a point's validated `step` and `epoch` as a dict, leaving out those that are None."""
    given = (("step", step), ("epoch", epoch))
    return {key: whole_number(key, value, 0, MAX_POSITION - 1) for key, value in given if value is not None}


def to_line(point: Point) -> str:
    return json.dumps(point, allow_nan=False) + "\n"
