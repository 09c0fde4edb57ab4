"""diffusers' VAE with faster convolutions. The check holds it against the unchanged one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tensorkiln.compute import winograd
from tensorkiln.compute.lanes import stop_if_abandoned
from tensorkiln.compute.twins import twin_of


def fast_copy(vae: Any) -> Any:
    twin = twin_of(vae)
    for layer in list(twin.encoder.modules()):
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            layer.register_forward_pre_hook(lambda *_: stop_if_abandoned())
        if winograd.suits(layer):
            layer.forward = winograd.Winograd(layer.weight, layer.bias)
        elif type(layer) is nn.Conv2d:
            layer.weight = nn.Parameter(_channels_last(layer.weight), requires_grad=False)
        elif type(layer).__name__.endswith("CausalConv3d") and layer.stride == (1, 1, 1):
            layer.forward = _CausalConvolution(layer)
    return twin


class _CausalConvolution:
    """Before a first frame there are only zeros, so all but the kernel's last slice is idle."""

    def __init__(self, layer: Any) -> None:
        self._whole, last = layer.forward, _channels_last(layer.weight[:, :, -1])
        self._first: Callable[[Tensor], Tensor] = (
            winograd.Winograd(last, layer.bias)
            if winograd.suits_kernel(last)
            else partial(functional.conv2d, weight=last, bias=layer.bias, padding="same")
        )

    def __call__(self, frames: Tensor, cache_x: Tensor | None = None) -> Tensor:
        if cache_x is None and frames.shape[2] == 1:
            return self._first(frames[:, :, 0])[:, :, None]
        whole: Tensor = self._whole(frames, cache_x)
        return whole


def _channels_last(weight: Tensor) -> Tensor:
    return weight.contiguous(memory_format=torch.channels_last)
