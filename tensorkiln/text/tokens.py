"""From texts to token ids, as a recipe says."""

from __future__ import annotations

import html
import re
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from tensorkiln.core.errors import InputError
from tensorkiln.text.excerpts import excerpts, in_batches
from tensorkiln.text.model_folder.chat_templates import render_chats
from tensorkiln.text.recipes.recipe import Recipe
from tensorkiln.text.recipes.settings import PLACEHOLDER

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CHARACTERS_A_TOKEN = 12  # English has about 4, so the first excerpt is usually enough
_SMALLEST_WINDOW = 1024
_MOST_CHARACTERS, _MOST_CHARACTERS_A_TOKEN = 1_000_000, 64


class Tokens(NamedTuple):
    ids: list[int]
    """A pad that the attention mask hides is written as `~id`."""
    truncated: bool
    problem: str | None = None
    """Why it has no ids."""


class Tokenizer:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, recipe: Recipe) -> None:
        self._tokenizer, self._recipe = tokenizer, recipe
        # A call sets the shared back end's truncation, so two threads must not overlap.
        self._lock = threading.Lock()
        if recipe.lower_case:
            _add_lower_casing(tokenizer)
        self._controls = control_tokens(tokenizer)

    def __call__(self, texts: Sequence[str]) -> list[Tokens]:
        done: list[Tokens] = []
        first_window, _ = excerpt_sizes(self._recipe.max_length)
        for batch in in_batches(texts):
            if self._recipe.clean == "wan":
                batch = list(map(_clean_as_wan, batch))
            short = [text for text in batch if len(text) <= 4 * first_window]
            with self._lock:
                whole = iter(self._encode(self._render(short)) if short else [])
                done += [
                    self._kept(text, next(whole))
                    if len(text) <= 4 * first_window
                    else self._of_long_text(text, first_window)
                    for text in batch
                ]
        return done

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
        return render_chats(self._tokenizer, self._recipe, list(texts))

    def _kept(self, text: str, ids: list[int]) -> Tokens:
        if len(ids) <= self._recipe.max_length:
            return Tokens(self._pad(ids), False)
        return Tokens(self._pad(self._shorten(text, len(ids))), True)

    def _of_long_text(self, text: str, window: int) -> Tokens:
        """Tokenising takes far more memory than its text, so only a growing excerpt is read.

        It is enough once it has twice the tokens that are kept, and a larger one keeps the same.
        """
        most = self._recipe.max_length
        _, limit = excerpt_sizes(most)
        end = self._recipe.truncate != "prompt" and self._tokenizer.truncation_side == "left"
        before = None
        for excerpt in excerpts(text, window, limit, from_end=end):
            [ids] = self._encode(self._render([excerpt]))
            if excerpt is text:
                return self._kept(text, ids)
            if len(ids) > 2 * most:
                if (tokens := self._kept(excerpt, ids)) == before:
                    return tokens
                before = tokens
        problem = (
            f"it has {len(text):,} characters, and the {'last' if end else 'first'} {limit:,} do "
            f"not settle its {most:,} tokens. Shorten it, or remove its runs of filler"
        )
        return Tokens([], True, problem)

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


def control_tokens(tokenizer: PreTrainedTokenizerBase) -> re.Pattern[str]:
    added = tokenizer.added_tokens_decoder.values()
    controls = {one.content for one in added if one.special or one.content.startswith("<")}
    return re.compile("|".join(map(re.escape, sorted(controls, reverse=True))) or "(?!)")


def excerpt_sizes(tokens: int) -> tuple[int, int]:
    """The characters of a long text's first excerpt, and the most that are read for its tokens."""
    return (
        max(_CHARACTERS_A_TOKEN * tokens, _SMALLEST_WINDOW),
        max(_MOST_CHARACTERS, _MOST_CHARACTERS_A_TOKEN * tokens),
    )


def _add_lower_casing(tokenizer: PreTrainedTokenizerBase) -> None:
    """In the tokenizer and not on the text, so that special tokens keep their spelling."""
    from tokenizers import normalizers

    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise InputError("do_lower_case needs a tokenizer.json. Save the tokenizer as one.")
    steps = [normalizers.Lowercase(), backend.normalizer]
    backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])


def _clean_as_wan(text: str) -> str:
    import ftfy
    import regex  # its white space is not quite that of `re`

    fixed = html.unescape(html.unescape(ftfy.fix_text(text)))
    # Lone spaces are left alone: replacing each would hold a long text as millions of pieces.
    return str(regex.sub(r"\s{2,}|[^\S ]", " ", fixed.strip())).strip()
