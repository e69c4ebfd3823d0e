"""Groups the frame files of one folder into clips by their names, orders them, and finds holes in the numbering."""

import datetime
import itertools
import operator
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from batchwell.errors import ConfigError, some
from batchwell_workers.storage import files

HOLE = 1.5  # a step longer than this multiple of the usual step is a hole

_DATE = (
    r"(?<!\d)((?:19|20)\d\d)[-_.]?(\d\d)[-_.]?(\d\d)[-_T ]?"
    r"(\d\d)[-_:.h]?(\d\d)[-_:.m]?(\d\d)(?:[-_.,]?(\d{3}|\d{6}))?(?!\d)"
)
_OTHER_FRACTION = re.compile(r"(\d{10})\.0[.,](\d+)")  # a timestamp's fraction that has neither 3 nor 6 digits
_TIME = re.compile(r"\d{10}\.\d+")
_NUMBER = re.compile(r"\d+(?:\.\d+)?", re.ASCII)
_SECONDS_AND_NANOSECONDS = re.compile(r"(?<!\d)(\d{10})_(\d{9})(?!\d)")

_Series = dict[tuple[str, ...], list[tuple[str, list[str]]]]  # names with their numbers, keyed by the surrounding text


class Clip(NamedTuple):
    pattern: str  # the form of the file names, with * for the frame number
    names: list[str]
    runs: list[int]  # the number of frames in each stretch between holes


def clips(
    names: list[str], where: str, number: int | None, max_step: float | None, note: Callable[[str], None]
) -> list[Clip]:
    """Group file names into clips. `number` says which number in a name is the frame counter, counting from 1."""
    stems = [_SECONDS_AND_NANOSECONDS.sub(r"\1.\2", os.path.splitext(name)[0]) for name in names]
    timed = list(itertools.takewhile(bool, map(_with_seconds, stems)))
    # If all names have the same date and time, that names the clip, and the apparent milliseconds count the frames.
    if len(timed) == len(stems) and len({re.sub(r"(\d{10})\.\d+", r"\1", stem) for stem in timed}) > 1:
        stems = timed
    series = _series(names, stems)
    if len(names) > 1 and len(series) * 3 > len(names) * 2:
        note(f"the frames of {where} are not numbered alike, so they are taken in the order of their names.")
        return [Clip("*", sorted(names, key=files.natural), [len(names)])]

    def split(series: _Series) -> list[Clip]:
        return [clip for texts, frames in series.items() for clip in _split(texts, frames, where, number, max_step)]

    found = split(series)
    if stems is timed and not number and (back := _back_in_time(found, dict(zip(names, timed, strict=True)))):
        if _has_fractions(timed):
            found = split(_series(names, [_OTHER_FRACTION.sub(r"\1.\2", stem, 1) for stem in timed]))
        elif len(back) > 1:  # time may go back once, as it does when summer time ends
            raise ConfigError(
                f"by their numbers {back[0][1]} follows {back[0][0]} in {where}, and by their times it does not. If "
                "the last number is a part of a second, give it a dot and a fixed width. If it counts the frames, "
                "set `number`."
            )
    if len(found) > 1:
        note(f"{where} holds {len(found)} series of frames, each a clip: {some([clip.pattern for clip in found])}.")
    return sorted(found, key=lambda clip: files.natural(clip.pattern))


def _series(names: list[str], stems: list[str]) -> _Series:
    series: _Series = defaultdict(list)
    for name, stem in zip(names, stems, strict=True):
        series[tuple(_NUMBER.split(stem))].append((name, _NUMBER.findall(stem)))
    return series


def _back_in_time(found: list[Clip], timed: dict[str, str]) -> list[tuple[str, str]]:
    times = {name: float(_TIME.findall(stem)[0]) for name, stem in timed.items()}
    pairs = (pair for clip in found for pair in itertools.pairwise(clip.names))
    return [(one, other) for one, other in pairs if times[other] < times[one]]


