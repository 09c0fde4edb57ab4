"""A chat template, and what made-up conversations show of its ways."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from itertools import takewhile
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from tensorkiln.core.files.records import Json
from tensorkiln.core.wording import first_line
from tensorkiln.text.model_folder.chat_templates import own_template, template_arguments
from tensorkiln.text.recipes.recipe import Recipe
from tensorkiln.text.tokens import control_tokens

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
"""Templates differ in which they read."""
QUESTION: Json = {"role": "user", "content": "qzquestion"}
ANSWER: Json = {"role": "assistant", "content": "qzanswer"}
_CALL, _ARGUMENTS = "qzcall", {"qzkey": 1}
# As an attribute or a key, and not as a word of the template's prose.
_NAME = re.compile(r"""\.(\w+)|["'](\w+)["']""")


class UnusableChat(Exception):
    """Why one conversation cannot be stored, and the remedy."""


class CallForm(NamedTuple):
    """How a template wants a message with tool calls."""

    empty_content: str | None
    takes_text: bool
    takes_objects: bool
    """As the arguments."""
    ends: list[str]
    """The tokens that end its turn."""


class ChatTemplate:
    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, recipe: Recipe, for_tools: str | None = None
    ) -> None:
        """`for_tools` is the text of a template to take in place of the usual one."""
        self._tokenizer, self._recipe = tokenizer, recipe
        text = for_tools or recipe.chat_template or own_template(tokenizer) or ""
        self._no_tools: list[Json] | None = [] if for_tools else None  # it loops over them
        # Always given, so that transformers takes no template that the identity does not cover.
        self._arguments = template_arguments(recipe) | {"chat_template": text}
        names = set(map("".join, _NAME.findall(text)))
        self._reasoning_key = next((key for key in REASONING_KEYS if key in names), None)
        self.controls = control_tokens(tokenizer)
        self.calls: CallForm | None = None
        """None if it leaves them out."""
        self.turn_ends = self._find_turn_ends()
        """The tokens that end an answer. Empty where only the next role's header does."""
        self.calls = self._find_call_form()

    def render(
        self, messages: list[Json], tools: list[Json] | None, *, prompt: bool = False
    ) -> str:
        messages = [one | {"content": self._content(one)} for one in messages]
        arguments: dict[str, Any] = {"tools": tools, "add_generation_prompt": prompt}
        arguments = self._arguments | arguments
        try:
            text = self._tokenizer.apply_chat_template(messages, tokenize=False, **arguments)
        except Exception as error:  # a template is a program, and may raise anything
            raise UnusableChat(
                f"the chat template fails on it ({first_line(error)}). Change its messages to suit"
            ) from error
        return cast("str", text)

    def fitted(self, messages: list[Json]) -> list[Json]:
        """With thinking under the key that the template reads, and arguments in its form."""
        read, fitted = self._reasoning_key, []
        for number, given in enumerate(messages, 1):
            message = dict(given)
            if read and (keys := [key for key in REASONING_KEYS if key in given]):
                first, *others = sorted(map(message.pop, keys), key=lambda thought: not thought)
                if any(other and other != first for other in others):
                    raise UnusableChat(
                        f"message {number} has different thinking under {' and '.join(keys)}. "
                        "Keep one"
                    )
                message[read] = first
            if self.calls and "tool_calls" in message:
                message["tool_calls"] = [_in_form(one, self.calls) for one in given["tool_calls"]]
            fitted.append(message)
        return fitted

    def unused_keys(self, messages: list[Json], tools: list[Json] | None, text: str) -> set[str]:
        """Those without which the conversation has the same `text`."""
        # A result's id and name only pair it with its call, and most templates go by their order.
        keys = {key for one in messages if one["role"] != "tool" for key in one}
        # Thinking may rightly go from earlier turns, and marks show what becomes of each call.
        keys -= {"role", "content", self._reasoning_key, "tool_calls" if self.calls else None}
        without = {
            key: ([{k: v for k, v in one.items() if k != key} for one in messages], tools)
            for key in keys
        }
        unused = set()
        for key, rest in (without | ({"tools": (messages, None)} if tools else {})).items():
            with suppress(UnusableChat):
                if self.render(*rest) == text:
                    unused.add(key)
        return unused

    def _content(self, message: Json) -> object:
        text = message["content"]
        if text is not None and self._recipe.content_parts:
            return [{"type": "text", "text": text}]
        return (
            self.calls.empty_content
            if self.calls and "tool_calls" in message and not text
            else text
        )

    def _find_turn_ends(self) -> list[str]:
        last, earlier = (
            self.controls.findall(
                (self._after(ANSWER["content"], messages) or "").partition(QUESTION["content"])[0]
            )
            for messages in ([QUESTION, ANSWER], [QUESTION, ANSWER, QUESTION])
        )
        if last[: len(earlier)] == earlier:  # it adds a next header even where none is asked for
            return last[:1]
        # Some templates end the last turn with one more token, or with another.
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(last, earlier, strict=False))
        return [token for token, _ in shared][-1:] or (last and [last[0], earlier[0]])

    def _find_call_form(self) -> CallForm | None:
        text = json.dumps(_ARGUMENTS)
        for empty in ("", None):
            of_text, of_object = (
                self._after(_CALL, [QUESTION, _calling(empty, one)]) for one in (text, _ARGUMENTS)
            )
            if (after := of_object or of_text) is not None:
                found = self.controls.findall(after)
                ends = self.turn_ends if set(found) & set(self.turn_ends) else found[-1:]
                return CallForm(empty, text in (of_text or ""), of_object is not None, ends)
        return None

    def _after(self, word: str, messages: list[Json]) -> str | None:
        with suppress(UnusableChat):
            _, found, rest = self.render(messages, self._no_tools).partition(word)
            return rest if found else None
        return None


def _calling(content: str | None, arguments: object) -> Json:
    function = {"name": _CALL, "arguments": arguments}
    call = {"type": "function", "id": "qzid00000", "function": function}  # Mistral wants 9 letters
    return {"role": "assistant", "content": content, "tool_calls": [call]}


def _in_form(call: Json, form: CallForm) -> Json:
    """A template that expects an object would put a JSON text in quotes, or fail on it."""
    arguments = call["function"]["arguments"]
    if isinstance(arguments, str) and not form.takes_text:
        with suppress(ValueError):  # then the template gets what the assistant wrote
            arguments = json.loads(arguments)
    elif not isinstance(arguments, str) and not form.takes_objects:
        arguments = json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}
