"""Turning the bytes of a user's file into text."""

import codecs
import json

from batchwell.errors import ConfigError
from batchwell_workers.storage import files, placeholders
from batchwell_workers.storage.folders import Item

_MARKED = ("utf-8-sig", "utf-16", "utf-32")


def check_encoding(name: str | None) -> None:
    """Refuse a config's `encoding` unless it names an encoding of text."""
    try:
        "".encode(codecs.lookup(name or "utf-8").name)
    except (LookupError, ValueError):
        raise ConfigError(f'encoding {name!r} is unknown. Write it like "utf-8" or "cp1252".') from None


def encoding_of(head: bytes, stated: str | None = None) -> str:
    """Return the encoding of a text that starts with `head`.

    A byte-order mark comes first, since no text in a legacy encoding starts with one. Next is the `stated` encoding,
    and the default is UTF-8. A legacy encoding is never guessed.
    """
    found = json.detect_encoding(head[:4])  # it also knows UTF-16 without a mark, by its zero bytes
    return stated if stated and found not in _MARKED else found


def decode_text(data: bytes, errors: str = "strict") -> str:
    return data.decode(encoding_of(data), errors)


def read_text(item: Item, limit: int, what: str) -> str:
    """Read a whole text file that a config depends on, or raise ConfigError. `what` names its kind, as in "a list"."""
    try:
        return decode_text(read_checked(item, limit, what)).rstrip("\x1a")  # DOS programs end a file with Ctrl-Z
    except UnicodeDecodeError:
        raise not_utf8(item) from None


def read_checked(item: Item, limit: int, what: str) -> bytes:
    """Read a whole file. Raises ConfigError if it has over `limit` bytes, cannot be read, or is a placeholder."""
    if item.stamp.size > limit:
        raise ConfigError(f"{item} has {item.stamp.size:,} bytes; the limit for {what} is {limit:,}.")
    with files.reading(item):
        data = item.whole().read()
    if stand_in := placeholders.describe(data):
        raise ConfigError(f"{item} {stand_in}.")
    return data


def not_utf8(item: Item) -> ConfigError:
    return ConfigError(f"{item} is not UTF-8. Save it as UTF-8.")
