"""Merges the metrics and statuses of several replicas, so that they read as those of one service."""

import functools
import itertools
import operator
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from statistics import fmean
from typing import Any

from batchwell_service.metrics.contents import SAME_MARK_FOR
from batchwell_service.metrics.forms import Reading, Scope
from batchwell_service.metrics.readings import MAX_TRAINERS

_PERCENTILE = re.compile(r"_p\d+_seconds$")
_SUMMED = (
    "samples_per_second",
    "batches_served",
    "queue_depth",
    "queue_limit",
    "batches_timed",
    "cache_hits",
    "cache_misses",
)


def combine(name: str, values: list[float]) -> float:
    """Reduce the replicas' values of one metric to a mean, a maximum or a sum, depending on its name."""
    if name.endswith(("_ratio", "batch_size")):
        return fmean(values)
    # Replicas see the same bad samples and the same trainers, so a sum would count those twice.
    is_shared = name.endswith(("bad_samples", "subscriptions", "rank", "trainer_wait_seconds"))
    return max(values) if is_shared or _PERCENTILE.search(name) or "/held_back_by/" in name else sum(values)


def combine_all(tables: Iterable[Mapping[str, float]]) -> dict[str, float]:
    found = defaultdict(list)
    for table in tables:
        for name, value in table.items():
            found[name].append(value)
    return {name: combine(name, values) for name, values in found.items()}


def labelled(number: int, rows: list[Any]) -> Iterator[Reading]:
    for (path, prefix, labels), *rest in rows:
        yield Reading(
            Scope(f"replicas/{number}/{path}", prefix, (*map(tuple, labels), ("replica", str(number)))), *rest
        )


def totals(answers: list[list[Any]]) -> Iterator[Reading]:
    """Return totals over all replicas, under the metric names of a single service.

    Prometheus is not given these totals, since it computes its own.
    """
    tables = (
        {scope[0] + name: value for scope, name, value, *_ in rows if "/trainers/" not in scope[0]} for rows in answers
    )
    return (Scope().gauge(name, value, "") for name, value in combine_all(tables).items())


def merged_status(each: Mapping[int, dict[str, Any]]) -> dict[str, Any]:
    statuses = list(each.values())
    return {
        "service": combine_all(status["service"] for status in statuses),
        "workers": [w | {"role": f"replica {n}: {w['role']}"} for n, status in each.items() for w in status["workers"]],
        "streams": [_stream(same) for same in _by_name(stream for status in statuses for stream in status["streams"])],
        "graphs": [_graph(same) for same in zip(*(status["graphs"] for status in statuses), strict=True)],
        "jobs": _jobs(statuses),
        "trainers": max(status["trainers"] for status in statuses),
        "reloading": next((status["reloading"] for status in statuses if status["reloading"]), None),
        "reloads": max((status["reloads"] for status in statuses), key=len),  # a replica that is new has missed some
    }


def _by_name(streams: Iterable[dict[str, Any]]) -> Iterable[list[dict[str, Any]]]:
    """Group the replicas' streams. During a reload, and until one that missed it is replaced, their lists differ."""
    groups = defaultdict(list)
    for stream in streams:
        groups[stream["name"]].append(stream)
    return groups.values()


def _jobs(statuses: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Every replica hears the same reports, so take each job from the one that has the most to say about it."""
    jobs = (job for status in statuses for job in status["jobs"])
    ranked = sorted(jobs, key=lambda job: (job["verdict"]["cause"] in ("stalled", "stopped"), len(job["streams"])))
    return sorted({job["id"]: job for job in ranked}.values(), key=lambda job: job["id"])


def _contents(same: list[dict[str, Any]]) -> dict[str, Any]:
    """Add up what the replicas have sent of one stream."""
    padding = defaultdict[str, Counter[str]](Counter)
    for each in (each for stream in same for each in stream["padding"]):
        padding[each["field"]].update(padding=each["padding"], items=each["items"])
    marks: list[dict[str, Any]] = []
    seen: dict[tuple[int, int, str], float] = {}
    for mark in sorted((mark for stream in same for mark in stream["marks"]), key=lambda mark: mark["time"]):
        if mark["time"] - seen.get(key := (mark["epoch"], mark["offset"], mark["kind"]), 0) > SAME_MARK_FOR:
            seen[key] = mark["time"]
            marks.append(mark)
    mixes = [stream["mix"] for stream in same if stream["mix"]]
    if mix := max(mixes, key=lambda mix: mix["reached"], default=None):
        rows = Counter[str]()
        for other in mixes:
            rows.update({child["name"]: child["rows"] for child in other["children"] if other["phase"] == mix["phase"]})
        mix = mix | {"children": [child | {"rows": rows[child["name"]]} for child in mix["children"]]}
    return {"padding": [{"field": field, **sums} for field, sums in padding.items()], "marks": marks, "mix": mix}


def _stream(same: list[dict[str, Any]]) -> dict[str, Any]:
    busiest = max(same, key=lambda stream: (stream["samples_per_second"], stream["subscriptions"]))
    heard = sorted((t for stream in same for t in stream["trainers"]), key=lambda t: (t["sent"] or {}).get("step", -1))
    trainers = {trainer["id"] or at: trainer for at, trainer in enumerate(heard)}
    bad = {(bad.get("origin"), bad["id"]): bad for stream in same for bad in stream["bad"]}
    # Each replica samples once a second by its own clock, so the histories are aligned at their newest points.
    polls = itertools.zip_longest(*(reversed(stream["history"]) for stream in same), fillvalue=(0, 0, 0))
    history = [
        (round(max(times)), sum(rates), sum(depths))
        for times, rates, depths in (zip(*poll, strict=True) for poll in polls)
    ]
    troubled = next((stream for stream in same if stream["trouble"]), busiest)
    verdict = troubled["verdict"]
    excludable = functools.reduce(operator.or_, (Counter(stream["excludable"]) for stream in same))
    not_excluded = max(sum(stream["excludable"].values()) - stream["excluded"] for stream in same)
    return busiest | {
        **_contents(same),
        "trouble": troubled["trouble"],
        "reached": max((stream["reached"] for stream in same), key=lambda at: (at["epoch"], at["offset"])),
        "excludable": dict(excludable),
        "excluded": min(excludable.total() - not_excluded, max(stream["excluded"] for stream in same)),
        **{key: sum(stream[key] for stream in same) for key in _SUMMED},
        "verdict": verdict
        | {"text": verdict["text"] + (" (Workers are counted for each replica.)" if verdict["workers_needed"] else "")},
        "stages": combine_all(stream["stages"] for stream in same),
        "subscriptions": max(len(trainers), *(stream["subscriptions"] for stream in same)),
        "trainers": list(trainers.values())[:MAX_TRAINERS],
        "bad_samples": max(
            sum(not each["left_out"] for each in bad.values()), *(stream["bad_samples"] for stream in same)
        ),
        "bad": list(bad.values()),
        "history": history[::-1],
    }


def _graph(same: tuple[dict[str, Any], ...]) -> dict[str, Any]:
    nodes = [
        max(node, key=lambda own: bool(own["last_error"])) | {"load": combine_all(own["load"] for own in node)}
        for node in zip(*(graph["nodes"] for graph in same), strict=True)
    ]
    return same[0] | {"load": combine_all(graph["load"] for graph in same), "nodes": nodes}
