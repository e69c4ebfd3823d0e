"""The `chat` op, which turns a conversation into token ids and labels through a chat template."""

import bisect
import datetime
import functools
import json
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from batchwell.errors import ConfigError, suggest
from batchwell_workers.batches import tree
from batchwell_workers.formats.text.chat_template import ChatTemplate, Message
from batchwell_workers.formats.text.tokenizer import SavedTokenizer
from batchwell_workers.formats.text.turns import TurnFinder
from batchwell_workers.ops.text import TextOp
from batchwell_workers.order.rng import Draws
from batchwell_workers.protocol.spec import IGNORED
from batchwell_workers.runtime import notes
from batchwell_workers.storage.index import IndexBuilder
from batchwell_workers.storage.text import decode_text
from batchwell_workers.usercode.context import Needed

MAX_MESSAGES = 2000  # the conversation is rendered again for each of the assistant's turns
MAX_TEMPLATE = 1 << 20
_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")

# Arguments of apply_chat_template that would change what it returns, rather than reach the template.
_RESERVED = {
    *("conversation", "messages", "chat_template", "add_generation_prompt", "continue_final_message", "tokenize"),
    *("padding", "truncation", "max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask"),
    *("tokenizer_kwargs", "sanitize_control_tokens"),
}


class Chat(TextOp, kw_only=True):
    """Adds the ids of the messages in `field`, and labels that are -100 outside the assistant's turns."""

    field: str = "messages"
    template: str | None = None
    template_args: dict[str, Any] = {}  # noqa: RUF012 (msgspec copies it)
    date: datetime.date = datetime.date(2025, 1, 1)
    loss: Literal["assistant", "all"] = "assistant"

    def __post_init__(self) -> None:
        if reserved := _RESERVED & self.template_args.keys():
            raise ConfigError(f"template_args sets {min(reserved)!r}, which is no variable of the template. Remove it.")

    @property
    def gives_labels(self) -> bool:
        return True

    @property
    def reads(self) -> Needed:
        return Needed((self.field,), ("tools",))

    def find(self, index: IndexBuilder | None) -> SavedTokenizer:
        saved = super().find(index)
        if self.template is not None:
            saved.templates = {"default": self._template_text(self.template, saved.templates)}
        if "default" not in saved.templates:
            fix = suggest("", saved.templates) if saved.templates else "Set it to Jinja text or to a .jinja file."
            raise ConfigError(f"the tokenizer {self.tokenizer!r} has no chat template, so `template` is needed. {fix}")
        return saved

    def _template_text(self, given: str, named: Mapping[str, str]) -> str:
        if given in named or "{" in given:
            return named.get(given, given)
        path = self._context.path(given)
        if not path.is_file() or path.stat().st_size > MAX_TEMPLATE:
            raise ConfigError(f"template is {given!r}; it must be a file of at most {MAX_TEMPLATE} bytes.")
        try:
            text = decode_text(path.read_bytes())
        except (UnicodeError, OSError) as error:
            raise ConfigError(f"cannot read the template {path}: {error}. Save it as UTF-8.") from None
        if "{" not in text:
            raise ConfigError(f"{path} holds no Jinja, so every conversation would give the same text.")
        return text.replace("\r\n", "\n")

    def depends_on(self, saved: SavedTokenizer) -> Any:
        used = {name: text for name, text in sorted(saved.templates.items()) if name in ("default", "tool_use")}
        tokens = sorted(item for item in saved.special_tokens.items() if any(item[0] in text for text in used.values()))
        return used, tokens

    def warm_up(self) -> None:
        self._template, self._turns  # noqa: B018

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.saved.templates, self.saved.special_tokens, self.template_args, self.date)

    @functools.cached_property
    def _turns(self) -> TurnFinder:
        special = [token.content for token in self.backend.get_added_tokens_decoder().values() if token.special]
        return TurnFinder(special, self.saved.special_tokens.get("eos_token"))

    def __call__(self, sample: Any, draws: Draws) -> Any:
        messages, tools = self._messages(sample), _tools(sample)
        if self.loss == "assistant" and not any(message["role"] == "assistant" for message in messages):
            roles = list(dict.fromkeys(message["role"] for message in messages))
            raise ValueError(
                f"the conversation has no assistant turn, so nothing to learn. Its roles are {roles!s:.100}"
            )
        if any(message["role"] not in _USUAL_ROLES for message in messages):
            notes.count(
                f"a role other than {', '.join(_USUAL_ROLES)}, which does not count as the assistant and which some "
                "templates leave out, occurs"
            )
        text = self._template.render(messages, tools)
        encoding = self.encode(text, False, with_offsets=self.loss == "assistant")
        ids = np.array(encoding.ids, np.int64)
        labels = ids.copy() if self.loss == "all" else np.full_like(ids, IGNORED)
        if self.loss == "assistant":
            offsets = encoding.offsets
            for start, end in self._turns.spans(
                text, messages, lambda part, ask: self._template.render(part, tools, ask)
            ):
                first = bisect.bisect_right(offsets, start, key=lambda span: max(span[1], span[0] + 1))
                last = bisect.bisect_left(offsets, end, key=lambda span: span[0])
                labels[first:last] = ids[first:last]
        for field in (self.field, "tools"):  # each is one value, whose length may differ between samples
            if path := tree.find(sample, field):
                sample = tree.put(sample, path, tree.as_value(tree.get(sample, path)))
        return self.with_tokens(sample, ids, labels)

    def _messages(self, sample: Any) -> list[Message]:
        messages = self.value_of(sample, self.field)
        example = 'a list like [{"role": "user", "content": "..."}]'
        if not isinstance(messages, list | tuple) or not messages:
            raise ValueError(f"field {self.field!r} is {messages!r:.60}; it must be {example}")
        if len(messages) > MAX_MESSAGES:
            raise ValueError(f"the conversation has {len(messages):,} messages; the limit is {MAX_MESSAGES:,}")
        for at, message in enumerate(messages):
            if not (isinstance(message, Mapping) and isinstance(message.get("role"), str)):
                raise ValueError(
                    f"message {at} is {message!r:.80}, which has no role. Turn field {self.field!r} into {example}, "
                    "as with a `call` op"
                )
            if all(value is None for key, value in message.items() if key != "role") or (
                "content" not in message and message.keys() & {"text", "value", "message"}
            ):
                raise ValueError(f"message {at} is {message!r:.80}, which has no content")
        return list(messages)


def _tools(sample: Any) -> list[Any] | None:
    tools = sample.get("tools") if isinstance(sample, Mapping) else None
    if isinstance(tools, str):  # many data sets store them as JSON, since their parameters fit no one schema
        try:
            tools = json.loads(tools or "null")
        except (ValueError, RecursionError):
            raise ValueError(f"field 'tools' is {tools!r:.60}, which is not JSON") from None
    if tools is not None and not isinstance(tools, list | tuple):
        raise ValueError(f"field 'tools' is {tools!r:.60}; it must be a list of JSON schemas")
    return None if tools is None else list(tools)
