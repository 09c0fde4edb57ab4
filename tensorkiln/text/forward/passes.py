"""The ways from token sequences to their states: packed, padded, or one at a time."""

from collections.abc import Generator
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from tensorkiln.compute.devices import is_out_of_memory, to_device
from tensorkiln.compute.lanes import in_lanes, lane_count
from tensorkiln.compute.products import with_fast_products
from tensorkiln.core.progress import log
from tensorkiln.core.wording import first_line
from tensorkiln.store.format.rows import tensor_dtype
from tensorkiln.text.forward.batching import (
    Pack,
    Padded,
    for_lanes,
    packs,
    padded_batches,
    shared_prefix,
)
from tensorkiln.text.forward.budget import sequence_cost
from tensorkiln.text.forward.context import Prefix
from tensorkiln.text.forward.head import LanguageHead
from tensorkiln.text.forward.layers import EarlyExit
from tensorkiln.text.forward.packed import PackedModel
from tensorkiln.text.model import plain_pass, token_inputs
from tensorkiln.text.model_files import text_config
from tensorkiln.text.pooling import Pooling
from tensorkiln.text.recipes.recipe import Recipe

# These scale positions by the longest prompt in the batch.
_LENGTH_DEPENDENT_ROPE = {"dynamic", "longrope"}
# A common prefix that takes less of each batch is not worth a pass of its own.
_MIN_PREFIX_SHARE = 0.015

States = dict[int, Tensor]


class Passes:
    def __init__(
        self,
        model: PreTrainedModel,
        recipe: Recipe,
        pooling: Pooling | None,
        head: LanguageHead | None = None,
        growth: int = 1,
    ) -> None:
        self._head, self._growth = head, growth
        self._whole, self._recipe, self._pooling = model, recipe, pooling
        self._text_model = getattr(model, "language_model", model)
        self._config, self._device = text_config(model.config), model.device
        self._store_dtype = getattr(torch, tensor_dtype(recipe.store_dtype))
        self._prefix: Prefix | None = None

    def fastest_path(self, wanted: str) -> str:
        """The one that `--fast-path` asks for, or the next that can suit this model and recipe."""
        rope = getattr(self._config, "rope_parameters", None) or {}
        if wanted in ("padded", "plain"):
            return wanted
        if rope.get("rope_type") in _LENGTH_DEPENDENT_ROPE:
            path, reason = "plain", "the model scales its positions by the batch's length"
        elif (
            self._recipe.padding == "masked" or self._recipe.uses_pooler or self._recipe.text_embeds
        ):
            path, reason = "padded", "the recipe stores masked pads or the model's pooled output"
        elif isinstance(self._packed, str):
            path, reason = "padded", f"this model cannot be packed ({self._packed})"
        else:
            return "packed"
        if wanted == "auto":
            log.info("Taking the %s path: %s.", path, reason)
        else:
            log.warning("--fast-path %s is not used: %s. Taking the %s path.", wanted, reason, path)
        return path

    def run(
        self, path: str, sequences: dict[int, list[int]], budget: int, *, trial: bool = False
    ) -> Generator[States]:
        """The states of a few sequences at a time, on their way to the CPU.

        A `trial` uses all that the path allows, whether or not it pays for these sequences.
        """
        # Spread over the lanes, a trial's few sequences would never meet in a batch.
        lanes = 1 if trial else lane_count(self._device)
        if path == "plain":
            for number, ids in sequences.items():
                states = self._with_predictions(plain_pass(self._whole, ids, self._recipe))
                states = self._pooling(states) if self._pooling else states
                yield {number: states.to("cpu", self._store_dtype)}
        elif path == "padded":
            batches = for_lanes(partial(padded_batches, sequences), budget, lanes)
            yield from in_lanes(partial(self._encode_padded, self._padded), batches, self._device)
        else:
            model = self._packed
            assert isinstance(model, PackedModel), model
            prefix = self._common_prefix(model, list(sequences.values()), 0 if trial else budget)
            arrange = partial(
                packs,
                sequences,
                causal=model.causal,
                known=len(prefix.ids) if prefix else 0,
                cost=partial(sequence_cost, self._config, self._device, budget),
                growth=self._growth,
            )
            encode = partial(self._encode_pack, model, prefix)
            yield from in_lanes(encode, for_lanes(arrange, budget, lanes), self._device)

    @cached_property
    def _packed(self) -> PackedModel | str:
        """Or why there is none."""
        try:
            return PackedModel(
                with_fast_products(self._text_model), self._recipe, self._with_predictions
            )
        except Exception as error:  # transformers has hundreds of models, and any may object
            if is_out_of_memory(error):
                raise
            return first_line(error)

    @cached_property
    def _padded(self) -> EarlyExit:
        return EarlyExit(with_fast_products(self._text_model), self._recipe)

    def _common_prefix(
        self, model: PackedModel, sequences: list[list[int]], budget: int
    ) -> Prefix | None:
        """It is kept from shard to shard, for as long as a longer one would save little."""
        ids = shared_prefix(sequences) if model.causal else []
        last = self._prefix
        kept = last if last and ids[: len(last.ids)] == last.ids else None
        saves = len(ids) - len(kept.ids if kept else ()) > _MIN_PREFIX_SHARE * budget
        if saves and len(sequences) > 1 and sum(map(len, sequences)) > budget:
            kept = self._prefix = model.compute_prefix(ids)
        return kept

    def _encode_pack(self, model: PackedModel, prefix: Prefix | None, pack: Pack) -> States:
        return self._take(model(pack, prefix), pack.paths)

    @torch.inference_mode()
    def _encode_padded(self, forward: EarlyExit, batch: Padded) -> States:
        states = forward(token_inputs(batch.tokens, self._device)).flatten(0, 1)
        states = self._with_predictions(states)
        if self._recipe.uses_pooler:
            return self._take(states, {n: np.array([row]) for row, n in enumerate(batch.paths)})
        return self._take(states, batch.paths)

    @torch.inference_mode()
    def _with_predictions(self, states: Tensor) -> Tensor:
        """They take the place of the last hidden states, where only the head needs those."""
        if self._head is None:
            return states
        width = self._recipe.width(self._config)
        last = states[:, width:] if self._recipe.layer else states
        kept = states[:, :width].to(self._store_dtype)
        return torch.cat([kept, self._head(last, self._store_dtype)], dim=-1)

    @torch.inference_mode()
    def _take(self, states: Tensor, paths: dict[int, np.ndarray]) -> States:
        rows = to_device(np.concatenate(list(paths.values())), self._device)
        lengths = list(map(len, paths.values()))
        if self._pooling:
            vectors = [self._pooling(own) for own in states[rows].split(lengths)]
            flat, lengths = torch.cat(vectors).to(self._store_dtype), [1] * len(paths)
        else:
            flat = states.to(self._store_dtype).index_select(0, rows)
        # One copy for the whole batch. From a GPU it is asynchronous, into pinned memory.
        parts = flat.to("cpu", non_blocking=True).split(lengths)
        return dict(zip(paths, parts, strict=True))
