"""The fast forward passes: padded batches or prefix trees, after a prefix that is computed once."""

import copy
import inspect
from collections.abc import Generator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from tensorkiln.compute.devices import to_device
from tensorkiln.compute.lanes import in_lanes, lane_count
from tensorkiln.compute.products import with_fast_products
from tensorkiln.text.batching import Batch, for_lanes, padded_batches, shared_prefix, tree_batches
from tensorkiln.text.budget import has_linear_attention, prefix_cost, uses_fla
from tensorkiln.text.layers import EarlyExit
from tensorkiln.text.model import pick_states, plain_pass, token_inputs
from tensorkiln.text.model_files import text_config
from tensorkiln.text.recipe import Recipe
from tensorkiln.text.tree_attention import allow_trees, tree_inputs

# Copying the prefix's cache for each row costs more than a short prefix saves.
_MIN_PREFIX_SHARE = 0.2
_MAX_CHUNK_TOKENS = 32


@dataclass(frozen=True)
class _Prefix:
    cache: DynamicCache
    states: Tensor


class Passes:
    def __init__(self, model: PreTrainedModel, recipe: Recipe, *, causal: bool) -> None:
        self._whole, self._recipe, self._causal = model, recipe, causal
        self._text_model = getattr(model, "language_model", model)
        self._config, self._device = text_config(model.config), model.device
        self._store_dtype = getattr(torch, recipe.store_dtype)
        parameters = inspect.signature(self._text_model.forward).parameters
        self._cache_argument = "cache" if "cache" in parameters else "past_key_values"

    def run(
        self, path: str, sequences: dict[int, list[int]], budget: int, *, trial: bool = False
    ) -> Generator[dict[int, Tensor]]:
        """The states of a few sequences at a time, on their way to the CPU.

        A `trial` uses all that the path allows, whether or not it pays for these sequences.
        """
        if path == "plain":
            for number, ids in sequences.items():
                states = plain_pass(self._whole, ids, self._recipe)
                yield {number: states.to("cpu", self._store_dtype)}
            return
        shared = shared_prefix(list(sequences.values())) if path != "padded" else []
        share = len(shared) * (len(sequences) - 1) / sum(map(len, sequences.values()))
        if share < _MIN_PREFIX_SHARE and not trial:
            shared = []
        rests = {number: ids[len(shared) :] for number, ids in sequences.items()}
        if path == "tree":
            arrange, forward = partial(tree_batches, rests), self._tree_forward
        else:
            row_cost = prefix_cost(self._config, len(shared), self._whole.dtype)
            arrange, forward = partial(padded_batches, rests, row_cost=row_cost), self._forward
        # Spread over the lanes, a trial's few sequences would never meet in a batch.
        batches = for_lanes(arrange, budget, 1 if trial else lane_count(self._device))
        encode = partial(self._encode, forward, self._open(shared) if shared else None)
        yield from in_lanes(encode, batches, self._device)

    @cached_property
    def _forward(self) -> EarlyExit:
        return EarlyExit(with_fast_products(self._text_model), self._recipe)

    @cached_property
    def _tree_forward(self) -> EarlyExit:
        model = with_fast_products(self._text_model)
        allow_trees(model)
        return EarlyExit(model, self._recipe)

    @torch.inference_mode()
    def _open(self, ids: list[int]) -> _Prefix:
        cache = DynamicCache(config=self._config)
        output = self._text_model(
            **token_inputs([ids], self._device),
            output_hidden_states=self._recipe.layer is not None,
            use_cache=True,
            **{self._cache_argument: cache},
        )
        return _Prefix(cache, pick_states(output, self._recipe)[0])

    @torch.inference_mode()
    def _encode(
        self, forward: EarlyExit, prefix: _Prefix | None, batch: Batch
    ) -> dict[int, Tensor]:
        states = forward(self._inputs(batch, prefix)).flatten(0, 1)
        picks = list(batch.picks.values())
        if self._recipe.output == "pooled":
            picks = [np.array([row]) for row in range(len(picks))]
        elif prefix:
            opening = np.arange(len(prefix.states))
            states = torch.cat([prefix.states, states])
            picks = [np.concatenate([opening, own + len(opening)]) for own in picks]
        # One copy for the whole batch. From a GPU it is asynchronous, into pinned memory.
        flat = states.to(self._store_dtype)[to_device(np.concatenate(picks), self._device)]
        parts = flat.to("cpu", non_blocking=True).split([len(own) for own in picks])
        return dict(zip(batch.picks, parts, strict=True))

    def _inputs(self, batch: Batch, prefix: _Prefix | None) -> dict[str, Any]:
        inputs: dict[str, Any] = token_inputs(batch.tokens, self._device)
        rows, length = batch.tokens.shape
        if batch.depths is not None and batch.ends is not None:
            offset = len(prefix.states) if prefix else 0
            inputs |= tree_inputs(batch.depths, batch.ends, offset, self._device)
        elif self._causal:  # it never looks at the padding on its right
            del inputs["attention_mask"]
        if prefix:
            cache = inputs[self._cache_argument] = copy.deepcopy(prefix.cache)
            first_row: Any = torch.zeros(rows, dtype=torch.long, device=self._device)
            cache.reorder_cache(first_row)
        if self._causal:
            inputs["use_cache"] = prefix is not None
        if has_linear_attention(self._config) and not uses_fla(self._device):
            # By default every row is padded to a multiple of 64 tokens.
            chunks = -(-length // _MAX_CHUNK_TOKENS)
            inputs["chunk_size"] = -(-length // chunks)
        return inputs
