"""Tensors of different lengths as one batch."""

import torch
from torch import Tensor

from tensorkiln.store.format.rows import TensorType


def padded(
    tensors: list[Tensor], kind: TensorType, ids: list[str], pad_to: int | None
) -> tuple[Tensor, Tensor]:
    """With zeros at the end of the first axis, and the mask of what is real."""
    if len(kind.shape) < 2 and not any(isinstance(size, str) for size in kind.shape):
        return torch.stack(tensors), torch.ones(len(tensors), dtype=torch.bool)  # nothing to pad
    lengths = [len(tensor) for tensor in tensors]
    longest = max(lengths)
    if pad_to is not None and longest > pad_to:
        raise ValueError(
            f"{ids[lengths.index(longest)]!r} has {longest} tokens, and pad_to is {pad_to}. "
            "Raise pad_to, or make the cache with a lower --max-length."
        )
    batch = tensors[0].new_zeros(len(tensors), pad_to or longest, *tensors[0].shape[1:])
    for id, row, tensor in zip(ids, batch, tensors, strict=True):
        if tensor.shape[1:] != row.shape[1:]:
            raise ValueError(
                f"{id!r} has the shape {list(tensor.shape)} and {ids[0]!r} has "
                f"{list(tensors[0].shape)}, and only the first axis is padded."
            )
        row[: len(tensor)] = tensor
    return batch, torch.arange(batch.shape[1]) < torch.tensor(lengths)[:, None]
