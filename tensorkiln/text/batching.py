"""Arranging token sequences into forward passes. No model and no torch.

A token that the attention mask hides is written as `~id`, and so is negative.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Ids = Sequence[int]
Numbers = NDArray[np.int64]
_MAX_PADDING_SHARE = 0.05


@dataclass(frozen=True)
class Batch:
    """One forward pass. Its sequences come without the prefix that they share."""

    tokens: Numbers
    """`[rows, length]`"""
    picks: dict[int, Numbers]
    """Sequence number -> the places of its tokens in the flattened `tokens`."""
    depths: Numbers | None = None
    """Trees: each token's position in its own sequences."""
    ends: Numbers | None = None
    """Trees: each token's last descendant. Its descendants are the stretch up to there."""


def shared_length(first: Ids, second: Ids) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


def shared_prefix(sequences: Sequence[list[int]]) -> list[int]:
    """What all begin with, leaving each at least one token."""
    length = shared_length(min(sequences), max(sequences))
    return sequences[0][: min(length, min(map(len, sequences)) - 1)]


def for_lanes(arrange: Callable[[int], Iterator[Batch]], budget: int, lanes: int) -> list[Batch]:
    """Batches that keep all lanes busy until the end: even in size, the largest first."""
    batches = list(arrange(budget))
    if lanes > 1:
        tokens = sum(batch.tokens.size for batch in batches)
        rounds = -(-tokens // (budget * lanes))
        batches = list(arrange(-(-tokens // (rounds * lanes))))
    return sorted(batches, key=lambda batch: -batch.tokens.size)


def padded_batches(
    sequences: dict[int, list[int]], budget: int, row_cost: int = 0
) -> Iterator[Batch]:
    """Sorted by length and padded on the right. A row takes `row_cost` more of the budget."""
    group: list[int] = []
    padding = 0
    for number in sorted(sequences, key=lambda number: -len(sequences[number])):
        if group:
            width = len(sequences[group[0]])
            padding += width - len(sequences[number])
            full = (len(group) + 1) * (width + row_cost) > budget
            if full or padding > _MAX_PADDING_SHARE * budget:
                yield _padded(sequences, group)
                group, padding = [], 0
        group.append(number)
    if group:
        yield _padded(sequences, group)


def _padded(sequences: dict[int, list[int]], group: list[int]) -> Batch:
    lengths = np.array([len(sequences[number]) for number in group])
    real = np.arange(lengths[0]) < lengths[:, None]
    tokens = np.full(real.shape, ~0, np.int64)
    tokens[real] = np.concatenate([sequences[number] for number in group])
    picks = {n: row * lengths[0] + np.arange(lengths[row]) for row, n in enumerate(group)}
    return Batch(tokens, picks)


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


def tree_blocks(ends: Numbers, size: int) -> Iterator[tuple[Numbers, NDArray[np.bool_]]]:
    """For each `size` tokens of a tree: the places that any of them sees, and which sees which."""
    for start in range(0, len(ends), size):
        own = np.arange(start, min(start + size, len(ends)))[:, None]
        seen = np.flatnonzero(ends[: start + size] >= start)
        yield seen, (seen <= own) & (own <= ends[seen])


@dataclass
class _Tree:
    """In depth-first order."""

    tokens: list[int] = field(default_factory=list)
    paths: dict[int, Numbers] = field(default_factory=dict)

    def grow(self, number: int, sequence: list[int], shared: int) -> None:
        """Add a sequence that leaves the last one after `shared` tokens."""
        trunk = next(reversed(self.paths.values()), np.empty(0, np.int64))[:shared]
        branch = len(self.tokens) + np.arange(len(sequence) - shared)
        self.paths[number] = np.concatenate([trunk, branch])
        self.tokens += sequence[shared:]

    def batch(self) -> Batch:
        depths, ends = np.empty((2, len(self.tokens)), np.int64)
        for path in self.paths.values():
            depths[path] = np.arange(len(path))
            ends[path] = path[-1]
        return Batch(np.array([self.tokens]), self.paths, depths, ends)
