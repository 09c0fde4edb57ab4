"""The fast forward passes: padded batches or prefix trees, after a prefix that is computed once."""

import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from tensorkiln.compute.products import FastProducts
from tensorkiln.text.batching import Batch, padded_batches, shared_prefix, tree_batches
from tensorkiln.text.model import pick_states, plain_pass
from tensorkiln.text.recipe import Recipe

# Copying the prefix's cache for each row costs more than a short prefix saves.
_MIN_PREFIX_SHARE = 0.2
_MIN_TREE_TOKENS = 256
_MIN_GPU_TREE_TOKENS = 4096


class _ReachedLayer(Exception):
    def __init__(self, states: Tensor) -> None:
        self.states = states


class Passes:
    def __init__(self, model: PreTrainedModel, recipe: Recipe, *, causal: bool) -> None:
        self._whole, self._recipe, self._causal = model, recipe, causal
        self._model = getattr(model, "language_model", model)
        self._config = model.config.get_text_config()
        self._products = FastProducts(self._model)
        parameters = inspect.signature(self._model.forward).parameters
        self._cache_argument = "cache" if "cache" in parameters else "past_key_values"
        self._first_skipped_layer = self._layer_module(recipe.layer)

    def run(
        self, path: str, sequences: dict[int, list[int]], budget: int, *, trial: bool = False
    ) -> Iterator[dict[int, Tensor]]:
        """The stored states of a few sequences at a time, on their way to the CPU.

        A `trial` uses all that the path allows, whether or not it pays for these sequences.
        """
        store_dtype = getattr(torch, self._recipe.store_dtype)
        if path == "plain":
            for number, ids in sequences.items():
                yield {number: plain_pass(self._whole, ids, self._recipe).to("cpu", store_dtype)}
            return
        prefix = shared_prefix(list(sequences.values())) if path != "padded" else []
        share = len(prefix) * (len(sequences) - 1) / sum(map(len, sequences.values()))
        if share < _MIN_PREFIX_SHARE and not trial:
            prefix = []
        rests = {number: ids[len(prefix) :] for number, ids in sequences.items()}
        batches = self._arrange(path, rests, budget, trial)
        cache, opening = self._open(prefix) if prefix else (None, None)
        for batch in batches:
            states = self._states(batch, cache, len(prefix)).flatten(0, 1)
            if opening is not None:
                states = torch.cat([opening, states])
            yield _split(states.to(store_dtype), batch, len(prefix))

    def _arrange(
        self, path: str, rests: dict[int, list[int]], budget: int, trial: bool
    ) -> list[Batch]:
        padded = list(padded_batches(rests, budget))
        if path != "tree":
            return padded
        # A tree's attention is dense, so its size is held to where that stays a small share.
        least = _MIN_GPU_TREE_TOKENS if self._whole.device.type == "cuda" else _MIN_TREE_TOKENS
        size = budget if trial else min(budget, max(least, self._config.hidden_size // 2))
        trees = list(tree_batches(rests, size))
        return trees if trial else min(trees, padded, key=self._cost)

    def _cost(self, batches: list[Batch]) -> int:
        """Per token and unit of width, a layer's products cost 6 widths and attention 1 length."""
        products = 6 * self._config.hidden_size
        return sum(int(one.tokens.size * (products + one.tokens.shape[1])) for one in batches)

    @torch.inference_mode()
    def _open(self, prefix: list[int]) -> tuple[DynamicCache, Tensor]:
        cache = DynamicCache(config=self._config)
        output = self._model(
            input_ids=torch.tensor([prefix], device=self._whole.device),
            output_hidden_states=self._recipe.layer is not None,
            use_cache=True,
            **{self._cache_argument: cache},
        )
        return cache, pick_states(output, self._recipe)[0]

    @torch.inference_mode()
    def _states(self, batch: Batch, cache: DynamicCache | None, offset: int) -> Tensor:
        device = self._whole.device
        inputs: dict[str, Any] = {"input_ids": _on(device, batch.tokens)}
        if batch.sees is not None:
            sees = nn.functional.pad(_on(device, batch.sees), (offset, 0), value=True)
            dtype = self._whole.dtype
            mask = torch.zeros(sees.shape, dtype=dtype, device=device)
            inputs["attention_mask"] = mask.masked_fill(~sees, torch.finfo(dtype).min)[None, None]
            inputs["position_ids"] = _on(device, batch.depths)[None] + offset
        elif not self._causal:  # a causal model never looks at the padding on its right
            inputs["attention_mask"] = _on(device, batch.real).long()
        if cache is not None:
            own = inputs[self._cache_argument] = copy.deepcopy(cache)
            own.reorder_cache(torch.zeros(len(batch.tokens), dtype=torch.long, device=device))
        if self._causal:
            inputs["use_cache"] = cache is not None
        with self._products.applied():
            return self._forward(inputs)

    def _forward(self, inputs: dict[str, Any]) -> Tensor:
        if self._first_skipped_layer is None:
            output = self._model(**inputs, output_hidden_states=self._recipe.layer is not None)
            return pick_states(output, self._recipe)

        def stop(_: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
            raise _ReachedLayer(arguments[0] if arguments else named["hidden_states"])

        with self._first_skipped_layer.register_forward_pre_hook(stop, with_kwargs=True):
            try:
                self._model(**inputs)
            except _ReachedLayer as reached:
                return reached.states
        raise RuntimeError("the model never reached the chosen layer")

    def _layer_module(self, layer: int | None) -> nn.Module | None:
        """The layer whose input is `hidden_states[layer]`."""
        count = self._config.num_hidden_layers
        stacks = (one for one in self._model.modules() if isinstance(one, nn.ModuleList))
        stack = next((one for one in stacks if len(one) == count), None)
        return stack[layer] if stack is not None and layer is not None and layer < count else None


def _on(device: torch.device, array: Any) -> Tensor:
    tensor = torch.as_tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _split(states: Tensor, batch: Batch, offset: int) -> dict[int, Tensor]:
    """Each sequence's states, in one copy. `states` holds the prefix's, then the batch's."""
    opening = torch.arange(offset)
    picks = [torch.cat([opening, torch.from_numpy(own) + offset]) for own in batch.picks.values()]
    flat = states[_on(states.device, torch.cat(picks))].to("cpu", non_blocking=True)
    return dict(zip(batch.picks, flat.split([len(own) for own in picks]), strict=True))
