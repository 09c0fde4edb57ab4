"""What a mixer has to know of the pack that is being computed, on the model's device.

All of it is worked out on the CPU, once for all layers, so nothing is read back from a GPU.
"""

from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor, nn

from tensorkiln.compute.devices import to_device
from tensorkiln.text.forward.batching import Pack, blocks

CHUNK_TOKENS = 64
_CPU_BLOCK_ROWS = 64
_GPU_BLOCK_ROWS = 512


@dataclass
class Prefix:
    """Tokens that many packs begin with, and what each mixer needs of them."""

    ids: list[int]
    kept: dict[tuple[nn.Module | None, str], Tensor] = field(default_factory=dict)
    states: Tensor | None = None
    """None while the prefix itself is being computed."""


class RowBlock(NamedTuple):
    """Neighbouring rows see few others, so mixing by blocks costs no square of the pack's size."""

    rows: slice
    """Among the new rows."""
    seen: Tensor
    """Their ancestors, and then they themselves."""
    sees: Tensor
    """`[rows, seen]`"""


class Sequences(NamedTuple):
    """The pack as whole sequences, end to end, which is how a GPU's kernels take it."""

    rows: Tensor
    starts: Tensor
    chunks: Tensor
    """For each `CHUNK_TOKENS` of a sequence: that sequence's number, and the chunk's in it."""
    new_starts: Tensor
    """Where each sequence's new rows, which end it, start among all new rows."""
    new_places: Tensor
    """Where each new row first comes in `rows`."""


class Context:
    def __init__(self, pack: Pack, prefix: Prefix | None, device: torch.device) -> None:
        self.pack, self._prefix, self._device = pack, prefix, device
        self.computes_prefix = prefix is not None and not pack.known
        self.longest = max(map(len, pack.paths.values()))
        self.positions = to_device(pack.positions, device)
        self._after_forks: dict[int, tuple[Tensor, ...]] = {}
        self.masks: dict[int | None, list[Tensor]] = {}
        self.directions: dict[nn.Module, bool] = {}
        """For each mixer that has run: whether it is causal."""

    def with_prefix(self, mixer: nn.Module | None, name: str, new: Tensor) -> Tensor:
        """`[..., new rows, width]` -> `[..., all rows, width]`"""
        if self._prefix and self.pack.known:
            return torch.cat([self._prefix.kept[mixer, name], new], dim=-2)
        if self._prefix:
            self._prefix.kept[mixer, name] = new
        return new

    @cached_property
    def blocks(self) -> list[RowBlock]:
        size = _CPU_BLOCK_ROWS if self._device.type == "cpu" else _GPU_BLOCK_ROWS
        return [
            RowBlock(slice(size * number, size * (number + 1)), *map(self._moved, block))
            for number, block in enumerate(blocks(self.pack, size))
        ]

    @cached_property
    def runs(self) -> list[tuple[int, int]]:
        """Of a pack that shares no rows: how many neighbouring sequences have which length."""
        lengths = map(len, self.pack.paths.values())
        return [(len(list(run)), length) for length, run in groupby(lengths)]

    @cached_property
    def sequences(self) -> Sequences:
        paths = list({path[-1]: path for path in self.pack.paths.values()}.values())
        rows = np.concatenate(paths)
        starts = np.cumsum([0, *map(len, paths)], dtype=np.int32)
        new_starts = np.array([0, *(path[-1] + 1 - self.pack.known for path in paths)], np.int32)
        new_places = np.unique(rows, return_index=True)[1][self.pack.known :]
        counts = (-(-len(path) // CHUNK_TOKENS) for path in paths)
        chunks = [(number, one) for number, count in enumerate(counts) for one in range(count)]
        return Sequences(
            self._moved(rows),
            self._moved(starts),
            self._moved(np.array(chunks, np.int32)),
            self._moved(new_starts),
            self._moved(new_places),
        )

    def after_forks(self, count: int) -> tuple[Tensor, ...]:
        """The new rows whose last `count` ancestors, themselves first, are not the new rows before
        them; those ancestors; and which of them exist."""
        if count not in self._after_forks:
            ancestors = np.empty((len(self.pack.ends), count), np.int64)
            for path in self.pack.paths.values():
                padded = np.concatenate([np.full(count - 1, -1), path])
                ancestors[path] = sliding_window_view(padded, count)[:, ::-1]
            ancestors = ancestors[self.pack.known :]
            first, last = ancestors[:, -1], ancestors[:, 0]
            rows = np.flatnonzero((last - first != count - 1) | (first < self.pack.known))
            found = rows, ancestors[rows].clip(min=0), ancestors[rows, :, None] >= 0
            self._after_forks[count] = tuple(map(self._moved, found))
        return self._after_forks[count]

    @cached_property
    def ends(self) -> Tensor:
        return self._moved(self.pack.ends)

    def _moved(self, values: object) -> Tensor:
        return to_device(values, self._device)


CURRENT: ContextVar[Context] = ContextVar("context")
"""Each lane has its own."""
