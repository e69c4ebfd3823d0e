"""What a request with `format=view` asks about a batch. It travels to the worker as the build's format."""

from typing import Literal, get_args

import msgspec

VIEW = "view"
MAX_VIEW_ROWS = 256

Kind = Literal["text", "values", "tokens", "signal", "pictures"]  # the ways to show one field of one row
Part = Literal["rows", "row", "originals", "sound", Kind]
PARTS: tuple[Part, ...] = get_args(Part)


class ViewRequest(msgspec.Struct, frozen=True):
    part: Part = "rows"
    row: int = 0
    rows: int = MAX_VIEW_ROWS
    field: str | None = None
    start: int = 0  # the first field for `rows` and `row`, and otherwise the first item of the field

    def as_format(self) -> str:
        return VIEW + msgspec.json.encode(self).decode()

    @classmethod
    def of(cls, format: str) -> "ViewRequest":
        return msgspec.json.decode(format.removeprefix(VIEW), type=cls)


def is_view(format: str) -> bool:
    return format.startswith(VIEW)
