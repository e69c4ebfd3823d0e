"""The `function` source, which calls a user's function to generate each sample."""

from typing import Any

import msgspec

from batchwell_workers.batches import tree
from batchwell_workers.formats.images.hints import Hint
from batchwell_workers.order.rng import Draws
from batchwell_workers.protocol.params import Count
from batchwell_workers.sources.base import Source
from batchwell_workers.storage.index import IndexBuilder
from batchwell_workers.storage.passes import SourceFile, key_of
from batchwell_workers.usercode.context import Context


class FunctionParams(msgspec.Struct, frozen=True):
    call: str
    samples: Count
    args: dict[str, Any] = {}
    deterministic: bool = False


class FunctionSource(Source[FunctionParams]):
    Params = FunctionParams

    def __init__(self, params: FunctionParams, context: Context) -> None:
        super().__init__(params, context)
        self.random = self.is_synthetic = not (params.deterministic or context.deterministic)
        self._function = context.function(params.call, params.args, 0)

    def scan(self, index: IndexBuilder) -> int:
        return self.params.samples

    def files(self) -> list[SourceFile]:
        return [SourceFile(key_of(self.params.samples), self.params.samples, 0)]

    def read(self, id: int, draws: Draws, hint: Hint | None) -> Any:
        sample = self._function(draws)
        if sample is None:
            raise ValueError(f"{self.params.call} returned None instead of a sample")
        return tree.private_copy(sample)
