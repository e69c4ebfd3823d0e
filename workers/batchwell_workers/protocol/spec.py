"""The config keys of a stream, and their validation."""

import re
from fractions import Fraction
from typing import Any, Literal

import msgspec

from batchwell._local import pickled_objects
from batchwell._wire.address import check_choice
from batchwell.errors import ConfigError
from batchwell_workers.protocol.params import Count

MAX_BAD = 1_000_000  # limited because the ids of bad samples are kept in memory
# The values that `local()` gives `subset` and `weights` when it sends them as arrays.
SENT_SUBSET, SENT_WEIGHTS = f"{pickled_objects.MODULE}:subset", f"{pickled_objects.MODULE}:weights"

Annotation = Literal["mask", "keypoints", "boxes", "image"]
BoxFormat = Literal["xyxy", "xywh", "cxcywh"]
USUAL_ANNOTATIONS: dict[str, Annotation] = {"mask": "mask", "keypoints": "keypoints", "boxes": "boxes"}

_PERCENT = r"\s*(\d{1,3}(?:\.\d{1,12})?) ?%\s*"


class StreamSpec(msgspec.Struct, frozen=True, kw_only=True):
    source: dict[str, Any]
    ops: list[Any] | Literal["train", "val"] = []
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
    subset: str | None = None
    weights: str | None = None
    samples: Count | None = None
    outputs: dict[str, list[Any]] = {}
    annotations: dict[str, Annotation] | None = None
    box_format: BoxFormat = "xyxy"
    graph: str | None = None
    scale_jpeg: bool = True

    def __post_init__(self) -> None:
        check_choice("batch_size", self.batch_size)
        check_choice("seed", self.seed)
        self.bad_ceiling(1)
        if self.subset != SENT_SUBSET:
            self.share()
        if self.kind in ("mix", "generator"):
            for key in ("subset", "weights", "samples"):
                if getattr(self, key) is not None:
                    fix = (
                        "Set it on its children, or `samples` in its source"
                        if self.kind == "mix"
                        else "It has no index"
                    )
                    raise ConfigError(f"a {self.kind} takes no {key}. {fix}.")
        if self.kind == "mix" and self.box_format != "xyxy":
            raise ConfigError("a mix takes no box_format, since its children give x1, y1, x2, y2. Set it on them.")
        if self.box_format != "xyxy" and "boxes" not in self.followers.values():
            raise ConfigError('box_format is set, but annotations names no boxes. Add them, as in { bbox = "boxes" }.')
        if self.kind == "generator" and self.on_error == "skip":
            raise ConfigError("a generator cannot skip: it has no other sample to put in. Catch the error in it.")
        if self.kind == "generator" and self.graph:
            raise ConfigError(
                "a generator takes no graph: its batches cannot be made again. Use batchwell.Graph in it."
            )
        if self.samples and not self.weights:
            raise ConfigError("samples is the length of a weighted epoch, and needs weights. For a part, use subset.")

    @property
    def kind(self) -> str:
        """The source's `type`, or "" if the type is left to be inferred."""
        return str(self.source.get("type", ""))

    @property
    def children(self) -> list[str]:
        named = self.source.get("streams")
        return list(named) if self.kind == "mix" and isinstance(named, dict) else []

    @property
    def followers(self) -> dict[str, Annotation]:
        """The annotation fields, which geometric ops move together with the image, and the kind of each."""
        return USUAL_ANNOTATIONS if self.annotations is None else self.annotations

    def share(self) -> tuple[Fraction, Fraction]:
        """Return the start and the end of `subset` as fractions of the source."""
        ends = re.fullmatch(f"(?:{_PERCENT})?:(?:{_PERCENT})?", ":" if self.subset is None else self.subset)
        low, high = (Fraction(ends[1] or 0), Fraction(ends[2] or 100)) if ends else (Fraction(), Fraction())
        if not low < high <= 100:
            raise ConfigError(f'subset is {self.subset!r}; write it like "0%:90%" or "90%:100%".')
        return low / 100, high / 100

    def bad_ceiling(self, samples: int) -> int:
        """Return how many distinct bad samples `on_error = "skip"` may replace in a stream of this length."""
        if self.max_bad is None:
            return min(max(20, samples // 20), MAX_BAD)
        if isinstance(self.max_bad, int) and 0 <= self.max_bad <= MAX_BAD:
            return self.max_bad
        share = re.fullmatch(_PERCENT, str(self.max_bad))
        if not share or float(share[1]) > 100:
            raise ConfigError(f'max_bad is {self.max_bad!r}; give a count up to {MAX_BAD}, or a share like "5%".')
        return min(int(samples * float(share[1]) / 100), MAX_BAD)
