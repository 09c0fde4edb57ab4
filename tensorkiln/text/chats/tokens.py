"""From a conversation's JSON to its token ids and the assistant's mask."""

from __future__ import annotations

import json
import threading
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorkiln.text.chats.spans import SpanFinder
from tensorkiln.text.chats.template import ChatTemplate, UnusableChat
from tensorkiln.text.excerpts import excerpts
from tensorkiln.text.recipes.recipe import Recipe
from tensorkiln.text.tokens import excerpt_sizes

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Offsets = list[tuple[int, int]]
_SPARE_TOKENS = 256
# Thinking and tool calls are made of control tokens, and instructions speak of those.
_MAY_CONTROL = ("assistant", "system", "developer")


class Chat(NamedTuple):
    ids: list[int]
    assistant_mask: NDArray[np.bool_]
    truncated: bool
    left_out: set[str]
    has_control_token: bool
    """In a user's message or a tool's result."""
    has_own_system: bool


class ChatTokenizer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, recipe: Recipe) -> None:
        self._tokenizer, self._recipe = tokenizer, recipe
        self.template = ChatTemplate(tokenizer, recipe)
        self._spans = self._tool_spans = SpanFinder(self.template)
        if recipe.tool_template:
            self._tool_spans = SpanFinder(ChatTemplate(tokenizer, recipe, recipe.tool_template))
        self._lock = threading.Lock()  # a call changes the settings of the shared back end

    def __call__(self, source: str) -> Chat:
        """Raises `UnusableChat`."""
        row, most = json.loads(source), self._recipe.max_length
        messages = row["messages"]
        own_system = messages[0]["role"] in ("system", "developer")
        if self._recipe.system is not None and not own_system:
            messages = [{"role": "system", "content": self._recipe.system}, *messages]
        tools = row.get("tools")
        text, spans, left_out = (self._tool_spans if tools else self._spans)(messages, tools)
        ids, offsets = self._first_tokens(text)
        if not ids:
            raise UnusableChat("the chat template renders nothing for it. Add a user's message")
        mask = token_mask(text, offsets[:most], spans)
        others = (one["content"] for one in messages if one["role"] not in _MAY_CONTROL)
        controlling = any(map(self.template.controls.search, others))
        return Chat(ids[:most], mask, len(ids) > most, left_out, controlling, own_system)

    def _first_tokens(self, text: str) -> tuple[list[int], Offsets]:
        """All, or far more than are kept: tokenising takes much more memory than its text."""
        most = self._recipe.max_length
        window, limit = excerpt_sizes(most)
        for excerpt in excerpts(text, window, limit, from_end=False):
            with self._lock:
                encoded = self._tokenizer(
                    excerpt,
                    add_special_tokens=self._recipe.special_tokens == "add",
                    return_offsets_mapping=True,
                    return_attention_mask=False,
                    verbose=False,
                )
            # An excerpt closes with a few characters from the end of the text.
            if excerpt is text or len(encoded["input_ids"]) > 2 * most + _SPARE_TOKENS:
                return encoded["input_ids"], encoded["offset_mapping"]
        raise UnusableChat(
            f"its first {limit:,} characters do not settle its {most:,} tokens. Shorten it, or "
            "remove its runs of filler"
        )


def token_mask(text: str, offsets: Offsets, spans: Offsets) -> NDArray[np.bool_]:
    """The tokens that hold a character of a span."""
    starts, ends = np.array(offsets).T
    mask = np.zeros(len(offsets), np.bool_)
    for start, end in spans:
        # Some tokenizers trim the offsets of a token of spaces down to nothing.
        blank = (starts == ends) & (start < ends) & (ends <= end)
        inside = np.flatnonzero((starts < end) & (ends > start) & (start < end) | blank)
        # A header's token may swallow the white space after it, and is still the template's.
        if len(inside) and text[starts[inside[0]] : start].strip():
            inside = inside[1:] if text[start : ends[inside[0]]].isspace() else inside
        mask[inside] = True
    return mask
