"""The config keys of a stream, and their validation."""

import itertools
import re
from fractions import Fraction
from typing import Annotated, Any, Literal

import msgspec

from batchwell._local import pickled_objects
from batchwell._wire.address import RANGES, check_choice
from batchwell.errors import ConfigError
from batchwell_workers.protocol.params import Count

MAX_BAD = 1_000_000  # limited because the ids of bad samples are kept in memory
MAX_BAD_NAMED = 250_000  # further ones are listed by their id alone
# The values that `local()` gives `subset` and `weights` when it sends them as arrays.
SENT_SUBSET, SENT_WEIGHTS = f"{pickled_objects.MODULE}:subset", f"{pickled_objects.MODULE}:weights"

Annotation = Literal["mask", "instances", "keypoints", "boxes", "image"]
BoxFormat = Literal["xyxy", "xywh", "cxcywh"]
USUAL_ANNOTATIONS: dict[str, Annotation] = {"mask": "mask", "keypoints": "keypoints", "boxes": "boxes"}

_PERCENT = r"\s*(\d{1,3}(?:\.\d{1,12})?) ?%\s*"


IGNORED = -100  # the label of a token that is left out of the loss, as in PyTorch
MAX_ROW = 1 << 24  # tokens in a packed row
PACKED_FIELDS = ("input_ids", "position_ids", "labels", "segment_ids")


def labels_of(field: str) -> str:
    """Return the name of the labels that belong to a field of token ids."""
    return "labels" if field == "input_ids" else f"{field}_labels"


class PackSpec(msgspec.Struct, frozen=True, kw_only=True):
    length: Annotated[int, msgspec.Meta(ge=1, le=MAX_ROW)]
    field: str = "input_ids"
    method: Literal["concat", "fit"] = "concat"
    overflow: Literal["error", "split", "truncate", "drop"] = "error"
    pad: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] = 0
    seed: int = 0
    carry: Annotated[list[str], msgspec.Meta(max_length=64)] = []
    segment_ids: bool = False

    def __post_init__(self) -> None:
        check_choice("seed", self.seed)
        if self.method == "concat" and self.overflow not in ("error", "split"):
            raise ConfigError(
                f'overflow is "{self.overflow}", but concat cuts rows and loses nothing. Set method = "fit".'
            )
        if made := [name for name in self.carry if name in (*PACKED_FIELDS, self.field)]:
            raise ConfigError(f"carry names {made[0]!r}, which pack makes itself. Leave it out, or rename that field.")
        if len(set(self.carry)) < len(self.carry):
            raise ConfigError("carry names a field twice.")


MAX_ROWS = RANGES["batch_size"][1]
MAX_EDGES = 4096
_ImageSide = Annotated[int, msgspec.Meta(ge=1, le=8192)]


class BucketSpec(msgspec.Struct, frozen=True, kw_only=True):
    by: Annotated[str, msgspec.Meta(min_length=1)]
    budget: Annotated[float, msgspec.Meta(gt=0, le=2**53)] | None = None
    rows: Annotated[int, msgspec.Meta(ge=1, le=MAX_ROWS)] | None = None
    edges: Annotated[list[float], msgspec.Meta(min_length=1, max_length=MAX_EDGES)] | None = None
    stretch: Annotated[float, msgspec.Meta(ge=1, le=1000)] = 1
    overflow: Literal["error", "drop"] = "error"
    size: _ImageSide | None = None
    multiple: _ImageSide = 64

    def __post_init__(self) -> None:
        if self.budget is None and self.rows is None:
            raise ConfigError("it needs `budget` (rows × the longest row), or `rows`, or both.")
        if self.edges and (self.edges[0] <= 0 or any(a >= b for a, b in itertools.pairwise(self.edges))):
            raise ConfigError(f"edges is {self.edges!s:.80}; they are upper lengths, so they must be above 0 and rise.")
        if not self.is_aspect and (self.size or self.multiple != 64):
            raise ConfigError('size and multiple go with by = "aspect". To round lengths up, give `pad` a multiple.')
        if self.is_aspect and (self.edges or self.stretch != 1):
            raise ConfigError('edges and stretch are about lengths. With by = "aspect", set size and multiple.')
        if self.is_aspect and (self.size or 0) < self.multiple:
            raise ConfigError(
                f'by = "aspect" needs a size of at least multiple, which is {self.multiple}. With size = 1024, an '
                "image gets about 1024×1024 pixels."
            )

    @property
    def is_aspect(self) -> bool:
        return self.by == "aspect"


