"""The user's own function of a sample."""

from typing import Any, ClassVar

from batchwell.errors import ConfigError
from batchwell_workers.batches import tree
from batchwell_workers.context import Context
from batchwell_workers.ops.base import Op
from batchwell_workers.rng import Draws


class Call(Op, kw_only=True):
    """With `field`, the function is given that field alone and its result replaces it."""

    runs_user_code: ClassVar[bool] = True
    call: str
    args: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)
    field: str | None = None
    deterministic: bool = False

    def open(self, context: Context) -> None:
        self._function = context.function(self.call, self.args, 1)
        self._random = not (self.deterministic or context.deterministic)

    @property
    def random(self) -> bool:
        return self._random

    def renamed(self, name: str) -> str | None:
        return None if self.field in (None, name) else name

    def __call__(self, sample: Any, draws: Draws) -> Any:
        path = [] if self.field is None else tree.path_to(sample, self.field)
        result = self._function(draws, tree.writable(tree.get(sample, path)))
        if result is None:
            raise ConfigError(f"{self.call} returned None; it must return the changed sample.")
        return tree.put(sample, path, tree.private_copy(result))
