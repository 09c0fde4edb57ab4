"""The planned model and its tokenizer, in transformers: what every back end is held to."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tensorkiln.compute.agreement import agreement
from tensorkiln.compute.devices import is_out_of_memory
from tensorkiln.core.checks import Check
from tensorkiln.core.errors import InputError, KilnError
from tensorkiln.core.fingerprint import Digests, digest_json
from tensorkiln.core.hub import ModelSource, model_stamps
from tensorkiln.core.records import Json
from tensorkiln.store.rows import Row
from tensorkiln.text import model_files
from tensorkiln.text.model import load_model, plain_pass
from tensorkiln.text.recipe import Recipe
from tensorkiln.text.tokens import Tokenizer


class Reference:
    def __init__(self, job: Json, device: torch.device, dtype: torch.dtype) -> None:
        self.source = source = ModelSource(**job["model"])
        self.files = files = model_files.ModelFiles(**job["files"])
        self.recipe = Recipe(**job["recipe"])
        self._fingerprint, self._stamps = job["fingerprint"], job["stamps"]
        self._tokenizer = Tokenizer(model_files.open_tokenizer(source, files), self.recipe)
        self.folder = model_files.weights_folder(source, files)
        self.config = model_files.open_config(source, files)
        self.model = load_model(self.folder, self.config, self.recipe, device, dtype)
        self._vocabulary = len(self.model.get_input_embeddings().get_parameter("weight"))
        self.require_planned()

    def tokens(self, rows: Sequence[Row]) -> list[list[int]]:
        sequences = [tokens.ids for tokens in self._tokenizer([row.source for row in rows])]
        for row, ids in zip(rows, sequences, strict=True):
            if max(ids, default=0) >= self._vocabulary:
                raise InputError(
                    f"The prompt {row.id!r} has the token {max(ids)}, and {self.source.name} has "
                    f"only {self._vocabulary:,}. Use the tokenizer that belongs to this model."
                )
        return sequences

    def plain(self, ids: list[int]) -> Tensor:
        try:
            return plain_pass(self.model, ids, self.recipe)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise prompt_too_large(len(ids)) from error

    def stored_part(self, states: Tensor) -> Tensor:
        if self.recipe.output == "pooled":
            return states[0]
        return states[self.recipe.drop_tokens :]

    def check(self, row: Row, tensor: Tensor, limit: float, remedy: str) -> Check | None:
        if not row.length:
            return None
        expected = self.stored_part(self.plain(self.tokens([row])[0]))
        check = agreement(row.id, tensor, expected, limit)
        return check if check.passed else replace(check, detail=f"{check.detail}. {remedy}")

    def require_planned(self) -> None:
        stamps = digest_json(model_stamps(self.source.name))
        if stamps == self._stamps:
            return
        if model_files.fingerprint(self.source, self.files, Digests()) != self._fingerprint:
            raise KilnError(f"{self.source.name} changed after this run was planned. Run again.")
        self._stamps = stamps


def prompt_too_large(tokens: int) -> KilnError:
    return KilnError(
        f"Out of memory on a single prompt (the longest has {tokens:,} tokens). "
        "Lower --max-length, or use a device with more memory."
    )
