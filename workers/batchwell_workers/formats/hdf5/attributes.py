"""Reads the CF-convention attributes that say what a dataset's numbers mean, and applies them as xarray does."""

import re
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell_workers.formats.hdf5.library import text_attribute

_NOT_A_TIME = np.iinfo(np.int64).min  # NumPy's NaT
_NANOSECONDS = {
    name: size
    for names, size in {
        "day days d": 86_400 * 10**9,
        "hour hours hr hrs h": 3_600 * 10**9,
        "minute minutes min mins": 60 * 10**9,
        "second seconds sec secs s": 10**9,
        "millisecond milliseconds ms": 10**6,
        "microsecond microseconds us": 10**3,
        "nanosecond nanoseconds ns": 1,
    }.items()
    for name in names.split()
}
_CALENDARS = ("", "standard", "gregorian", "proleptic_gregorian")
# CF dates need not be padded, as in "1900-1-1 0:0:0.0 -6:00", so datetime.fromisoformat cannot read them.
_TIME_UNITS = re.compile(
    r"(?P<unit>\w+) +since +(?P<year>\d{1,4})-(?P<month>\d\d?)-(?P<day>\d\d?)"
    r"(?:[ T](?P<hour>\d\d?)(?::(?P<minute>\d\d?)(?::(?P<second>\d\d?)(?:\.(?P<fraction>\d*))?)?)?)?"
    r" *(?:Z|UTC|(?P<sign>[+-])(?P<zone_hours>\d\d?)(?::?(?P<zone_minutes>\d\d))?)?"
)


class Decoding(msgspec.Struct, frozen=True):
    """How one dataset's stored numbers become its values."""

    integers: str | None  # the dtype as which `_Unsigned` says to read the stored bits
    missing: list[int | float]
    scale: float | None
    offset: float | None
    numbers: str  # the dtype after masking and scaling
    time: tuple[int, int] | None  # the unit, and the reference date since 1970, in nanoseconds

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.int64 if self.time else self.numbers)

    def apply(self, stored: Array) -> Array:
        """Decode stored numbers. Raises OverflowError for a time that int64 nanoseconds cannot hold."""
        stored = stored.astype(self.integers) if self.integers else stored
        is_missing = np.isin(stored, np.array(self.missing, stored.dtype))
        values = stored.astype(self.numbers)
        if self.scale is not None:
            values *= self.scale
        if self.offset is not None:
            values += self.offset
        if self.time:
            return _as_times(values, is_missing | np.isnan(values), *self.time)
        if self.missing:
            values[is_missing] = np.nan
        return values


def _as_times(values: Array, is_missing: Array, unit: int, reference: int) -> Array:
    values = np.where(is_missing, 0, values)
    if (np.abs(values.astype(np.float64) * unit + reference) >= 2.0**63).any():
        raise OverflowError("has a time outside the years 1678 to 2261")
    whole = values.astype(np.int64)  # scaled apart from the fraction, since float64 would lose nanoseconds
    fraction = np.rint((values - whole).astype(np.float64) * unit).astype(np.int64)
    return np.where(is_missing, _NOT_A_TIME, whole * unit + fraction + reference)


class Attributes(msgspec.Struct, frozen=True):
    """The attributes of a dataset that change what its numbers mean."""

    listed: list[str]  # each as "name = value", for messages
    decoding: Decoding | None  # None where none of them can be applied
    unapplied: str = ""  # time units that cannot be converted


