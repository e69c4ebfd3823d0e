"""Checking a config table against the Struct that declares its keys."""

import math
import re
from collections.abc import Collection, Mapping
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec

from batchwell.errors import ConfigError, suggest

S = TypeVar("S", bound=msgspec.Struct)
T = TypeVar("T")

Count = Annotated[int, msgspec.Meta(ge=1, le=2**53 - 1)]
Probability = Annotated[float, msgspec.Meta(ge=0, le=1)]

_WORDS = {
    "int": "a whole number",
    "float": "a number",
    "str": "text in quotes",
    "bool": "true or false",
    "array": "a list",
    "object": "a table",
}
_EXAMPLES = {"source": '{ path = "photos" }', "subset": '"0%:80%"', "ops": '[{ op = "flip" }]', "ragged": '["boxes"]'}
_EXAMPLES |= {"pack": "{ length = 2048 }", "filter": '"filters.py:keep"', "buckets": '{ by = "audio", rows = 8 }'}


def parse(table: Any, kind: type[S], where: str, also: Collection[str] = ()) -> S:
    """Check `table` and return it as an instance of `kind`.

    `where` names the table in errors. `also` lists the extra keys that the caller handles itself.
    """
    if not isinstance(table, Mapping):
        raise ConfigError(f"{where} is {table!r:.80}; it must be a table of keys and values{_example_for(where)}.")
    fields = {field.name: field for field in msgspec.structs.fields(kind)}
    values = {}
    for key, value in table.items():
        if key in fields and value is not None and (inner := _table_type(fields[key].type)):
            values[key] = parse(value, inner, f"{where}.{key}")
        elif key in fields:
            values[key] = _convert(value, fields[key].type, f"{where}.{key}", _EXAMPLES.get(key, ""))
        elif key not in also:
            raise ConfigError(f"{where} has an unknown key {key!r}. {suggest(key, [*fields, *also])}")
    for name, field in fields.items():
        if field.required and name not in values:
            raise ConfigError(f"{where} needs the key {name!r}.")
    try:
        return kind(**values)
    except ConfigError as error:
        raise ConfigError(f"{where}: {error}") from None


def _example_for(where: str) -> str:
    example = _EXAMPLES.get(where.rpartition(".")[2])
    return f", as in {example}" if example else ""


def _table_type(kind: Any) -> type[msgspec.Struct] | None:
    """Return the Struct in the type of an optional table, such as `PackSpec | None`."""
    options = kind.__args__ if isinstance(kind, UnionType) else ()
    return next((each for each in options if isinstance(each, type) and issubclass(each, msgspec.Struct)), None)


def choose(table: Any, key: str, known: Mapping[str, T], where: str) -> T:
    """Return the entry of `known` that `table[key]` names, such as a source type or an op."""
    if not isinstance(table, Mapping) or key not in table:
        example = f'{{ {key} = "{next(iter(known))}", ... }}'
        raise ConfigError(f"{where} is {table!r:.80}; it must be a table with the key {key!r}, as in {example}.")
    name = table[key]
    if not isinstance(name, str) or name not in known:
        raise ConfigError(f"{where} has an unknown {key} {name!r}. {suggest(name, known)}")
    return known[name]


def _convert(value: Any, kind: Any, where: str, example: str) -> Any:
    try:
        converted = msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        reason = re.sub(r"( - at .*|, got .*)$", "", str(error))
        if reason.startswith("Expected "):
            reason = "it must be " + re.sub(r"`([^`]*)`", _in_words, reason.removeprefix("Expected "))
            reason += example and f", as in {example}"
        elif reason.startswith("Invalid enum"):
            reason = f"that is not a known value. {suggest(value, _choices(kind))}".rstrip(".")
        subject = f"{where} holds" if " - at " in str(error) else f"{where} is"
        raise ConfigError(f"{subject} {value!r:.80}; {reason}{'' if reason.endswith('?') else '.'}") from None
    for number in converted if isinstance(converted, list | tuple) else [converted]:
        if isinstance(number, float) and not math.isfinite(number):
            raise ConfigError(f"{where} is {value!r}; numbers must be finite.")
    return converted


def _choices(kind: Any) -> list[str]:
    """Return the values of every Literal in a type, which may be a union, a list or a table of them."""
    if get_origin(kind) is Literal:
        return [str(value) for value in get_args(kind)]
    return list(dict.fromkeys(choice for part in get_args(kind) for choice in _choices(part)))


def _in_words(match: re.Match[str]) -> str:
    return " or ".join(_WORDS.get(name, name) for name in match[1].split(" | ") if name != "null")


def chosen(params: msgspec.Struct) -> dict[str, Any]:
    """Return the keys whose values differ from their defaults.

    Fingerprints use only these keys, so a key that a later release adds does not change them.
    """
    values = {}
    for field in msgspec.structs.fields(params):
        default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        if (value := getattr(params, field.name)) != default:
            values[field.name] = chosen(value) if isinstance(value, msgspec.Struct) else value
    return values
