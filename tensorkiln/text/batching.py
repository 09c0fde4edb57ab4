"""Arranging token sequences into forward passes. No model and no torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Ids = Sequence[int]
_MAX_PADDING_SHARE = 0.1


@dataclass(frozen=True)
class Batch:
    """One forward pass. Its sequences come without the prefix that they share."""

    tokens: NDArray[np.int64]
    """`[rows, length]`"""
    picks: dict[int, NDArray[np.int64]]
    """Sequence number -> the places of its tokens in the flattened `tokens`."""
    real: NDArray[np.bool_] | None = None
    """Padded batches: False for padding."""
    depths: NDArray[np.int64] | None = None
    """Trees: each token's position in its own sequences."""
    sees: NDArray[np.bool_] | None = None
    """Trees: `[length, length]`, True for a token itself and its ancestors."""


def shared_length(first: Ids, second: Ids) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


def shared_prefix(sequences: Sequence[list[int]]) -> list[int]:
    """What all begin with, leaving each at least one token."""
    length = shared_length(min(sequences), max(sequences))
    return sequences[0][: min(length, min(map(len, sequences)) - 1)]


def padded_batches(sequences: dict[int, list[int]], budget: int) -> Iterator[Batch]:
    """Longest first, so that a lack of memory shows at once. Padding is on the right."""
    group: list[int] = []
    padding = 0
    for number in sorted(sequences, key=lambda number: -len(sequences[number])):
        if group:
            width = len(sequences[group[0]])
            padding += width - len(sequences[number])
            if (len(group) + 1) * width > budget or padding > _MAX_PADDING_SHARE * budget:
                yield _padded(sequences, group)
                group, padding = [], 0
        group.append(number)
    if group:
        yield _padded(sequences, group)


def _padded(sequences: dict[int, list[int]], group: list[int]) -> Batch:
    lengths = np.array([len(sequences[number]) for number in group])
    real = np.arange(lengths[0]) < lengths[:, None]
    tokens = np.zeros(real.shape, np.int64)
    tokens[real] = np.concatenate([sequences[number] for number in group])
    picks = {n: row * lengths[0] + np.arange(lengths[row]) for row, n in enumerate(group)}
    return Batch(tokens, picks, real=real)


def tree_batches(sequences: dict[int, list[int]], budget: int) -> Iterator[Batch]:
    """The prefix tree of the sorted sequences, each batch one row with no padding."""
    tree, last = _Tree(), list[int]()
    for number in sorted(sequences, key=sequences.__getitem__):
        sequence = sequences[number]
        shared = shared_length(last, sequence)
        if tree.paths and len(tree.tokens) + len(sequence) - shared > budget:
            yield tree.batch()
            tree, shared = _Tree(), 0
        tree.grow(number, sequence, shared)
        last = sequence
    if tree.paths:
        yield tree.batch()


@dataclass
class _Tree:
    tokens: list[int] = field(default_factory=list)
    paths: dict[int, NDArray[np.int64]] = field(default_factory=dict)

    def grow(self, number: int, sequence: list[int], shared: int) -> None:
        """Add a sequence that leaves the last one after `shared` tokens."""
        trunk = next(reversed(self.paths.values()), np.empty(0, np.int64))[:shared]
        branch = len(self.tokens) + np.arange(len(sequence) - shared)
        self.paths[number] = np.concatenate([trunk, branch])
        self.tokens += sequence[shared:]

    def batch(self) -> Batch:
        depths = np.empty(len(self.tokens), np.int64)
        last_descendant = np.empty(len(self.tokens), np.int64)
        for path in self.paths.values():
            depths[path] = np.arange(len(path))
            last_descendant[path] = path[-1]
        # Tokens are in depth-first order, so a token's descendants are the stretch after it.
        places = np.arange(len(self.tokens))
        sees = (places <= places[:, None]) & (places[:, None] <= last_descendant)
        return Batch(np.array([self.tokens]), self.paths, depths=depths, sees=sees)