def read(dataset: Any) -> Attributes | None:
    """Read a dataset's attributes. Returns None if its stored numbers need no decoding."""
    dtype = dataset.dtype.newbyteorder("<")
    if dtype.kind not in "iuf" or not len(dataset.attrs):
        return None
    numbers = {name: _numbers(dataset, name) for name in ("scale_factor", "add_offset", "_FillValue", "missing_value")}
    numbers = {name: values for name, values in numbers.items() if values.size}
    listed = [f"{name} = {', '.join(map(str, values))}" for name, values in numbers.items()]

    unsigned = text_attribute(dataset, "_Unsigned").lower()
    integers = None
    if (dtype.kind, unsigned) in (("i", "true"), ("u", "false")):
        integers = np.dtype(f"<{'u' if dtype.kind == 'i' else 'i'}{dtype.itemsize}")
        listed.append(f"_Unsigned = {unsigned}")

    units, calendar = text_attribute(dataset, "units").strip(), text_attribute(dataset, "calendar").lower()
    time, unapplied = None, ""
    if " since " in units:
        listed.append(f"units = {units!r}" + (f", calendar = {calendar!r}" if calendar else ""))
        time = _time(units) if calendar in _CALENDARS else None
        unapplied = "" if time else listed[-1]

    if not (numbers or integers or time):
        return Attributes(listed, None, unapplied) if listed else None
    scale, offset = (numbers[name][0] if name in numbers else None for name in ("scale_factor", "add_offset"))
    markers = [value for name in ("_FillValue", "missing_value") for value in numbers.get(name, ())]
    missing = _storable(markers, dtype, integers)
    result = integers or dtype
    if scale is not None or offset is not None:
        result = _scaled_dtype(result, scale, offset)
    elif markers and not time and result.kind != "f":
        result = np.dtype(np.float32 if result.itemsize <= 2 else np.float64)
    decoding = Decoding(
        integers.str if integers else None,
        missing,
        None if scale is None else float(scale),
        None if offset is None else float(offset),
        result.str,
        time,
    )
    return Attributes(listed, decoding, unapplied)


def _numbers(dataset: Any, name: str) -> Array:
    """Return a numeric attribute's values, without NaN. xarray writes NaN as a fill value, and it needs no decoding."""
    values = np.asarray(dataset.attrs.get(name, ())).reshape(-1)
    return values[~np.isnan(values)] if values.dtype.kind in "iuf" else np.zeros(0)


def _storable(markers: list[Any], dtype: np.dtype[Any], integers: np.dtype[Any] | None) -> list[int | float]:
    """Return the missing-value markers as they appear in the data. A marker that the dtype cannot hold is dropped."""
    with np.errstate(invalid="ignore", over="ignore"):
        cast = [(marker, marker.astype(dtype).astype(integers or dtype)) for marker in markers]
    return [own.item() for marker, own in cast if dtype.kind == "f" or marker in (own, own.astype(dtype))]


def _scaled_dtype(dtype: np.dtype[Any], scale: Any, offset: Any) -> np.dtype[Any]:
    """Return the dtype after scaling: float32 if the attributes are float32, unless xarray would use float64."""
    if scale is None or scale.dtype.kind != "f" or scale.dtype.itemsize != 4:
        return np.dtype(np.float64)
    if offset is not None and (offset.dtype != scale.dtype or (dtype.kind in "iu" and dtype.itemsize == 4)):
        return np.dtype(np.float64)
    return np.dtype(np.float32)


def _time(units: str) -> tuple[int, int] | None:
    """Return the unit and the reference date in nanoseconds, or None if they do not fit NumPy's datetime64[ns]."""
    found = _TIME_UNITS.fullmatch(units)
    if not found or found["unit"].lower() not in _NANOSECONDS or not 1678 <= int(found["year"]) <= 2261:
        return None
    year, month, day, hour, minute, second, zone_hours, zone_minutes = (
        int(found[part] or 0)
        for part in ("year", "month", "day", "hour", "minute", "second", "zone_hours", "zone_minutes")
    )
    try:
        date = datetime(year, month, day, hour, minute, second, tzinfo=UTC)
    except ValueError:
        return None
    date -= timedelta(hours=zone_hours, minutes=zone_minutes) * (-1 if found["sign"] == "-" else 1)
    fraction = int((found["fraction"] or "").ljust(9, "0")[:9])
    return _NANOSECONDS[found["unit"].lower()], int(date.timestamp()) * 10**9 + fraction
