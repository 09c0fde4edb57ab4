"""Activations that torch computes slowly on a CPU."""

import math

import torch
from torch import Tensor

_GELU_SCALE = 2 * math.sqrt(2 / math.pi)
_VALUES_IN_CACHE = 1 << 17


def tanh_gelu(inputs: Tensor, out: Tensor | None = None) -> Tensor:
    """As 1 + tanh(u) = 2 sigmoid(2u), since tanh is the slow part. `out` may be `inputs`."""
    out = inputs.new_empty(inputs.shape) if out is None else out
    scale = inputs.new_tensor(_GELU_SCALE)
    parts = (one.split(_VALUES_IN_CACHE) for one in (inputs.reshape(-1), out.view(-1)))
    for part, result in zip(*parts, strict=True):
        gate = torch.addcmul(scale, part, part, value=0.044715 * _GELU_SCALE)
        torch.mul(part, gate.mul_(part).sigmoid_(), out=result)
    return out
