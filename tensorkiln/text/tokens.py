"""From texts to token ids, as a recipe says."""

from __future__ import annotations

import html
import re
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from tensorkiln.core.errors import InputError
from tensorkiln.text.recipe import DEFAULT_TEMPLATE_ARGUMENTS, Recipe
from tensorkiln.text.recipe_settings import PLACEHOLDER

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Tokens(NamedTuple):
    ids: list[int]
    """A pad that the attention mask hides is written as `~id`."""
    truncated: bool


class Tokenizer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, recipe: Recipe) -> None:
        self._tokenizer, self._recipe = tokenizer, recipe
        # A call sets the shared back end's truncation, so two threads must not overlap.
        self._lock = threading.Lock()
        added = tokenizer.added_tokens_decoder.values()
        controls = {one.content for one in added if one.special or one.content.startswith("<")}
        self._controls = re.compile("|".join(map(re.escape, sorted(controls))) or "(?!)")

    def __call__(self, texts: Sequence[str]) -> list[Tokens]:
        if self._recipe.clean == "wan":
            texts = list(map(_clean_as_wan, texts))
        with self._lock:
            whole = self._encode(self._render(texts))
            return [
                Tokens(self._pad(ids), False)
                if len(ids) <= self._recipe.max_length
                else Tokens(self._pad(self._shorten(text, len(ids))), True)
                for text, ids in zip(texts, whole, strict=True)
            ]

    def has_control_token(self, text: str) -> bool:
        return self._controls.search(text) is not None

    def require_room_for_prompts(self) -> None:
        one, other = self(["a", "b"])
        if one.truncated and one.ids == other.ids:
            raise InputError(
                f"The template takes all {self._recipe.max_length:,} tokens, so every prompt would "
                "get the same tensor. Raise --max-length."
            )

    def doubles_bos(self) -> bool:
        """As with Llama 3, Gemma and Mistral, whose chat templates write their own."""
        [ids] = self._encode(self._render(["a"]))
        return ids[:2] == [self._tokenizer.bos_token_id] * 2

    def _render(self, texts: Sequence[str]) -> list[str]:
        if self._recipe.template == "none":
            return list(texts)
        if self._recipe.template != "chat":
            return [self._recipe.template.replace(PLACEHOLDER, text) for text in texts]
        from jinja2 import TemplateError

        system = self._recipe.system
        opening = [] if system is None else [{"role": "system", "content": system}]
        chats = [[*opening, {"role": "user", "content": text}] for text in texts]
        arguments: dict[str, Any] = DEFAULT_TEMPLATE_ARGUMENTS | (
            self._recipe.template_arguments or {}
        )
        try:
            rendered = self._tokenizer.apply_chat_template(chats, tokenize=False, **arguments)
        except (TemplateError, TypeError, ValueError) as error:
            raise InputError(
                f"The tokenizer's chat template failed: {error}. Drop --system if it has no such "
                "role, check --template-arguments, or use --template none."
            ) from error
        return cast("list[str]", rendered)

    def _encode(self, texts: list[str], **options: Any) -> list[list[int]]:
        options["add_special_tokens"] = self._recipe.special_tokens == "add"
        encoded = self._tokenizer(texts, return_attention_mask=False, verbose=False, **options)
        return cast("list[list[int]]", encoded["input_ids"])

    def _pad(self, ids: list[int]) -> list[int]:
        if self._recipe.padding == "none":
            return ids
        pad = self._tokenizer.pad_token_id
        pads = [~pad if self._recipe.padding == "masked" else pad]
        pads *= self._recipe.max_length - len(ids)
        return pads + ids if self._tokenizer.padding_side == "left" else ids + pads

    def _shorten(self, text: str, length: int) -> list[int]:
        most = self._recipe.max_length
        if self._recipe.truncate != "prompt":
            return self._encode(self._render([text]), truncation=True, max_length=most)[0]
        spans = self._tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )["offset_mapping"]
        kept = len(spans)
        # Tokens merge across the cut, so the first guess may still be too long.
        while kept > 0:
            kept = max(0, kept - (length - most))
            ids = self._encode(self._render([text[: spans[kept][0] if kept else 0]]))[0]
            if (length := len(ids)) <= most:
                return ids
        raise InputError(f"The template alone has {length} tokens. Raise --max-length from {most}.")


def _clean_as_wan(text: str) -> str:
    import ftfy
    import regex  # its white space is not quite that of `re`

    mended = html.unescape(html.unescape(ftfy.fix_text(text)))
    return str(regex.sub(r"\s+", " ", mended.strip())).strip()
