"""Locates the assistant's turns in a rendered conversation, for any chat template.

A turn runs from the end of the generation prompt through the turn's end token. Both are learnt by rendering the
conversation up to that turn. But many templates write a turn differently once others follow it: they drop its
reasoning, or move the system prompt. So the other messages get marks, which show between what a turn must lie.
"""

import bisect
import os
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from batchwell_workers.formats.text.chat_template import Message

Render = Callable[[list[Message], bool], str]  # takes messages, and whether to add the generation prompt

_MARK = re.compile("\U0010fff0([0-9]+)\U0010fff1")  # of private-use characters, around a message's number
_LONGEST_MATCH = 2048  # characters of a turn that are looked up in the whole conversation
_SURE_MATCH = 16  # so many characters do not agree by chance
_REASONING = re.compile("think|thought", re.IGNORECASE)
_ONLY_TAGS = re.compile(r"(?:\s|<[^<>]*>|thought)*")


class _Rendering(NamedTuple):
    text: str
    ends: dict[int, int]  # where the text of each marked message ends

    @classmethod
    def of(cls, marked: str) -> "_Rendering":
        parts, ends, length = _MARK.split(marked), {}, 0
        for text, number in zip(parts[::2], parts[1::2], strict=False):
            ends[int(number)] = length = length + len(text)
        return cls("".join(parts[::2]), ends)


def _marked(message: Message, number: int) -> Message:
    def mark(text: Any) -> Any:
        is_text = isinstance(text, str) and text.strip()
        return f"{text.rstrip()}\U0010fff0{number}\U0010fff1{text[len(text.rstrip()) :]}" if is_text else text

    if message["role"] == "assistant":
        return message
    if isinstance(content := message.get("content"), list):
        return {**message, "content": [p | {"text": mark(p["text"])} if _has_text(p) else p for p in content]}
    return {**message, "content": mark(content)}


