"""Matrix products on a CPU. Which library and type are fastest differs from one to the next."""

import math
import time
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn

from tensorkiln.compute.activations import tanh_gelu
from tensorkiln.compute.lanes import one_core
from tensorkiln.compute.twins import Model, twin_of

_MEASURED_ROWS = 256
_MEASURED_WIDTH = 1024
_ROUNDS = 3
# By how much each has to win: numpy for the timer's noise, and bfloat16 for its lost exactness.
_NUMPY_MARGIN = 1.1
_BFLOAT16_MARGIN = 1.5
_TANH_GELUS = ("NewGELUActivation", "GELUTanh")  # transformers' classes


@cache
def rates() -> dict[str, float]:
    """The FLOP/s of one core. bfloat16 is tried only where the CPU has instructions for it."""
    weight = torch.full((_MEASURED_WIDTH, _MEASURED_WIDTH), 0.5, device="cpu", dtype=torch.float32)
    rows, out = weight[:_MEASURED_ROWS], torch.empty_like(weight[:_MEASURED_ROWS])
    products: dict[str, Callable[[], object]] = {
        "torch": partial(nn.functional.linear, rows, weight),
        "numpy": partial(numpy_product, rows, weight, out),
    }
    if any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16"))):
        products["bfloat16"] = partial(nn.functional.linear, rows.bfloat16(), weight.bfloat16())
    seconds = dict.fromkeys(products, math.inf)
    with one_core():
        for name in list(products) * _ROUNDS:
            started = time.perf_counter()
            products[name]()
            seconds[name] = min(seconds[name], time.perf_counter() - started)
    return {name: 2 * _MEASURED_ROWS * _MEASURED_WIDTH**2 / one for name, one in seconds.items()}


def float32_library() -> str:
    return "numpy" if rates()["numpy"] > _NUMPY_MARGIN * rates()["torch"] else "torch"


def bfloat16_wins() -> bool:
    return rates().get("bfloat16", 0) > _BFLOAT16_MARGIN * rates()[float32_library()]


def takes_numpy(tensor: Tensor) -> bool:
    """Only in a lane with one core: idle threads of both libraries spin, and would take turns."""
    suits = tensor.is_cpu and tensor.dtype == torch.float32 and torch.get_num_threads() == 1
    return suits and float32_library() == "numpy"


def with_fast_products(model: Model) -> Model:
    """A second model on the same weights, for inference in lanes. The first stays as it was."""
    twin = twin_of(model)
    suits = all(one.is_cpu and one.dtype == torch.float32 for one in twin.parameters())
    for layer in twin.modules():
        if suits and type(layer).__name__ in _TANH_GELUS:
            layer.forward = tanh_gelu
        if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32:
            layer.forward = partial(linear, weight=layer.weight.detach(), bias=layer.bias)  # type: ignore[method-assign]
    return twin


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not takes_numpy(inputs):
        return nn.functional.linear(inputs, weight, bias)
    outputs = inputs.new_empty(*inputs.shape[:-1], len(weight))
    rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
    numpy_product(rows, weight, outputs.view(-1, len(weight)))
    return outputs if bias is None else outputs.add_(bias)


def numpy_product(rows: Tensor, weight: Tensor, out: Tensor) -> None:
    """`rows @ weight.T` into `out`."""
    with np.errstate(all="ignore"):  # like torch: a NaN is for the checks to report
        np.matmul(rows.numpy(), weight.detach().numpy().T, out=out.numpy())
