"""The `call` op, which runs the user's own function on a sample."""

import sys
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from batchwell.errors import ConfigError, some
from batchwell_workers.batches import tree
from batchwell_workers.ops.base import Op
from batchwell_workers.ops.box_rows import first_boxes, left_behind, length_of
from batchwell_workers.order.rng import Draws
from batchwell_workers.protocol.params import Probability
from batchwell_workers.runtime import notes
from batchwell_workers.usercode.context import Context

if TYPE_CHECKING:
    from batchwell_workers.ops.torchvision_call import TorchvisionCall


class Call(Op, kw_only=True):
    """Calls a user's function. With `field`, the function receives only that field, and its result replaces it."""

    runs_user_code: ClassVar[bool] = True
    call: str
    args: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)
    field: str | None = None
    deterministic: bool = False
    p: Probability = 1.0

    def open(self, context: Context) -> None:
        self._function = context.function(self.call, self.args, 1)
        self._random = not (self.deterministic or context.deterministic)
        self._annotations, self._watches_boxes = context.annotations, True
        self.torchvision: TorchvisionCall | None = None
        self._image, self._watches_v2 = self.field or context.annotated, False
        if "torchvision.transforms" in sys.modules:  # otherwise the function cannot be a torchvision transform
            from batchwell_workers.ops import torchvision_call

            steps = torchvision_call.steps_of(self._function.target)
            if any(map(torchvision_call.is_torchvision, steps)):
                self.torchvision = torchvision_call.TorchvisionCall(steps, self.field, context)
            elif torchvision_call.holds_v2(self._function.target):
                self._watches_v2 = True

    @property
    def random(self) -> bool:
        return super().random or self._random

    def reaches(self, name: str) -> bool:
        """Whether the function is given the field `name`."""
        return self.field is None or f"{name}/".startswith(f"{self.field}/")

    def changes(self, field: str) -> bool:
        return self.reaches(field) or self.torchvision is not None

    def __call__(self, sample: Any, draws: Draws) -> Any:
        return self.run(sample, draws, ())[0]

    def run(self, sample: Any, draws: Draws, ragged: Collection[str]) -> tuple[Any, set[str]]:
        """Return the changed sample, and the `ragged` fields that the function may have brought to a fixed length."""
        changed, resized = self._apply(sample, draws, ragged)
        if self._watches_boxes:
            self._warn_if_out_of_step(sample, changed)
        return changed, resized

    def _apply(self, sample: Any, draws: Draws, ragged: Collection[str]) -> tuple[Any, set[str]]:
        if self.torchvision:
            self._function.seed(draws)
            return tree.private_copy(self.torchvision(tree.writable(sample))), set()
        path = [] if self.field is None else tree.path_to(sample, self.field)
        given = tree.writable(tree.get(sample, path))
        before = _fields(tree.put(sample, path, given), ragged) if ragged else {}
        result = self._function(draws, given)
        if result is None:
            raise ConfigError(f"{self.call} returned None; it must return the changed sample.")
        if self._watches_v2:
            self._watches_v2 = False  # checking one sample in each worker is enough
            self._warn_if_untouched(tree.put(sample, path, given), tree.put(sample, path, result))
        after = _fields(tree.put(sample, path, result), ragged) if ragged else {}
        resized = {name for name, leaf in after.items() if not self._is_kept(name, before.get(name), leaf)}
        return tree.put(sample, path, tree.private_copy(result)), resized

    def _warn_if_out_of_step(self, sample: Any, changed: Any) -> None:
        if (boxes := first_boxes(sample, self._annotations)) is None:
            self._watches_boxes = False  # a stream without boxes pays for one search
        elif names := left_behind(sample, changed, boxes, self._annotations):
            notes.add(
                f"{self.call} drops rows of {boxes!r}, and not of {some(names, 8)}, so they do not match any more. "
                "Drop the same rows there, or remove what you do not need with an earlier `select`."
            )

    def _warn_if_untouched(self, given: Any, result: Any) -> None:
        """Warn if the function returned the image array unchanged.

        We cannot convert the input of a v2 transform that the user's function calls, and v2 transforms ignore arrays.
        """
        before, after = (_fields(sample, [self._image]).get(self._image) for sample in (given, result))
        if after is before and isinstance(before, np.ndarray):
            notes.add(
                f"{self.call} uses a torchvision v2 transform, and returned {self._image!r} untouched. Such transforms "
                "pass over NumPy arrays. Make the transform a `call` op of its own, or give it a tensor or a PIL image."
            )

    def _is_kept(self, name: str, before: Any, after: Any) -> bool:
        """Return whether the function left a ragged field's length alone.

        An unchanged length counts only for annotations. For other fields it proves nothing, because many rows of tokens
        already have the length that they are padded to.
        """
        is_annotation = name in self._annotations or name == "box_labels"
        return after is before or (is_annotation and length_of(after) == length_of(before))


def _fields(sample: Any, names: Collection[str]) -> dict[str, Any]:
    return {name: tree.get(sample, path) for name in names if (path := tree.find(sample, name))}
