"""Renders conversations with transformers, which runs a chat template in Jinja's sandbox."""

import datetime
import os
from collections.abc import Mapping
from typing import Any

from batchwell.errors import ConfigError
from batchwell_workers.runtime import extras

Message = Mapping[str, Any]


class ChatTemplate:
    def __init__(
        self,
        templates: dict[str, str],
        special_tokens: Mapping[str, str],
        arguments: Mapping[str, Any],
        date: datetime.date,
    ) -> None:
        """Of the `templates`, transformers takes "tool_use" for a sample with tools, or else "default"."""
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # such as that torch is not installed
        jinja2 = extras.need("jinja2", "text", "the op `chat`")
        tokenizers, transformers = (
            extras.need(name, "text", "the op `chat`") for name in ("tokenizers", "transformers")
        )
        # This tokenizer only renders, so it needs no vocabulary.
        self._renderer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE()), chat_template=templates
        )
        self._arguments = {**special_tokens, **arguments}
        self._module = transformers.utils.chat_template_utils
        today = datetime.datetime.combine(date, datetime.time())
        self._fixed_clock = type("datetime", (datetime.datetime,), {"now": staticmethod(lambda: today)})
        probe: list[Message] = [{"role": "user", "content": "a"}]
        if self._render(probe, chat_template="{{ strftime_now('%Y-%m-%d') }}") != today.strftime("%Y-%m-%d"):
            raise ConfigError(
                f"transformers {transformers.__version__} does not let `date` be set. Use another version."
            )
        for name in templates.keys() & {"default", "tool_use"}:
            try:
                self._render(probe, chat_template=name)
            except jinja2.TemplateSyntaxError as error:
                raise ConfigError(f"line {error.lineno} of the chat template is not Jinja: {error.message}") from None
            except Exception:  # the template may need more than this conversation has
                continue

    def render(self, messages: list[Message], tools: Any = None, add_generation_prompt: bool = False) -> str:
        """Return a conversation as text. Raises ValueError if the template fails or refuses it."""
        arguments = self._arguments if tools is None else self._arguments | {"tools": tools}
        try:
            return self._render(messages, **arguments, add_generation_prompt=add_generation_prompt)
        except Exception as error:
            reason = f"the chat template raised {type(error).__name__}: {error}"
        raise ValueError(reason)  # outside the handler, or a MemoryError would be taken for a failure that may pass

    def _render(self, messages: list[Message], **arguments: Any) -> str:
        real_clock, self._module.datetime = self._module.datetime, self._fixed_clock
        try:
            return str(self._renderer.apply_chat_template(messages, tokenize=False, **arguments))
        finally:
            self._module.datetime = real_clock
