"""The base class of the ops that turn text into token ids."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np

from batchwell._wire.frame import Array
from batchwell.errors import ConfigError
from batchwell_workers.batches import tree
from batchwell_workers.batches.batch import Decode
from batchwell_workers.formats.text import tokenizer as tokenizers
from batchwell_workers.formats.text.tokenizer import SavedTokenizer
from batchwell_workers.ops.base import Op
from batchwell_workers.protocol.spec import labels_of
from batchwell_workers.storage.index import Index, IndexBuilder
from batchwell_workers.usercode.context import Context

MAX_TEXT = 1 << 25  # characters. A tokenizer needs about a hundred bytes of memory for each

Name = Annotated[str, msgspec.Meta(min_length=1)]


class TextOp(Op, kw_only=True):
    tokenizer: Name
    revision: str | None = None
    into: Name = "input_ids"

    @property
    def keys_without_effect(self) -> Collection[str]:
        return ("tokenizer", "revision", "template")  # `scan` returns the content that they stand for

    @property
    def gives_labels(self) -> bool:
        raise NotImplementedError

    @property
    def new_fields(self) -> Collection[str]:
        return (self.into, "labels", labels_of(self.into)) if self.gives_labels else (self.into,)

    @property
    def ragged_fields(self) -> Collection[str]:
        return self.new_fields

    def open(self, context: Context) -> None:
        super().open(context)
        self._context = context
        self._shared: Array | None = None

    def find(self, index: IndexBuilder | None) -> SavedTokenizer:
        return tokenizers.find(self.tokenizer, self.revision, self._context, index)

    def scan(self, index: IndexBuilder | None, place: str) -> str:
        saved = self.find(index)
        if index:
            index.add(place, np.frombuffer(msgspec.msgpack.encode(saved), np.uint8), in_fingerprint=False)
        else:
            self.saved = saved
        return repr((saved.digest, self.depends_on(saved)))

    def depends_on(self, saved: SavedTokenizer) -> Any:
        """Return what decides the op's result, apart from its keys and the tokenizer's digest."""
        raise NotImplementedError

    @property
    def library_versions(self) -> Sequence[str]:
        return tokenizers.library_versions()

    def attach(self, index: Index, place: str) -> None:
        self._shared = index[place]

    @functools.cached_property
    def saved(self) -> SavedTokenizer:
        assert self._shared is not None
        return msgspec.msgpack.decode(self._shared.data, type=SavedTokenizer)

    @functools.cached_property
    def backend(self) -> Any:
        return self.saved.load()

    @property
    def decoders(self) -> Mapping[str, Decode]:
        return {self.into: lambda ids: self.backend.decode(ids, skip_special_tokens=False)}

    def value_of(self, sample: Any, field: str) -> Any:
        """Return a field. If only some samples may lack it, each of those is a bad sample."""
        try:
            value = tree.get(sample, tree.path_to(sample, field))
        except ConfigError as error:
            raise ValueError(str(error).rstrip(".")) if self._context.skips else error from None
        if value is None:
            raise ValueError(f"field {field!r} is missing or null")
        return value

    def encode(self, text: str, add_special_tokens: bool, with_offsets: bool) -> Any:
        if len(text) > MAX_TEXT:
            raise ValueError(f"the text has {len(text):,} characters; the limit is {MAX_TEXT:,}. Split the document")
        encode = self.backend.encode_batch if with_offsets else self.backend.encode_batch_fast
        try:
            return encode([text], add_special_tokens=add_special_tokens)[0]
        except Exception as error:  # `tokenizers` raises the base class
            raise ValueError(f"the tokenizer cannot encode the text: {error}") from None

    def with_tokens(self, sample: Any, ids: Array, labels: Array | None) -> Any:
        """Add the op's fields. `labels` is never taken from the field `input_ids` for another one."""
        if not isinstance(sample, Mapping):
            is_branch = isinstance(sample, list | tuple)
            sample = {str(at): part for at, part in enumerate(sample)} if is_branch else {tree.LONE: sample}
        added = {self.into: ids} if labels is None else {self.into: ids, labels_of(self.into): labels}
        if labels is not None and "labels" not in sample and "input_ids" not in sample:
            added["labels"] = labels
        return {**sample, **added}
