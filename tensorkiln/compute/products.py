"""Faster linear layers on a CPU, where torch's default library can be far from the best."""

import copy
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)


def with_fast_products(model: Model) -> Model:
    """A second model on the same weights, for inference in lanes. The first stays as it was."""
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    twin = copy.deepcopy(model, shared)
    for layer in twin.modules():
        if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32:
            layer.forward = partial(linear, weight=layer.weight.detach(), bias=layer.bias)  # type: ignore[method-assign]
    return twin


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """For float32 on a CPU."""
    # The threads of numpy and of torch spin while idle, and would take each other's cores.
    if torch.get_num_threads() > 1:
        return nn.functional.linear(inputs, weight, bias)
    outputs = inputs.new_empty(*inputs.shape[:-1], len(weight))
    rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
    numpy_product(rows, weight, outputs.view(-1, len(weight)))
    return outputs if bias is None else outputs.add_(bias)


def numpy_product(rows: Tensor, weight: Tensor, out: Tensor) -> None:
    """`rows @ weight.T` into `out`, for float32 in a lane with one core."""
    with np.errstate(all="ignore"):  # like torch: a NaN is for the checks to report
        np.matmul(rows.numpy(), weight.detach().numpy().T, out=out.numpy())
