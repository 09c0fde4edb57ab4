"""transformers' own model, run on the rows of a pack as if they were one sequence.

That is right for every layer that works token by token. The few parts that look at other tokens
are replaced: attention, the recurrent layer, and whatever counts positions for itself.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from tensorkiln.compute.devices import to_device
from tensorkiln.text.forward.attention import attend
from tensorkiln.text.forward.batching import Pack, packs
from tensorkiln.text.forward.context import CURRENT, Context, Prefix
from tensorkiln.text.forward.delta_rule import gated_delta_net, is_gated_delta_net
from tensorkiln.text.forward.layers import EarlyExit
from tensorkiln.text.model_files import text_config
from tensorkiln.text.recipes.recipe import Recipe

# transformers builds no mask for a kind of attention that has no mask function.
_ATTENTION = "tensorkiln_packed"
AttentionInterface.register(_ATTENTION, attend)


class PackedModel:
    """It changes the model that it is given. Raises if that model cannot be packed."""

    def __init__(
        self, model: PreTrainedModel, recipe: Recipe, finish: Callable[[Tensor], Tensor]
    ) -> None:
        """`finish` works on the states row by row, and so meets a shared row once."""
        self._device, self._model, self._finish = model.device, model, finish
        recurrent: list[Any] = [one for one in model.modules() if is_gated_delta_net(one)]
        if sum(isinstance(one, nn.Conv1d) for one in model.modules()) > len(recurrent):
            raise NotImplementedError("it has convolutions or recurrent layers of another kind")
        for part in model.modules():  # transformers 5.17 misses UMT5's copy of its config
            if isinstance(part, PreTrainedModel) and type(part.config) is type(model.config):
                part.set_attn_implementation(_ATTENTION)
        for layer in recurrent:
            _replace(layer, "forward", partial(gated_delta_net, layer))
        biased: list[Any] = [one for one in model.modules() if hasattr(one, "compute_bias")]
        for layer in biased:  # T5 and its kin
            _replace(layer, "compute_bias", partial(_bias_of_longest, layer.compute_bias))
        embeddings = getattr(model, "embeddings", None)
        if isinstance(embeddings, nn.Module) and not isinstance(embeddings, nn.Embedding):
            _replace(embeddings, "forward", partial(_embed_as_sequences, embeddings.forward))
        self._takes_positions = "position_ids" in inspect.signature(model.forward).parameters
        if not (self._takes_positions or biased):
            raise NotImplementedError("it cannot be told its tokens' positions")
        self._forward = EarlyExit(model, recipe)
        self.causal = self._probe()

    @torch.inference_mode()
    def __call__(self, pack: Pack, prefix: Prefix | None = None) -> Tensor:
        """The states of all rows, the prefix's included."""
        states = self._finish(self._run(self._forward, Context(pack, prefix, self._device))[0])
        return (
            torch.cat([prefix.states, states]) if prefix and prefix.states is not None else states
        )

    def compute_prefix(self, ids: list[int]) -> Prefix:
        prefix = Prefix(ids)
        prefix.states = self(next(packs({0: ids}, len(ids))), prefix)
        return prefix

    def _run(self, forward: Callable[[dict[str, Any]], Any], context: Context) -> Any:
        tokens = to_device(context.pack.tokens, self._device)
        inputs = {"input_ids": tokens[None], "use_cache": False}
        if self._takes_positions:
            inputs["position_ids"] = context.positions[None, context.pack.known :]
        current = CURRENT.set(context)
        try:
            return forward(inputs)
        finally:
            CURRENT.reset(current)

    @torch.inference_mode()
    def _probe(self) -> bool:
        """Run a few tokens to learn that each layer has a mixer of ours, and if all are causal."""
        context = Context(next(packs({0: [1], 1: [2, 3]}, 3, causal=False)), None, self._device)
        self._run(self._forward.whole, context)
        shared = getattr(self._model.config, "num_hidden_groups", None)  # ALBERT's layers
        if len(context.directions) < (shared or text_config(self._model.config).num_hidden_layers):
            raise NotImplementedError("its attention cannot be replaced")
        if len(set(context.directions.values())) > 1:
            raise NotImplementedError("only some of its layers are causal")
        return all(context.directions.values())


def _replace(module: nn.Module, name: str, method: Callable[..., Tensor]) -> None:
    setattr(module, name, method)


def _bias_of_longest(compute_bias: Callable[..., Tensor], *_: int, **__: object) -> Tensor:
    """A relative bias: that of a shorter sequence is its corner."""
    longest = CURRENT.get().longest
    return compute_bias(longest, longest).contiguous()


def _embed_as_sequences(
    embed: Callable[..., Tensor], input_ids: Tensor, **_: Tensor | None
) -> Tensor:
    """BERT, RoBERTa and CLIP count positions there, each in its own way."""
    context = CURRENT.get()
    grid = np.zeros((len(context.pack.paths), context.longest), np.int64)
    places = np.empty_like(context.pack.ends)
    for number, path in enumerate(context.pack.paths.values()):
        grid[number, : len(path)] = path
        places[path] = number * context.longest + np.arange(len(path))
    tokens = context.with_prefix(None, "tokens", input_ids.T)[:, 0]
    embedded = embed(input_ids=tokens[to_device(grid, tokens.device)]).flatten(0, 1)
    return embedded[None, to_device(places[context.pack.known :], tokens.device)]
