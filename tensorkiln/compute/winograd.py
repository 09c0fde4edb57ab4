"""3 x 3 convolutions on a CPU with a quarter of the multiplications: Winograd's F(4 x 4, 3 x 3).

oneDNN's direct convolution runs at the machine's peak already, so only less work is faster.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

_TILE, _SPAN = 4, 6
_POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)  # with infinity; these lose the fewest digits
_NARROWEST = 64  # below it, the transforms cost more than they save
_TILES_AT_ONCE = 192


def suits(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Conv2d
        and (layer.kernel_size, layer.stride, layer.padding) == ((3, 3), (1, 1), (1, 1))
        and (layer.dilation, layer.groups, layer.padding_mode) == ((1, 1), 1, "zeros")
        and suits_kernel(layer.weight)
    )


def suits_kernel(weight: Tensor) -> bool:
    wide = min(weight.shape[:2]) >= _NARROWEST and weight.shape[2:] == (3, 3)
    return wide and weight.is_cpu and weight.dtype == torch.float32


class Winograd:
    """Like `conv2d` with a padding of 1. The result has its channels last in memory."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        # A tile is evaluated at six points, multiplied there, and interpolated.
        to_kernel, to_output = _evaluation(3), _evaluation(_TILE).T.contiguous()
        to_tile = torch.linalg.inv(_evaluation(_SPAN)).T.contiguous()
        self._to_tile = torch.kron(to_tile, to_tile).float()
        self._to_output = torch.kron(to_output, to_output).float()
        taps = weight.detach().permute(2, 3, 1, 0).flatten(0, 1)
        self._kernel = torch.tensordot(torch.kron(to_kernel, to_kernel).float(), taps, 1)
        self._bias = taps.new_zeros(len(weight)) if bias is None else bias.detach()

    def __call__(self, images: Tensor) -> Tensor:
        count, channels, height, width = images.shape
        rows, columns = -(-height // _TILE), -(-width // _TILE)
        margins = 0, 0, 1, 1 + -width % _TILE, 1, 1 + -height % _TILE
        padded = functional.pad(images.permute(0, 2, 3, 1), margins)
        tiles = padded.unfold(1, _SPAN, _TILE).unfold(2, _SPAN, _TILE).permute(0, 4, 5, 1, 2, 3)
        out = images.new_empty(count, rows, _TILE, columns, _TILE, len(self._bias))
        step = max(1, _TILES_AT_ONCE // columns)
        for image in range(count):
            for row in range(0, rows, step):
                band = tiles[image, :, :, row : row + step].reshape(_SPAN**2, -1)
                products = (self._to_tile @ band).view(_SPAN**2, -1, channels) @ self._kernel
                target = out[image, row : row + step].permute(1, 3, 0, 2, 4)
                values = (self._to_output @ products.flatten(1)).view(target.shape)
                torch.add(values, self._bias, out=target)
        return out.flatten(3, 4).flatten(1, 2)[:, :height, :width].permute(0, 3, 1, 2)


def _evaluation(coefficients: int) -> Tensor:
    """From a polynomial's coefficients to its values at the points. At infinity it is the last."""
    powers = torch.tensor(_POINTS, dtype=torch.float64)[:, None] ** torch.arange(coefficients)
    return torch.cat([powers, torch.eye(coefficients, dtype=torch.float64)[-1:]])
