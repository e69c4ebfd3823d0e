"""Formats readings as FloydHub-style lines, as JSON, and in Prometheus's text format."""

import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple

_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n"})


class Scope(NamedTuple):
    """What a reading is about. `path` starts the metric's name; Prometheus uses `prefix` and `labels` instead."""

    path: str = ""
    prefix: str = ""
    labels: tuple[tuple[str, str], ...] = ()

    def within(self, kind: str, name: str, prefix: str = "") -> "Scope":
        return Scope(f"{self.path}{kind}s/{name}/", prefix, (*self.labels, (kind, name)))

    def gauge(self, name: str, value: float, help: str) -> "Reading":
        return Reading(self, name, round(value, 6), help, False)

    def counter(self, name: str, value: float, help: str) -> "Reading":
        return Reading(self, name, round(value, 6), help, True)


class Reading(NamedTuple):
    scope: Scope
    name: str
    value: float
    help: str
    is_counter: bool
    place: Mapping[str, int] = {}  # the step or epoch of a run's value

    def to_dict(self) -> dict[str, str | float]:
        return {"metric": self.scope.path + self.name, "value": self.value, **self.place}


def as_lines(readings: Iterable[Reading]) -> str:
    return "".join(json.dumps(reading.to_dict(), allow_nan=False) + "\n" for reading in readings)


def as_json(readings: Iterable[Reading]) -> str:
    return json.dumps([reading.to_dict() for reading in readings], allow_nan=False)


def as_prometheus(readings: Iterable[Reading]) -> str:
    families: dict[str, list[str]] = {}
    for reading in readings:
        name = (
            f"batchwell_{reading.scope.prefix}{reading.name.replace('/', '_')}{'_total' if reading.is_counter else ''}"
        )
        kind = "counter" if reading.is_counter else "gauge"
        lines = families.setdefault(name, [f"# HELP {name} {reading.help}", f"# TYPE {name} {kind}"])
        labels = ",".join(f'{key}="{text.translate(_ESCAPES)}"' for key, text in reading.scope.labels)
        lines.append(f"{name}{{{labels}}} {reading.value}" if labels else f"{name} {reading.value}")
    return "".join(f"{line}\n" for lines in families.values() for line in lines)
