"""Marks within messages, which show where a template puts each one's text."""

import re
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tensorkiln.core.files.records import Json
from tensorkiln.text.chats.template import REASONING_KEYS

# Letters and digits alone pass through JSON, escaping and trimming unchanged.
_MARK = "qzj7m{}x9jzq"
MARK = re.compile(_MARK.format(r"(\d+)"))
# Templates split an answer at these tags and trim both parts, so a mark must lie within a part.
_THINKING = re.compile(r"(\s*</?think>\s*)")


class Mark(NamedTuple):
    message: int
    part: Literal["answer", "thinking", "call"]
    before: str = ""
    """The message's own text before it, where it is the first."""
    after: str = ""
    """And that after it, where it is the last."""


@dataclass
class Marked:
    messages: list[Json] = field(default_factory=list)
    marks: list[Mark] = field(default_factory=list)

    def add(self, mark: Mark) -> str:
        self.marks.append(mark)
        return _MARK.format(len(self.marks) - 1)

    def around(self, text: str, first: Mark, last: Mark) -> str:
        """Inside the white space at its ends, which a template may trim."""
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        opening = self.add(first._replace(before=first.before + text[:start]))
        closing = self.add(last._replace(after=text[end:] + last.after))
        return text[:start] + opening + text[start:end] + closing + text[end:]


def with_marks(messages: list[Json], *, calls: bool, others: bool) -> Marked:
    """`calls` says whether the template renders tool calls, and `others` marks all roles."""
    marked = Marked()
    for number, message in enumerate(messages):
        if message["role"] == "assistant":
            message = _assistant(marked, message, number, calls)
        elif others and message["content"].strip():
            mark = Mark(number, "answer")
            message = message | {"content": marked.around(message["content"], mark, mark)}
        marked.messages.append(message)
    return marked


def _assistant(marked: Marked, message: Json, number: int, calls: bool) -> Json:
    message, thinking = dict(message), Mark(number, "thinking")
    for key in REASONING_KEYS:
        if isinstance(message.get(key), str) and message[key].strip():
            message[key] = marked.around(message[key], thinking, thinking)
    calls = calls and "tool_calls" in message
    parts = _THINKING.split(message["content"])
    texts = [at for at in range(0, len(parts), 2) if parts[at].strip()]
    closed = max((at for at in range(1, len(parts), 2) if "/" in parts[at]), default=0)
    pieces = parts[:]
    for at in texts:
        mark = Mark(number, "thinking" if at < closed else "answer")
        first = mark._replace(before="".join(parts[:at])) if at == texts[0] else mark
        last = mark._replace(after="".join(parts[at + 1 :])) if at == texts[-1] else mark
        pieces[at] = marked.around(parts[at], first, last)
    if not calls and max(texts, default=-1) < closed:  # an empty answer has an end too
        pieces.append(marked.add(Mark(number, "answer", "" if texts else message["content"])))
    message["content"] = "".join(pieces)
    if calls:
        message["tool_calls"] = [
            call | {"function": function | {"name": function["name"] + mark}}
            for call in message["tool_calls"]
            for function, mark in [(call["function"], marked.add(Mark(number, "call")))]
        ]
    return message
