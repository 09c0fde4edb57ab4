"""An epoch's order. It does not depend on the ranks, so a run can go on with any number of them.

The order is a list of items in batches of one bucket. Ranks take the batches in turn, so what all
of them have consumed is always a start of that list, and a count says where they are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


class Order(NamedTuple):
    items: Integers
    bounds: Integers
    """Batch n is `items[bounds[n] : bounds[n + 1]]`."""


def batched(
    items: Integers, buckets: Integers, size: int, seed: Sequence[int] | None, *, drop_last: bool
) -> Order:
    """`buckets` has one for every item of the epoch. With no seed, nothing is shuffled."""
    # The one generator whose stream NumPy promises never to change.
    random = None if seed is None else np.random.RandomState(seed)
    items = random.permutation(items) if random else items
    own = buckets[items]
    items = items[np.argsort(own.astype(np.min_scalar_type(own.max(initial=0))), kind="stable")]
    ends = np.cumsum(np.bincount(own))
    firsts = zip([0, *ends[:-1]], ends, strict=False)
    starts = np.concatenate([items[:0], *(np.arange(first, end, size) for first, end in firsts)])
    counts = np.diff(starts, append=len(items))
    turns = random.permutation(len(starts)) if random else np.arange(len(starts))
    turns = turns[counts[turns] == size] if drop_last else turns
    bounds = np.append(0, np.cumsum(counts[turns]))
    places = np.repeat(starts[turns] - bounds[:-1], counts[turns]) + np.arange(bounds[-1])
    return Order(items[places], bounds)


def for_ranks(order: Order, done: int, ranks: int, *, drop_last: bool) -> Integers:
    """The bounds of the batches after `done` items, in a number that the ranks can share.

    The last batches are halved to that end. Where too few items are left even so, the last bounds
    are equal, and stand for empty batches.
    """
    bounds = np.append(done, order.bounds[order.bounds > done])
    if drop_last:
        return bounds[: len(bounds) - (len(bounds) - 1) % ranks]
    for _ in range(-(len(bounds) - 1) % ranks):
        counts = np.diff(bounds)
        if counts.max() == 1 or not counts[-1]:
            bounds = np.append(bounds, bounds[-1])
            continue
        # The largest of the last few, or else the last that can be halved.
        first = min(max(0, len(counts) - 2 * ranks), int(np.flatnonzero(counts > 1)[-1]))
        at = len(counts) - 1 - int(counts[first:][::-1].argmax())
        bounds = np.insert(bounds, at + 1, bounds[at] + counts[at] // 2)
    return bounds


def mixed(values: NDArray[np.uint64], salt: NDArray[np.uint64] | int) -> NDArray[np.uint64]:
    """A random number for each value, by SplitMix64's last steps."""
    bits = values + np.asarray(salt, np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))
