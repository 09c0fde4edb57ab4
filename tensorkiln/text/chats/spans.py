"""Which stretches of a rendered conversation the assistant wrote.

Searching the text for its words fails where a user quotes it. Rendering turn by turn fails where
the template rewrites earlier turns. So the whole conversation is rendered a second time, with marks
in its messages. That counts only if taking the marks out again gives the very same text.
"""

import json
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from tensorkiln.core.files.records import Json
from tensorkiln.text.chats.marks import MARK, Mark, Marked, with_marks
from tensorkiln.text.chats.template import (
    ANSWER,
    QUESTION,
    REASONING_KEYS,
    ChatTemplate,
    UnusableChat,
)

_MAX_REMEMBERED_GAPS = 1000
_LONGEST_REMEMBERED_GAP = 1000


class Rendered(NamedTuple):
    text: str
    spans: list[tuple[int, int]]
    """The start and the end of each of the assistant's turns."""
    left_out: set[str]
    """What the conversation has and the text lacks."""


class _Found(NamedTuple):
    mark: Mark
    at: int
    """In the text without marks."""
    gap_before: str
    gap_after: str
    """The text up to the neighbouring marks."""


class SpanFinder:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._headers: dict[str, list[int]] = {}

    def __call__(self, messages: list[Json], tools: list[Json] | None) -> Rendered:
        template = self._template
        messages = template.fitted(messages)
        text = template.render(messages, tools)
        marked, found = self._locate(messages, tools, text)
        by_message = defaultdict(list)
        for one in found.values():
            by_message[one.mark.message].append(one)

        spans: list[tuple[int, int]] = []
        for number, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            if not (own := by_message[number]):
                raise _unknown(f"the chat template leaves out message {number + 1}")
            start = self._start(own[0], marked.messages[:number], tools)
            end = self._end(own[-1], message)
            if any(start < one.at < end for one in found.values() if one.mark.message != number):
                raise _unknown(f"the chat template mixes message {number + 1} with another")
            spans.append((start, end))

        unused = template.unused_keys(messages, tools, text)
        left_out = {f"the key {key!r}" for key in unused}
        for number, mark in enumerate(marked.marks):
            if number in found:
                continue
            if mark.part == "thinking":
                if mark.message == len(messages) - 1 and unused.isdisjoint(REASONING_KEYS):
                    left_out.add("the last answer's thinking")  # earlier thinking is meant to go
            else:
                role = messages[mark.message]["role"]
                left_out.add("a tool call" if mark.part == "call" else f"text of the role {role}")
        return Rendered(text, spans, left_out)

    def _locate(
        self, messages: list[Json], tools: list[Json] | None, text: str
    ) -> tuple[Marked, dict[int, _Found]]:
        """The marks that the text has, by their numbers and in its order."""
        # A template may look at how a user's text begins, and then that cannot have marks.
        for others in (True, False):
            marked = with_marks(messages, calls=bool(self._template.calls), others=others)
            with suppress(UnusableChat):
                pieces = MARK.split(self._template.render(marked.messages, tools))
                if "".join(pieces[::2]) == text:
                    break
        else:
            raise _unknown("the chat template changes the text within its messages")
        found: dict[int, _Found] = {}
        at = 0
        for before, name, after in zip(pieces[::2], pieces[1::2], pieces[2::2], strict=False):
            at, mark = at + len(before), marked.marks[int(name)]
            if int(name) not in found:
                found[int(name)] = _Found(mark, at, before, after)
            elif mark.part != "call" and messages[mark.message]["role"] == "assistant":
                # A tool's name may well come again, with its result.
                raise _unknown(f"the chat template repeats message {mark.message + 1}")
        return marked, found

    def _start(self, first: _Found, earlier: list[Json], tools: list[Json] | None) -> int:
        """After the header, and after whatever else the template writes ahead of any answer."""
        gap = first.gap_before
        if (lengths := self._headers.get(gap)) is None:
            lengths = self._header_lengths(gap, earlier, tools)
            if len(self._headers) < _MAX_REMEMBERED_GAPS and len(gap) < _LONGEST_REMEMBERED_GAP:
                self._headers[gap] = lengths
        if not lengths:
            raise _unknown(f"it is not clear where message {first.mark.message + 1} begins")
        own = len(gap) - len(first.mark.before)
        is_own = own in lengths and gap.endswith(first.mark.before)
        return first.at - len(gap) + (own if is_own else max(lengths))

    def _header_lengths(self, gap: str, earlier: list[Json], tools: list[Json] | None) -> list[int]:
        """Of the openings that `gap` starts with: the generation prompt, and a plain answer's."""

        def opening(following: list[Json]) -> list[int]:
            with suppress(UnusableChat):
                text = self._template.render(earlier + following, tools, prompt=not following)
                header, found, _ = MARK.split(text)[-1].rpartition(ANSWER["content"])
                header = header if following else MARK.split(text)[-1]
                if (found or not following) and gap.startswith(header):
                    return [len(header)]
            return []

        prompt, plain = opening([]), opening([ANSWER]) + opening([ANSWER, QUESTION])
        return [length for length in prompt + plain if length >= max(prompt, default=0)]

    def _end(self, last: _Found, message: Json) -> int:
        """After the end-of-turn token."""
        gap, is_call = last.gap_after, last.mark.part == "call"
        turn_ends, calls = self._template.turn_ends, self._template.calls
        call_ends = calls.ends if calls and "tool_calls" in message else []
        tokens = call_ends if is_call else turn_ends + call_ends
        own = len(last.mark.after) * gap.startswith(last.mark.after)
        if not turn_ends and not is_call:
            return last.at + own
        if is_call and any(token in _as_text(message["tool_calls"][-1]) for token in tokens):
            raise _unknown(f"a tool call of message {last.mark.message + 1} holds an end of turn")
        ends = [at + len(token) for token in tokens if (at := gap.find(token, own)) >= 0]
        if not ends:
            raise _unknown(f"it is not clear where message {last.mark.message + 1} ends")
        return last.at + min(ends)


def _as_text(call: Json) -> str:
    return json.dumps(call, ensure_ascii=False)


def _unknown(why: str) -> UnusableChat:
    return UnusableChat(
        f"the assistant's tokens cannot be known, since {why}. Change the row, or give the model "
        "another chat_template.jinja"
    )
