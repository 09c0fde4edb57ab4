"""The planned model and its tokenizer, in transformers: what every back end is held to."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tensorkiln.compute.agreement import Expected, agreement, dithered, limit_for
from tensorkiln.compute.devices import is_out_of_memory
from tensorkiln.compute.twins import in_float32
from tensorkiln.core.checks import Check
from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.fingerprint import Digests, digest_json
from tensorkiln.core.hub import ModelSource, model_stamps
from tensorkiln.core.wording import first_line
from tensorkiln.store.format.rows import Row, tensor_dtype
from tensorkiln.text import model_files
from tensorkiln.text.chats.template import UnusableChat
from tensorkiln.text.chats.tokens import Chat, ChatTokenizer
from tensorkiln.text.model import load_model, plain_pass
from tensorkiln.text.model_folder.positions import position_limit
from tensorkiln.text.pooling import Pooling
from tensorkiln.text.recipes.recipe import Recipe
from tensorkiln.text.setup import TextSetup
from tensorkiln.text.tokens import Tokenizer
from tensorkiln.weights.files import is_quantised


class LanguageModels(NamedTuple):
    exact: PreTrainedModel
    rounded: PreTrainedModel
    """In the type that the run computes in."""


class ReferenceModel:
    def __init__(self, setup: TextSetup, device: torch.device, dtype: torch.dtype) -> None:
        self.source = source = ModelSource(**setup["model"])
        self.files = files = model_files.ModelFiles(**setup["files"])
        self.recipe = Recipe(**setup["recipe"])
        self._fingerprint, self._stamps = setup["fingerprint"], setup["stamps"]
        tokenizer = model_files.open_tokenizer(source, files)
        kind = ChatTokenizer if self.recipe.conversations else Tokenizer
        self._tokenizer, self._width = kind(tokenizer, self.recipe), setup["width"]
        self.folder = model_files.weights_folder(source, files)
        self.config = model_files.open_config(source, files)
        try:
            self.model = load_model(source, files, self.config, self.recipe, device, dtype)
            dense = [source.path(file) for file in files.pooling_weights]
            steps = self.recipe.pooling
            self.pooling = Pooling(steps, dense, device) if steps else None
        except InputError:
            self.require_planned()  # a file that is being overwritten only looks damaged
            raise
        self.require_planned()
        self._vocabulary = len(self.model.get_input_embeddings().get_parameter("weight"))
        self._positions = position_limit(model_files.text_config(self.config))
        self.store_dtype: torch.dtype = getattr(torch, tensor_dtype(self.recipe.store_dtype))
        self.limit, self._dtype = limit_for(self.store_dtype), dtype
        # A quantised layer's kernel takes only the type that it was loaded for.
        as_it_is = dtype == torch.float32 or is_quantised(source.json(files.config))
        self._exact_model = self.model if as_it_is else in_float32(self.model)
        self.language_models: LanguageModels | None = None
        if self.recipe.top_logprobs:
            self.language_models = LanguageModels(self._exact_model, self.model)
            self._exact_model, self.model = map(_without_head, self.language_models)

    def tokens(self, rows: Sequence[Row]) -> list[list[int]]:
        if isinstance(self._tokenizer, ChatTokenizer):
            return [chat.ids for chat in self.chats(rows)]
        sequences = [tokens.ids for tokens in self._tokenizer([row.source for row in rows])]
        self._require_room(rows, sequences)
        return sequences

    def chats(self, rows: Sequence[Row]) -> list[Chat]:
        assert isinstance(self._tokenizer, ChatTokenizer)
        try:
            chats = [self._tokenizer(row.source) for row in rows]
        except UnusableChat as error:  # planning rendered these, so the template has a whim
            raise KilnError(f"A conversation no longer renders as planned: {error}.") from error
        self._require_room(rows, [chat.ids for chat in chats])
        return chats

    def _require_room(self, rows: Sequence[Row], sequences: list[list[int]]) -> None:
        for row, ids in zip(rows, sequences, strict=True):
            if max(ids, default=0) >= self._vocabulary:
                raise InputError(
                    f"The prompt {row.id!r} has the token {max(ids)}, and {self.source.name} has "
                    f"only {self._vocabulary:,}. Use the tokenizer that belongs to this model."
                )
            if self._positions and len(ids) > self._positions:
                raise InputError(
                    f"The prompt {row.id!r} has {len(ids):,} tokens, and {self.source.name} has "
                    f"{self._positions:,} positions. Lower --max-length to that, with --rebuild."
                )

    def exact(self, ids: list[int]) -> Tensor:
        return self._plain(self._exact_model, ids)

    def expected(
        self, ids: list[int], part: Callable[[Tensor], Tensor] = lambda states: states
    ) -> Expected:
        def rounded(draw: int) -> Tensor:
            def dither(_: nn.Module, __: object, embedded: Tensor) -> Tensor:
                return dithered(embedded, draw, self._dtype)

            with ExitStack() as hooks:
                for table in (one for one in self.model.modules() if isinstance(one, nn.Embedding)):
                    hooks.enter_context(table.register_forward_hook(dither))
                return part(self._plain(self.model, ids))

        half = self._dtype != torch.float32
        return Expected(part(self.exact(ids)), self.limit, rounded if half else None)

    def _plain(self, model: PreTrainedModel, ids: list[int]) -> Tensor:
        try:
            states = plain_pass(model, ids, self.recipe)
            states = states[:, : self._width] if self.recipe.top_logprobs else states
            return self.pooling(states) if self.pooling else states
        except KilnError:
            raise
        except (RuntimeError, MemoryError, IndexError, ValueError) as error:
            if is_out_of_memory(error):
                raise prompt_too_large(len(ids)) from error
            raise KilnError(
                f"{self.source.name} fails on a prompt of {len(ids):,} tokens, even in its plain "
                f"forward pass: {first_line(error)}. If it has fewer positions, lower "
                "--max-length; otherwise check its config.json."
            ) from error

    def stored_part(self, states: Tensor) -> Tensor:
        if self.recipe.output == "pooled":
            return states[0]
        return states[self.recipe.drop_tokens :]

    def check(self, row: Row, tensor: Tensor, remedy: str) -> Check:
        check = agreement(row.id, tensor, self.expected(self.tokens([row])[0], self.stored_part))
        return check if check.passed else replace(check, detail=f"{check.detail}. {remedy}")

    def require_planned(self) -> None:
        stamps = digest_json(model_stamps(self.source.name))
        if stamps == self._stamps:
            return
        try:
            now = model_files.fingerprint(self.source, self.files, Digests())
        except (KilnError, FileNotFoundError):
            now = {}
        if not self._fingerprint.items() <= now.items():
            raise KilnError(f"{self.source.name} changed after this run was planned. Run again.")
        self._stamps = stamps


def _without_head(model: PreTrainedModel) -> PreTrainedModel:
    body = model.get_decoder() if model.base_model is model else model.base_model
    if body is model or not isinstance(body, PreTrainedModel):
        raise InputError(f"The head of a {type(model).__name__} is not known. Drop --top-logprobs.")
    return body


def prompt_too_large(tokens: int) -> KilnError:
    return KilnError(
        f"Out of memory on a single prompt (the longest has {tokens:,} tokens). "
        "Lower --max-length, or use a device with more memory."
    )
