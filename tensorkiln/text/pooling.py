"""From a text's states to one vector, by the steps of a sentence-transformers folder."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.records import Json
from tensorkiln.weights.files import loading
from tensorkiln.weights.loading import opened_weights

Step = Callable[[Tensor], Tensor]


def _weighted_mean(states: Tensor) -> Tensor:
    weights = torch.arange(1, len(states) + 1, device=states.device, dtype=states.dtype)
    return weights @ states / weights.sum()


_MODES: dict[str, Step] = {
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
}


class Pooling:
    """`[length, width]` -> `[1, width]`, in float32. `weights` has a file for each dense step."""

    def __init__(self, steps: list[Json], weights: list[Path], device: torch.device) -> None:
        self._modes = [_MODES[mode] for mode in steps[0]["modes"]]
        files = iter(weights)
        self._steps: list[Step] = [
            _dense(step, next(files), device)
            if step["kind"] == "dense"
            else partial(nn.functional.normalize, dim=-1)
            for step in steps[1:]
        ]

    def __call__(self, states: Tensor) -> Tensor:
        vector = torch.cat([mode(states.float()) for mode in self._modes])[None]
        for step in self._steps:
            vector = step(vector)
        return vector


def _dense(step: Json, path: Path, device: torch.device) -> Step:
    with loading(str(path)), opened_weights([path], may_change=True) as stored:
        weights = {name: tensor[...].to(device, torch.float32) for name, tensor in stored.items()}
    outputs, inputs = step["shape"]
    wanted = {"linear.weight": [outputs, inputs]}
    if step["bias"]:
        wanted["linear.bias"] = [outputs]
    if step["residual"] and inputs != outputs:
        wanted["residual.weight"] = [outputs, inputs]
    found = {name: list(tensor.shape) for name, tensor in weights.items()}
    if found != wanted:
        raise InputError(
            f"{path} holds {found}, and its config.json calls for {wanted}. Restore both."
        )
    activation: Step = getattr(nn, step["activation"])()

    def dense(vector: Tensor) -> Tensor:
        linear = nn.functional.linear
        result = activation(linear(vector, weights["linear.weight"], weights.get("linear.bias")))
        if not step["residual"]:
            return result
        return result + (
            vector if inputs == outputs else linear(vector, weights["residual.weight"])
        )

    return dense