def _has_fractions(timed: list[str]) -> bool:
    """Whether the digits after a timestamp are a fraction of a second.

    They are not if their width varies, or if they are small enough to be a frame counter.
    """
    parts = [found[2] if (found := _OTHER_FRACTION.search(stem)) else "" for stem in timed]
    return len(set(map(len, parts))) == 1 and bool(parts[0]) and int(max(parts)) > len(parts)


def _with_seconds(stem: str) -> str:
    """Replace the date and time in a name with seconds since 1970, so that 12:00:59 and 12:01:00 are one apart.

    Returns "" if the name has no date.
    """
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
    """Split frames whose names differ only in their numbers into clips.

    One number is the frame counter. Another number that varies identifies the clip.
    """
    frames = sorted(frames, key=lambda frame: list(map(_value, frame[1])))
    columns = [list(map(_value, column)) for column in zip(*(numbers for _, numbers in frames), strict=True)]
    if not columns:
        yield from (Clip(name, [name], [1]) for name, _ in frames)
        return
    if number and number > len(columns):
        raise ConfigError(f"number is {number}, but {frames[0][0]} in {where} has only {len(columns)}; a time is one.")
    counter = number - 1 if number else _counter(columns, f"{where}, such as {frames[0][0]}")
    distinct = [len(set(column)) for column in columns]

    def names_a_clip(at: int) -> bool:
        """Whether the number at position `at` identifies a clip.

        A timestamp does not, and neither does a measurement that follows a counter that never repeats.
        """
        is_aside = distinct[counter] == len(frames) and (at > counter or "." in frames[0][1][at])
        return at != counter and (distinct[at] == 1 or not (is_aside or distinct[at] == len(frames)))

    naming = list(map(names_a_clip, range(len(columns))))
    by_clip: dict[str, list[tuple[float, str]]] = defaultdict(list)
    for (name, numbers), count in zip(frames, columns[counter], strict=True):
        parts = [text if is_naming else "*" for text, is_naming in zip(numbers, naming, strict=True)]
        by_clip["".join(text + part for text, part in zip(texts, [*parts, ""], strict=True))].append((count, name))
    steps = {pattern: _steps(counted, where) for pattern, counted in by_clip.items()}
    pooled = sorted(itertools.chain(*steps.values())) or [0]  # over all clips, or a sparse clip would hide its holes
    longest = max_step or HOLE * pooled[(len(pooled) - 1) // 2]
    for pattern, counted in by_clip.items():
        edges = [0, *(at + 1 for at, step in enumerate(steps[pattern]) if step > longest), len(counted)]
        yield Clip(pattern, [name for _, name in counted], [end - start for start, end in itertools.pairwise(edges)])


def _value(text: str) -> float:
    return float(text) if "." in text else int(text)


def _counter(columns: list[list[float]], where: str) -> int:
    """Return the position of the frame counter among the numbers in a name.

    The counter is the number that rises through all the frames. If none does, it is the last number that varies,
    provided that no other has more distinct values.
    """
    if rising := [at for at, column in enumerate(columns) if all(map(operator.lt, column, column[1:]))]:
        return rising[0] if len(columns[0]) > 1 else len(columns) - 1
    distinct = [len(set(column)) for column in columns]
    last = max(range(len(columns)), key=lambda at: (distinct[at] > 1, at))
    if distinct[last] < max(distinct):
        raise ConfigError(
            f"several numbers vary in the frames of {where}. Say which one counts the frames, "
            f"as in number = {distinct.index(max(distinct)) + 1} or number = {last + 1}."
        )
    return last


def _steps(counted: list[tuple[float, str]], where: str) -> list[float]:
    """Sort `counted` in place, and return the steps between consecutive frame numbers."""
    counted.sort()
    steps = [after - before for (before, _), (after, _) in itertools.pairwise(counted)]
    if 0 in steps:
        (_, one), (_, other) = counted[steps.index(0) : steps.index(0) + 2]
        raise ConfigError(
            f"{one} and {other} in {where} have the same number. Remove or rename one; or if one is a mask, set "
            f'masks = "{{stem}}{os.path.splitext(other)[1]}".'
        )
    return steps
