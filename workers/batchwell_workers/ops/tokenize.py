"""The `tokenize` op, which turns a text into token ids."""

import bisect
import functools
from typing import Any

import numpy as np

from batchwell.errors import ConfigError
from batchwell_workers.formats.text.tokenizer import SavedTokenizer
from batchwell_workers.ops.text import TextOp
from batchwell_workers.order.rng import Draws
from batchwell_workers.protocol.spec import IGNORED
from batchwell_workers.runtime import notes
from batchwell_workers.storage.text import decode_text
from batchwell_workers.usercode.context import Needed


class Tokenize(TextOp, kw_only=True):
    """Adds the ids of `field`, and the end token. With `prompt`, that field comes first and is left out of `labels`."""

    field: str = "text"
    eos: bool | str = True
    prompt: str | None = None

    @property
    def gives_labels(self) -> bool:
        return self.prompt is not None

    @property
    def reads(self) -> Needed:
        return Needed((self.field,) if self.prompt is None else (self.prompt, self.field))

    def depends_on(self, saved: SavedTokenizer) -> str | None:
        """Return the end token, or None if there is to be none."""
        if self.eos is True and "eos_token" not in saved.special_tokens:
            example = saved.special_tokens.get("sep_token", "<|endoftext|>")
            raise ConfigError(
                f'the tokenizer {self.tokenizer!r} names no end token. Name one, as in eos = "{example}", or set '
                "eos = false."
            )
        if isinstance(self.eos, str):
            return self.eos
        return saved.special_tokens["eos_token"] if self.eos else None

    def warm_up(self) -> None:
        self._end  # noqa: B018

    @functools.cached_property
    def _end(self) -> int | None:
        backend, token = self.backend, self.depends_on(self.saved)
        if token is not None and backend.token_to_id(token) is None:
            known = [each.content for each in backend.get_added_tokens_decoder().values() if each.special]
            raise ConfigError(f"eos is {token!r}, which is no token of {self.tokenizer!r}. It has {known!s:.200}.")
        return None if token is None else int(backend.token_to_id(token))

    def __call__(self, sample: Any, draws: Draws) -> Any:
        text = self._text(sample, self.field)
        if not text or text.isspace():
            notes.count(f"field {self.field!r} is empty")
        prompt = "" if self.prompt is None else self._text(sample, self.prompt)
        encoding = self.encode(prompt + text, True, with_offsets=bool(prompt))
        listed = encoding.ids
        if self._end is not None and listed[-1:] != [self._end]:
            listed.append(self._end)
        ids = np.array(listed, np.int64)
        if self.prompt is None:
            return self.with_tokens(sample, ids, None)
        labels = ids.copy()
        labels[: _tokens_before(encoding, len(prompt)) if prompt else 0] = IGNORED
        return self.with_tokens(sample, ids, labels)

    def _text(self, sample: Any, field: str) -> str:
        value = self.value_of(sample, field)
        if isinstance(value, bytes):
            return decode_text(value)
        if not isinstance(value, str):
            hint = ". For a conversation, use the op `chat`" if isinstance(value, list) else ""
            raise ValueError(f"field {field!r} is {value!r:.60}, not text{hint}")
        return value


def _tokens_before(encoding: Any, end: int) -> int:
    """Count the tokens that start before the character `end`, with those that the tokenizer has put in front."""
    of_text = [at for at, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
    if not of_text:
        return 0
    return bisect.bisect_left(encoding.offsets, end, of_text[0], of_text[-1] + 1, key=lambda span: span[0])
