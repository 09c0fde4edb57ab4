"""A tensor's bytes, and back. torch is imported only once there is a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tensorkiln.storage.interface import Bytes
from tensorkiln.store.format.rows import INT8_GROUP, TensorType

if TYPE_CHECKING:
    from torch import Tensor


def to_bytes(tensor: Tensor, kind: TensorType) -> Bytes:
    """As int8, the bfloat16 scales come first, and then the values."""
    import torch

    if not tensor.numel():
        return b""
    if kind.int8:
        width = tensor.shape[-1]
        padded = torch.nn.functional.pad(tensor.float(), (0, -width % INT8_GROUP))
        groups = padded.unflatten(-1, (-1, INT8_GROUP))
        # Rounded before it divides, so that its own rounding adds no error.
        scales = (groups.abs().amax(-1, keepdim=True) / 127).bfloat16()
        values = (groups / scales).nan_to_num(0, 0, 0).round().clamp(-127, 127).to(torch.int8)
        tensor = torch.cat([_flat(scales), _flat(values.flatten(-2)[..., :width])])
    return memoryview(_flat(tensor).numpy().data)


def from_bytes(data: bytearray, kind: TensorType, shape: Sequence[int]) -> Tensor:
    import torch

    dtype = getattr(torch, kind.dtype)
    if not data:  # with no template, many tokenizers give the empty prompt no tokens at all
        return torch.empty(shape, dtype=dtype)
    if not kind.int8:
        return torch.frombuffer(data, dtype=dtype).view(shape)
    start = len(data) - math.prod(shape)
    scales = torch.frombuffer(data, dtype=torch.bfloat16, count=start // 2).view(*shape[:-1], -1, 1)
    values = torch.frombuffer(data, dtype=torch.int8, offset=start).view(shape)
    padded = torch.nn.functional.pad(values, (0, -shape[-1] % INT8_GROUP)).to(dtype)
    scaled: Tensor = padded.unflatten(-1, (-1, INT8_GROUP)).mul_(scales)
    return scaled.flatten(-2)[..., : shape[-1]].contiguous()


def is_finite(tensor: Tensor) -> bool:
    if not tensor.numel() or not (tensor.is_floating_point() or tensor.is_complex()):
        return True
    # Much faster than `isfinite`, and a NaN or an infinity shows in an extreme.
    return math.isfinite((tensor.float() if tensor.itemsize == 1 else tensor).abs().max())


def _flat(tensor: Tensor) -> Tensor:
    import torch

    flat = tensor.detach().reshape(-1)
    # `contiguous` would leave a lone value its stride, and a view as bytes refuses that.
    dense = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    return dense.view(torch.uint8)
