"""What a recorder is told to keep. Checked by hand, since it does without pydantic."""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from tensorkiln.core.errors import InputError
from tensorkiln.core.files.records import Json
from tensorkiln.core.wording import some

Output = int | str | Callable[[Any], torch.Tensor] | None
"""Which part of a module's result to keep: an index, a key, or a function of the result."""


@dataclass(frozen=True)
class RecorderOptions:
    outputs: dict[str, Output]
    """By layer, in the user's order."""
    batch_index: int | None
    call: int | Literal["each"] | None
    steps: list[int] | None
    max_tokens: int | None
    last_tokens: int | None
    variant: str

    def __post_init__(self) -> None:
        if self.max_tokens and self.last_tokens:
            raise InputError("Give the recorder either max_tokens or last_tokens, not both.")

    def described(self) -> Json:
        """All that the snapshots of one folder must share. A function cannot be compared."""
        outputs = {name: "function" if callable(one) else one for name, one in self.outputs.items()}
        others = {name: value for name, value in vars(self).items() if name != "outputs"}
        return {"layers": list(outputs), "output": outputs, **others}


def whole_number(name: str, value: Any, least: int | None = 0) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or (least is not None and number < least):
        bound = "" if least is None else f" of {least} or more"
        raise InputError(f"{name} is {value!r}. Give a whole number{bound}.")
    return number


def optional_number(name: str, value: Any, least: int = 0) -> int | None:
    return None if value is None else whole_number(name, value, least)


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} is a {type(value).__name__}. Give a string.")
    return str(value)


def named_modules(layers: Any) -> dict[str, torch.nn.Module]:
    if not isinstance(layers, Mapping | torch.nn.ModuleDict) or not layers:
        raise InputError('Give the layers by name, such as {"low": model.layers[1]}.')
    for name, module in layers.items():
        if not (isinstance(name, str) and name and name.isprintable()):
            raise InputError(f"A layer is named {name!r}. Give each a line of text as its name.")
        if not isinstance(module, torch.nn.Module):
            raise InputError(
                f"Layer {name!r} is a {type(module).__name__}. Give the nn.Module itself, such as "
                "model.layers[1] or model.get_submodule('layers.1')."
            )
    return dict(layers.items())


def outputs_by_layer(output: Output | Mapping[str, Output], names: list[str]) -> dict[str, Output]:
    given = dict(output) if isinstance(output, Mapping) else dict.fromkeys(names, output)
    if unknown := [name for name in given if name not in names]:
        raise InputError(f"output names {some(unknown)}, but the layers are {some(names)}.")
    for one in given.values():
        if not (one is None or isinstance(one, int | str) or callable(one)):
            raise InputError(f"output is {one!r}. Give an index, a key or a function.")
    return {name: given.get(name) for name in names}


def chosen_call(call: Any) -> int | Literal["each"] | None:
    if not isinstance(call, str):
        return optional_number("call", call)
    if call != "each":
        raise InputError(f'call is {call!r}. Give a number, counted from 0, or "each".')
    return "each"


def chosen_steps(steps: Any) -> list[int] | None:
    if steps is None:
        return None
    listed = list(steps) if isinstance(steps, Iterable) else []
    if not listed:
        raise InputError(
            f"steps is {steps!r}. List the steps to keep, such as [0, 10] or range(4)."
        )
    return sorted({whole_number("One of the steps", step) for step in listed})
