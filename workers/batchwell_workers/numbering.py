"""From the names of the frames in one folder to clips: their order, and where they have holes."""

import datetime
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from batchwell.errors import ConfigError
from batchwell_workers import files

HOLE = 1.5  # times the usual step

_DATE = (
    r"(?<!\d)((?:19|20)\d\d)[-_.]?(\d\d)[-_.]?(\d\d)[-_T ]?"
    r"(\d\d)[-_:.h]?(\d\d)[-_:.m]?(\d\d)(?:[-_.,]?(\d{3}|\d{6}))?(?!\d)"
)
_NUMBER = re.compile(r"\d{9,10}\.\d+|\d+", re.ASCII)  # seconds since 1970, or a count


class Clip(NamedTuple):
    pattern: str  # its names, with * for the number
    names: list[str]
    runs: list[int]  # lengths, between its holes


def clips(
    names: list[str], where: str, number: int | None, max_step: float | None, note: Callable[[str], None]
) -> list[Clip]:
    """`number` says which of a name's numbers counts the frames, from 1."""
    stems = [os.path.splitext(name)[0] for name in names]
    timed = list(itertools.takewhile(bool, map(_with_seconds, stems)))
    # Where all have one date, it names the clip, and what looks like its milliseconds counts the frames.
    if len(timed) == len(stems) and len({re.sub(r"(\d{10})\.\d+", r"\1", stem) for stem in timed}) > 1:
        stems = timed
    series: dict[tuple[str, ...], list[tuple[str, list[str]]]] = defaultdict(list)
    for name, stem in zip(names, stems, strict=True):
        series[tuple(_NUMBER.split(stem))].append((name, _NUMBER.findall(stem)))
    if len(names) > 1 and len(series) * 3 > len(names) * 2:
        note(f"the frames of {where} are not numbered alike, so they are taken in the order of their names.")
        return [Clip("*", sorted(names, key=files.natural), [len(names)])]
    found = [clip for texts, frames in series.items() for clip in _split(texts, frames, where, number, max_step)]
    if len(found) > 1:
        note(
            f"{where} holds {len(found)} series of frames, each a clip: {files.some([clip.pattern for clip in found])}."
        )
    return sorted(found, key=lambda clip: files.natural(clip.pattern))


def _with_seconds(stem: str) -> str:
    """A name with its date and time as seconds, since 12:00:59 and 12:01:00 are one apart. Empty if it has none."""
    if not (found := re.search(_DATE, stem)):
        return ""
    try:
        year, month, day, hour, minute, second = map(int, found.groups()[:6])
        seconds = datetime.datetime(year, month, day, hour, minute, second, tzinfo=datetime.UTC).timestamp()
    except ValueError:
        return ""
    return f"{stem[: found.start()]}{max(int(seconds), 0):010}.{found[7] or 0}{stem[found.end() :]}"


def _split(
    texts: tuple[str, ...], frames: list[tuple[str, list[str]]], where: str, number: int | None, max_step: float | None
) -> Iterator[Clip]:
    """Frames that differ only in their numbers. One number counts them; another that varies names their clip."""
    distinct = [len(set(column)) for column in zip(*(numbers for _, numbers in frames), strict=True)]
    if not distinct:
        yield from (Clip(name, [name], [1]) for name, _ in frames)
        return
    counter = max(range(len(distinct)), key=lambda at: (distinct[at] > 1, at))
    counter = (
        counter if distinct[counter] == len(frames) or len(frames) not in distinct else distinct.index(len(frames))
    )
    if number and number > len(distinct):
        raise ConfigError(f"number is {number}, but {frames[0][0]} in {where} has only {len(distinct)}.")
    if not number and distinct[counter] < max(distinct):
        raise ConfigError(
            f"several numbers vary in the frames of {where}, such as {frames[0][0]}. Say which one counts the frames, "
            f"as in number = {distinct.index(max(distinct)) + 1} or number = {counter + 1}."
        )
    counter = number - 1 if number else counter
    by_clip: dict[str, list[tuple[float, str]]] = defaultdict(list)
    for name, numbers in frames:
        # A second number that differs in every frame, such as a timestamp, names no clip.
        parts = ["*" if at == counter or 1 < distinct[at] == len(frames) else text for at, text in enumerate(numbers)]
        pattern = "".join(text + part for text, part in zip(texts, [*parts, ""], strict=True))
        by_clip[pattern].append((float(numbers[counter]) if "." in numbers[counter] else int(numbers[counter]), name))
    for pattern, counted in by_clip.items():
        counted.sort()
        yield Clip(pattern, [name for _, name in counted], _runs(counted, where, max_step))


def _runs(counted: list[tuple[float, str]], where: str, max_step: float | None) -> list[int]:
    steps = [after - before for (before, _), (after, _) in itertools.pairwise(counted)]
    if 0 in steps:
        (_, one), (_, other) = counted[steps.index(0) : steps.index(0) + 2]
        raise ConfigError(
            f"{one} and {other} in {where} are the same frame. Remove one; or if one is a mask, set masks = "
            f'"{{stem}}{os.path.splitext(other)[1]}".'
        )
    longest = max_step or HOLE * sorted(steps or [0])[(len(steps) - 1) // 2]
    edges = [0, *(at + 1 for at, step in enumerate(steps) if step > longest), len(counted)]
    return [end - start for start, end in itertools.pairwise(edges)]