MAX_CHANGES = 1000
Exclude = list[int | str] | str  # ids and paths, or a file of them
_CONFLICTS = {
    ("pack", "weights"): "weights cannot go with pack, whose rows hold several samples. Mix packed streams instead.",
    ("buckets", "weights"): (
        "weights cannot go with buckets, which serve each sample once an epoch. Mix bucketed streams instead."
    ),
    ("pack", "buckets"): "pack makes rows of one length, so buckets have nothing to sort. Remove one of the keys.",
    ("pack", "outputs"): "outputs are made from an image, which a packed row does not have. Remove one of the keys.",
}


class StreamSpec(msgspec.Struct, frozen=True, kw_only=True):
    source: dict[str, Any]
    ops: list[Any] | Literal["train", "val"] = []
    batch_ops: list[Any] = []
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
    filter: str | None = None
    pack: PackSpec | None = None
    buckets: BucketSpec | None = None
    subset_by: str | None = None
    exclude: Exclude | dict[str, Exclude] | None = None
    changes: Annotated[list[dict[str, Any]], msgspec.Meta(max_length=MAX_CHANGES)] = []

    def __post_init__(self) -> None:
        check_choice("batch_size", self.batch_size)
        check_choice("seed", self.seed)
        self.bad_ceiling(1)
        if self.subset != SENT_SUBSET:
            self.share()
        self._check_keys_of_kind()
        self._check_combinations()

    def _check_keys_of_kind(self) -> None:
        """Refuse the keys that a mix or a generator cannot take."""
        if self.kind in ("mix", "generator"):
            for key in ("subset", "weights", "samples", "filter", "pack", "buckets", "subset_by"):
                if getattr(self, key) is not None:
                    in_mix = "Set it in its source" if key == "samples" else "Set it on its children"
                    fix = in_mix if self.kind == "mix" else "It has no index"
                    raise ConfigError(f"a {self.kind} takes no {key}. {fix}.")
        if self.kind == "mix" and self.box_format != "xyxy":
            raise ConfigError("a mix takes no box_format, since its children give x1, y1, x2, y2. Set it on them.")
        if self.kind != "generator":
            return
        if self.changes or self.exclude is not None:
            raise ConfigError("a generator has no positions and no ids, so it takes no changes and no exclude.")
        if self.on_error == "skip":
            raise ConfigError("a generator cannot skip: it has no other sample to put in. Catch the error in it.")
        if self.graph:
            raise ConfigError(
                "a generator takes no graph: its batches cannot be made again. Use batchwell.Graph in it."
            )

    def _check_combinations(self) -> None:
        if self.exclude is not None and isinstance(self.exclude, dict) != (self.kind == "mix"):
            form = '{ web = [17, "shard-3.jsonl"] }, by child' if self.kind == "mix" else '[17, "cats/3.jpg"]'
            raise ConfigError(f"exclude is {self.exclude!r:.80}; write it like {form}.")
        if self.subset_by is not None and self.subset in (None, SENT_SUBSET):
            raise ConfigError('subset_by says how `subset` divides the samples. Add a share, as in subset = "0%:90%".')
        if self.box_format != "xyxy" and "boxes" not in self.followers.values():
            raise ConfigError('box_format is set, but annotations names no boxes. Add them, as in { bbox = "boxes" }.')
        for (one, other), reason in _CONFLICTS.items():
            if getattr(self, one) and getattr(self, other):
                raise ConfigError(reason)
        if self.samples and not self.weights:
            raise ConfigError("samples is the length of a weighted epoch, and needs weights. For a part, use subset.")

    @property
    def kind(self) -> str:
        """The source's `type`, or "" if the type is left to be inferred."""
        return str(self.source.get("type", ""))

    @property
    def is_measured(self) -> bool:
        """Whether the stream's order depends on a pass over its samples."""
        return self.is_filtered_or_arranged or self.subset_by is not None

    @property
    def is_filtered_or_arranged(self) -> bool:
        return self.filter is not None or self.pack is not None or self.buckets is not None

    @property
    def has_lasting_results(self) -> bool:
        """Whether what is measured may outlive the service. Only `version` shows when the data behind code changes."""
        return self.kind not in ("dataset", "function") or self.version != ""

    @property
    def children(self) -> list[str]:
        """The streams that a mix names, in any of its phases."""
        if self.kind != "mix":
            return []
        phases = self.source.get("phases")
        tables = [self.source, *(phases if isinstance(phases, list) else [])]
        named = (table.get("streams") for table in tables if isinstance(table, dict))
        return list(dict.fromkeys(name for streams in named if isinstance(streams, dict) for name in streams))

    @property
    def followers(self) -> dict[str, Annotation]:
        """The annotation fields, which geometric ops move together with the image, and the kind of each."""
        if self.annotations is not None:
            return self.annotations
        has_instances = isinstance(asked := self.source.get("coco_fields"), list) and "masks" in asked
        return {**USUAL_ANNOTATIONS, "masks": "instances"} if has_instances else USUAL_ANNOTATIONS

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
