"""A stream's keys, as the config spells them."""

import re
from typing import Any, Literal

import msgspec

from batchwell.address import check_choice
from batchwell.errors import ConfigError

MAX_BAD = 1_000_000  # their ids are kept in memory


class StreamSpec(msgspec.Struct, frozen=True, kw_only=True):
    source: dict[str, Any]
    ops: list[Any] = []
    batch_size: int = 64
    shuffle: bool = True
    seed: int = 0
    last: Literal["keep", "pad", "drop"] = "keep"
    on_error: Literal["fail", "skip"] = "fail"
    max_bad: int | str | None = None
    ragged: list[str] = []
    collate: str | None = None
    deterministic: bool = False
    version: str | int = ""

    def __post_init__(self) -> None:
        check_choice("batch_size", self.batch_size)
        check_choice("seed", self.seed)
        self.bad_ceiling(1)

    def bad_ceiling(self, samples: int) -> int:
        """How many different samples `skip` may replace."""
        if self.max_bad is None:
            return min(max(20, samples // 20), MAX_BAD)
        if isinstance(self.max_bad, int) and 0 <= self.max_bad <= MAX_BAD:
            return self.max_bad
        share = re.fullmatch(r"(\d{1,3}(?:\.\d+)?) ?%", str(self.max_bad))
        if not share or float(share[1]) > 100:
            raise ConfigError(f'max_bad is {self.max_bad!r}; give a count up to {MAX_BAD}, or a share like "5%".')
        return min(int(samples * float(share[1]) / 100), MAX_BAD)
