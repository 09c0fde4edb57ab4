"""A second model on the same weights, so that changing its modules costs no memory."""

import copy
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

Model = TypeVar("Model", bound=nn.Module)

_HALVES = (torch.bfloat16, torch.float16)


def twin_of(model: Model) -> Model:
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    return copy.deepcopy(model, shared)


def in_float32(model: Model) -> Model:
    """It computes in float32. A weight is widened each time it is used, and not kept so."""
    twin = twin_of(model)
    for module in list(twin.modules()):
        if isinstance(module, nn.Embedding):  # the few rows that are looked up are enough
            module.register_forward_hook(lambda _, __, rows: rows.float())
            continue
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        for name, tensor in own:
            if tensor.dtype in _HALVES:
                register_parametrization(module, name, _Widened(), unsafe=True)
    return twin


class _Widened(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()
