"""Memory for batches. Faulting new pages in takes as long as reading into them."""

import math
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray

_SMALLEST_KEPT = 1 << 20
_spare = deque[NDArray[np.uint8]](maxlen=8)


def empty(shape: Sequence[int], dtype: str) -> torch.Tensor:
    """A large tensor's memory is used again, once nothing refers to it or to a view of it."""
    kind: torch.dtype = getattr(torch, dtype)
    if (size := math.prod(shape) * kind.itemsize) < _SMALLEST_KEPT:
        return torch.empty(shape, dtype=kind, device="cpu")
    block = _take(size)
    lent = block[:size]  # the tensor's storage holds this object for as long as it lives
    weakref.finalize(lent, _spare.append, block)
    return torch.from_numpy(lent).view(kind).view(*shape)


def _take(size: int) -> NDArray[np.uint8]:
    """It takes no lock, since a block may come back in any thread, and at any allocation."""
    with suppress(IndexError):
        for _ in range(len(_spare)):
            block = _spare.pop()
            if size <= len(block) <= 2 * size:
                return block
            _spare.appendleft(block)
    return np.empty(size, np.uint8)  # numpy asks for huge pages
