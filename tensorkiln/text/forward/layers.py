"""A model that runs only as far as the last layer that a recipe wants."""

import threading
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tensorkiln.compute.lanes import stop_if_abandoned
from tensorkiln.text.model import pick_states
from tensorkiln.text.model_files import text_config
from tensorkiln.text.recipes.recipe import Recipe


class _Reached(Exception):
    """All that is wanted has been computed."""


class EarlyExit:
    """It leaves hooks on the model. Several lanes may call it at once."""

    def __init__(self, model: PreTrainedModel, recipe: Recipe) -> None:
        self._model, self._recipe = model, recipe
        self._lane = threading.local()
        count = text_config(model.config).num_hidden_layers
        stacks = (one for one in model.modules() if isinstance(one, nn.ModuleList))
        stack = next((one for one in stacks if len(one) == count), nn.ModuleList())
        # `hidden_states[n]` is the input of layer n. The last of them is the input of none.
        early = max(recipe.layer or [count]) < len(stack) and not recipe.text_embeds
        self._wanted = recipe.layer if early else None
        for number, layer in enumerate(stack):
            layer.register_forward_pre_hook(partial(self._before_layer, number), with_kwargs=True)

    def __call__(self, inputs: dict[str, Any]) -> Tensor:
        if not self._wanted:
            return self.whole(inputs)
        found = self._lane.found = dict[int, Tensor]()
        try:
            last = [self._model(**inputs).last_hidden_state]
        except _Reached:
            last = []
        finally:
            del self._lane.found
        if found.keys() != set(self._wanted):
            raise RuntimeError("the model never reached the chosen layer")
        return torch.cat([found[number] for number in self._wanted] + last, dim=-1)

    def whole(self, inputs: dict[str, Any]) -> Tensor:
        """The same, after all layers have run."""
        output = self._model(**inputs, output_hidden_states=self._recipe.layer is not None)
        return pick_states(output, self._recipe)

    def _before_layer(
        self, number: int, _: nn.Module, arguments: tuple[Any, ...], named: dict[str, Any]
    ) -> None:
        stop_if_abandoned()
        if self._wanted and number in self._wanted and hasattr(self._lane, "found"):
            self._lane.found[number] = arguments[0] if arguments else named["hidden_states"]
            if number == max(self._wanted) and not self._recipe.top_logprobs:
                raise _Reached
