"""Each prompt's length in tokens, and what tokenising shows to be odd."""

import json
from collections.abc import Iterator

from tensorkiln.core.errors import InputError
from tensorkiln.core.hub import ModelSource
from tensorkiln.core.progress import log, progress
from tensorkiln.core.sorting import Sorter
from tensorkiln.core.wording import Examples
from tensorkiln.store.format.rows import Row
from tensorkiln.store.pipeline import BadInput, Measure
from tensorkiln.text import model_files
from tensorkiln.text.excerpts import in_batches
from tensorkiln.text.model_files import ModelFiles
from tensorkiln.text.model_folder.positions import trained_length
from tensorkiln.text.recipes.recipe import Recipe
from tensorkiln.text.tokens import Tokenizer

_NO_TOKENS = "has no tokens, and so no pooled output. Give a --template that adds one"


def measure(
    source: ModelSource, files: ModelFiles, recipe: Recipe, rows: Sorter[Row]
) -> Iterator[Measure | BadInput]:
    tokenizer = Tokenizer(model_files.open_tokenizer(source, files), recipe)
    tokenizer.require_room_for_prompts()
    odd = Oddities(source, files, recipe)
    pooled = recipe.output == "pooled" or recipe.text_embeds
    note, ids = json.dumps({"truncated": True}), (row.id for row in rows)
    with progress("Tokenising", len(rows), "prompts") as advance:
        for texts in in_batches(row.source for row in rows):
            for text, tokens, id in zip(texts, tokenizer(texts), ids, strict=False):
                if not text and not tokens.ids and pooled:
                    raise InputError(f"The prompt {id!r} {_NO_TOKENS}.")
                if tokens.problem or (not tokens.ids and pooled):
                    yield BadInput(tokens.problem or f"it {_NO_TOKENS}")
                    continue
                length = recipe.stored_length(len(tokens.ids))
                yield Measure(length, note if tokens.truncated else None)
                odd.add(id, len(tokens.ids), tokens.truncated, tokenizer.has_control_token(text))
            advance(len(texts))
    odd.report()
    if tokenizer.doubles_bos():
        log.warning(
            "Each prompt begins with two BOS tokens: the template's and the tokenizer's. If your "
            "pipeline tokenises with apply_chat_template, which gives one, use "
            "--special-tokens none."
        )


class Oddities:
    """The ids of the prompts or conversations that the user should hear of."""

    def __init__(self, source: ModelSource, files: ModelFiles, recipe: Recipe) -> None:
        config = model_files.text_config(model_files.open_config(source, files))
        self._recipe, self._trained = recipe, trained_length(config)
        self._truncated, self._controlling, self._untrained = Examples(), Examples(), Examples()

    def add(self, id: str, tokens: int, truncated: bool, has_control_token: bool) -> None:
        if truncated:
            self._truncated.add(id)
        if has_control_token:
            self._controlling.add(id)
        if self._trained and tokens > self._trained:
            self._untrained.add(id)

    def report(self) -> None:
        recipe = self._recipe
        noun, cuts = (
            ("conversations", "tail") if recipe.conversations else ("prompts", "tail or prompt")
        )
        too_long = f"{noun.capitalize()} longer than {recipe.max_length:,} tokens"
        if self._truncated and recipe.truncate == "error":
            raise InputError(
                f"{too_long}: {self._truncated}. Shorten them, raise --max-length, or use "
                f"--truncate {cuts}."
            )
        if self._truncated:
            log.warning("%s are truncated: %s.", too_long, self._truncated)
        if self._controlling:
            log.warning(
                "These %s contain the tokenizer's control tokens, which the model will not read "
                "as text: %s.",
                noun,
                self._controlling,
            )
        if self._untrained:
            log.warning(
                "These %s are longer than the %s positions that the model was trained for: %s. "
                "Lower --max-length to cut them there.",
                noun,
                f"{self._trained:,}",
                self._untrained,
            )