def _has_text(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _text_of(message: Message) -> str:
    if isinstance(content := message.get("content"), list):
        content = next((part["text"] for part in reversed(content) if _has_text(part)), "")
    return content.strip() if isinstance(content, str) else ""


def _shared_start(one: str, other: str) -> int:
    return len(one) if other.startswith(one) else len(os.path.commonprefix([one, other]))  # noqa: RUF071


class TurnFinder:
    def __init__(self, special_tokens: Collection[str], eos_token: str | None) -> None:
        special = "|".join(map(re.escape, sorted(filter(str.strip, special_tokens), key=len, reverse=True))) or "(?!)"
        self._special, self._eos_token = re.compile(special), eos_token
        self._closing = re.compile(rf"(?:{special}|\s)*+\Z")

    def spans(self, text: str, messages: list[Message], render: Render) -> Iterator[tuple[int, int]]:
        """Yield the start and the end of each assistant's turn in `text`, the whole rendering, or raise ValueError."""
        marked = [_marked(message, at) for at, message in enumerate(messages)]
        try:
            whole = _Rendering.of(render(marked, False))
        except ValueError:
            whole = _Rendering("", {})
        if whole.text != text:  # the template looks into the texts, so a turn is found only where nothing has moved
            marked, whole = messages, _Rendering(text, {})
        reached = 0
        for at in (at for at, message in enumerate(messages) if message["role"] == "assistant"):
            own = whole if at == len(messages) - 1 else _Rendering.of(render(marked[: at + 1], False))
            prompt = _GenerationPrompt(marked[:at], render)
            start, own_start = prompt.end_in(whole), prompt.end_in(own)
            end = None
            if start is not None and own_start is not None and start >= reached:
                limit = min((place for number, place in whole.ends.items() if number > at), default=len(text))
                end = self._end(text[start:limit], own.text[own_start:], messages[at])
            if start is None or not end:
                raise ValueError(
                    f"the assistant's turn in message {at} cannot be located in the rendered conversation. Use a "
                    'template that writes its generation prompt before each such turn, or set loss = "all"'
                )
            yield start, (reached := start + end)

    def _end(self, text: str, own: str, message: Message) -> int | None:
        """Return the length of the turn that `text` starts with. `own` is that turn as it is written if last."""
        content = _text_of(message)
        if (body := self._body(own, content, bool(message.get("tool_calls")))) is None:
            return None
        tail, end = own[len(body) :], len(body)
        if not text.startswith(body):  # it has lost or changed a part, such as its reasoning; its ending is still there
            sizes = range(1, min(len(body), _LONGEST_MATCH) + 1)
            size = bisect.bisect_left(sizes, True, key=lambda size: body[-size:] not in text)
            answer = content.rpartition(">")[2].strip() or content[-1:]  # what follows any reasoning
            if size < min(len(answer if answer and body.endswith(answer) else body), _SURE_MATCH):
                return None
            end = text.find(body[-size:]) + size
        if (first := self._special.search(tail)) and (token := self._special.match(text, end + first.start())):
            return self._through_eos(text, token)  # it may be another token: some templates end the last turn otherwise
        shared = tail[: _shared_start(tail, text[end:])]
        return end + len(shared.rstrip() or shared)

    def _through_eos(self, text: str, first: re.Match[str]) -> int:
        """Return the end of a turn's first closing token, or of the end token if only closing tokens lead up to it."""
        token: re.Match[str] | None = first
        while token and token[0] != self._eos_token:
            token = self._special.match(text, token.end())
        return (token or first).end()

    def _body(self, own: str, content: str, has_tool_calls: bool) -> str | None:
        """Return a turn without the template's closing text, or None if it does not hold the message's content."""
        closing = self._closing.search(own, max(len(own) - 256, 0))
        body = own[: closing.start() if closing else None]
        if has_tool_calls or not content:
            return body
        if (at := own.find(content)) >= 0:
            # If the template has put something first, a short content may also occur in there by chance.
            return body if own[:at].strip() and body.endswith(content) else own[: at + len(content)]
        # The template has changed the content, as by escaping it or by reformatting its reasoning.
        last_words = re.findall(r"\w+", content[-_LONGEST_MATCH:])[-1:]
        return body if body and all(word.casefold() in body.casefold() for word in last_words) else None


class _GenerationPrompt:
    """The text that leads up to one assistant's turn."""

    def __init__(self, before: list[Message], render: Render) -> None:
        self._is_opening = not before
        # Templates refuse an empty conversation, so a made-up one gives the generation prompt of an opening turn.
        self._before, self._render = before or [{"role": "user", "content": "?"}], render
        self._rendering = _Rendering.of(render(self._before, True))

    def end_in(self, other: _Rendering) -> int | None:
        """Return where the turn starts in a rendering that has it."""
        text, ends = self._rendering
        if self._is_opening:
            alone = self._alone()
            return other.text.find(alone) + len(alone) if alone and alone in other.text else None
        if other.text.startswith(text):
            return len(text)
        last = len(self._before) - 1
        lead, start = (text[ends[last] :], other.ends[last]) if last in ends and last in other.ends else (text, 0)
        shared = _shared_start(lead, other.text[start : start + len(lead)])
        if shared == len(lead):
            return start + shared
        # Many generation prompts go on to open or to close the model's reasoning, which a finished turn may not do.
        if lead.rfind("<", 0, shared) > lead.rfind(">", 0, shared):
            shared = lead.rfind("<", 0, shared)
        alone = self._alone()
        has_header = len(lead) - shared < len(alone)
        return (
            start + shared if has_header and _REASONING.search(alone) and _ONLY_TAGS.fullmatch(lead, shared) else None
        )

    def _alone(self) -> str:
        """Return what asking for a generation prompt adds to the conversation."""
        text = self._rendering.text
        return text[_shared_start(_Rendering.of(self._render(self._before, False)).text, text) :]
