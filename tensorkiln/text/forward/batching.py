"""Arranging token sequences into batches. No model and no torch.

A token that the attention mask hides is written as `~id`, and so is negative.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Ids = Sequence[int]
Numbers = NDArray[np.int64]
_MAX_PADDING_SHARE = 0.05


@dataclass(frozen=True)
class Padded:
    tokens: Numbers
    """`[sequences, length]`"""
    paths: dict[int, Numbers]
    """Sequence number -> the places of its tokens in the flattened `tokens`."""


@dataclass(frozen=True)
class Pack:
    """One row for each distinct prefix, depth first, with no padding.

    The first `known` rows are those of a prefix that has been computed before.
    """

    tokens: Numbers
    """Of the rows after those."""
    paths: dict[int, Numbers]
    """Sequence number -> its rows."""
    positions: Numbers
    """Of each row, in its sequences."""
    ends: Numbers
    """Each row's last descendant. Its descendants are the stretch up to there."""
    known: int


Batch = TypeVar("Batch", Padded, Pack)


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


def packs(
    sequences: dict[int, list[int]],
    budget: int,
    *,
    causal: bool = True,
    known: int = 0,
    cost: Callable[[int], int] = lambda _: 0,
    growth: int = 1,
) -> Iterator[Pack]:
    """Where a model looks both ways, no row is shared, and sequences of a length lie together.

    Neither the new rows of a pack nor the `cost` of its sequences' lengths exceed the budget.
    For a sequence that shares many rows, it grows to `growth` times their number, or its own size.
    """
    tokens: list[int] = []
    paths: dict[int, Numbers] = {}
    last, path, spent = list[int](), np.arange(known), 0
    for number in sorted(sequences, key=lambda n: sequences[n] if causal else [len(sequences[n])]):
        ids = sequences[number]
        shared = max(known, shared_length(last, ids)) if causal else 0
        room = max(budget, growth * min(shared - known, budget))
        if paths and max(len(tokens) + len(ids) - shared, spent + cost(len(ids))) > room:
            yield _pack(tokens, paths, known)
            tokens, paths, shared, spent = [], {}, known, 0
        new = known + len(tokens) + np.arange(len(ids) - shared)
        path = paths[number] = np.concatenate([path[:shared], new])
        tokens += ids[shared:]
        last, spent = ids, spent + cost(len(ids))
    if paths:
        yield _pack(tokens, paths, known)


def _pack(tokens: list[int], paths: dict[int, Numbers], known: int) -> Pack:
    positions, ends = np.empty((2, known + len(tokens)), np.int64)
    for path in paths.values():
        positions[path] = np.arange(len(path))
        ends[path] = path[-1]
    return Pack(np.array(tokens), paths, positions, ends, known)


def blocks(pack: Pack, size: int) -> Iterator[tuple[Numbers, NDArray[np.bool_]]]:
    """For each `size` new rows: their ancestors and then themselves, and which sees which."""
    for start in range(pack.known, len(pack.ends), size):
        own = np.arange(start, min(start + size, len(pack.ends)))[:, None]
        seen = np.flatnonzero(pack.ends[: start + size] >= start)
        yield seen, (seen <= own) & (own <= pack.ends[seen])


def padded_batches(sequences: dict[int, list[int]], budget: int) -> Iterator[Padded]:
    """Sorted by length, and padded on the right."""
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


def _padded(sequences: dict[int, list[int]], group: list[int]) -> Padded:
    lengths = np.array([len(sequences[number]) for number in group])
    real = np.arange(lengths[0]) < lengths[:, None]
    tokens = np.full(real.shape, ~0, np.int64)
    tokens[real] = np.concatenate([sequences[number] for number in group])
    paths = {n: row * lengths[0] + np.arange(lengths[row]) for row, n in enumerate(group)}
    return Padded(tokens, paths)
