"""Locates the assistant's turns in a rendered conversation, for any chat template.

A turn runs from the end of the generation prompt through the turn's end token. Both ends are found by rendering the
conversation up to that turn. Many templates write a turn differently once others follow it: they drop its reasoning, or
move the system prompt. So the text of a partial rendering is looked up in the whole one, and never its length.
"""

import bisect
import os
import re
from collections.abc import Callable, Collection, Iterator

from batchwell_workers.formats.text.chat_template import Message

Render = Callable[[list[Message], bool], str]  # takes messages, and whether to add the generation prompt

_LONGEST_MATCH = 2048  # characters of a partial rendering that are looked up


def _shared_start(one: str, other: str) -> int:
    return len(one) if other.startswith(one) else len(os.path.commonprefix([one, other]))  # noqa: RUF071


def _end_of_match(text: str, start: int, wanted: str, least: int) -> int | None:
    """Find the longest ending of `wanted` that occurs in `text` from `start` on, and return where it first ends.

    Return None if that ending is shorter than `least`.
    """
    sizes = range(1, min(len(wanted), max(_LONGEST_MATCH, least)) + 1)
    size = bisect.bisect_left(sizes, True, key=lambda size: text.find(wanted[-size:], start) < 0)
    return text.find(wanted[-size:], start) + size if size >= max(least, 1) else None


def _text_of(message: Message) -> str:
    content = message.get("content")
    if isinstance(content, list):
        content = next((part["text"] for part in reversed(content) if isinstance(part, dict) and "text" in part), "")
    return content.strip() if isinstance(content, str) else ""


class TurnFinder:
    def __init__(self, special_tokens: Collection[str]) -> None:
        special = "|".join(map(re.escape, sorted(filter(str.strip, special_tokens), key=len, reverse=True))) or "(?!)"
        self._special = re.compile(special)
        self._closing = re.compile(rf"(?:{special}|\s)*\Z")

    def spans(self, whole: str, messages: list[Message], render: Render) -> Iterator[tuple[int, int]]:
        """Yield the start and the end of each assistant's turn in `whole`, or raise ValueError."""
        reached = 0
        for at, message in enumerate(messages):
            if message["role"] == "assistant":
                turn = _Turn(messages, at, render)
                own = whole if at == len(messages) - 1 else render(messages[: at + 1], False)
                start, own_start = turn.start_in(whole, reached), turn.start_in(own, None)
                end = None if start is None or own_start is None else self._end(whole, start, own[own_start:], message)
                if start is None or end is None or end <= start:
                    raise ValueError(
                        f"the assistant's turn in message {at} cannot be located in the rendered conversation. Use a "
                        'template that writes the generation prompt before each such turn, or set loss = "all"'
                    )
                yield start, (reached := end)

    def _end(self, whole: str, start: int, own: str, message: Message) -> int | None:
        """Return where a turn ends in `whole`. `own` is the turn as the template writes it when it comes last."""
        text = _text_of(message)
        body = self._body(own, text, bool(message.get("tool_calls")))
        if body is None:
            return None
        tail, end = own[len(body) :], start + len(body)
        if not whole.startswith(body, start):
            if (found := _end_of_match(whole, start, body, 1)) is None or found > end:
                return None  # the turn may have lost a part, such as its reasoning, but it cannot have grown
            end = found
        if (token := self._special.search(tail)) and (same := self._special.match(whole, end + token.start())):
            return same.end()  # it may be another token, since some templates end the last turn differently
        shared = tail[: _shared_start(tail, whole[end : end + len(tail)])]
        return end + len(shared.rstrip() or shared)

    def _body(self, own: str, text: str, has_tool_calls: bool) -> str | None:
        """Return a turn without the template's closing text, or None if it does not hold the message's `text`."""
        closing = self._closing.search(own, max(len(own) - _LONGEST_MATCH, 0))
        body = own[: closing.start() if closing else None]
        if has_tool_calls or not text:
            return body
        if (at := own.find(text)) >= 0:
            # If the template has put something first, a short text may also occur in there by chance.
            return body if own[:at].strip() and body.endswith(text) else own[: at + len(text)]
        # The template has changed the text, as by escaping it or by reformatting its reasoning.
        last_words = re.findall(r"\w+", text[-_LONGEST_MATCH:])[-1:]
        return body if all(word.casefold() in body.casefold() for word in last_words) and body else None


class _Turn:
    """Finds where one assistant's turn starts."""

    def __init__(self, messages: list[Message], at: int, render: Render) -> None:
        # Templates refuse an empty conversation, so a made-up one gives the generation prompt of an opening turn.
        self._before, self._render = messages[:at] or [{"role": "user", "content": "?"}], render
        self._prompt, self._text = render(self._before, True), _text_of(messages[at])
        self._is_opening = not at

    def start_in(self, text: str, reached: int | None) -> int | None:
        """Return the turn's start in a rendering. `reached` is the previous turn's end, or None if this one is last."""
        if text.startswith(self._prompt) and not self._is_opening:
            return len(self._prompt) if len(self._prompt) >= (reached or 0) else None
        marker = self._prompt[_shared_start(self._render(self._before, False), self._prompt) :]
        wanted = marker if self._is_opening else self._prompt
        if (found := _end_of_match(text, reached or 0, wanted, len(marker))) is not None:
            return found
        # Some generation prompts go on to open the model's reasoning, which a finished turn does not have.
        shared = _shared_start(self._prompt, text)
        closing = self._text.rpartition(">")[2].strip()
        is_at_text = any(text[shared:].lstrip().startswith(part) for part in (self._text, closing) if part)
        return shared if is_at_text and shared > len(self._prompt) - len(marker) else None
