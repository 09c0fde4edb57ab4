"""`LengthSampler`: batches of ids for a trainer, chosen from the catalogue alone."""

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import torch.distributed as dist
from numpy.typing import NDArray
from torch.utils.data import Sampler

from tensorkiln.store.read.cache import Cache


class LengthSampler(Sampler[list[str]]):
    """Seeded batches of ids that have similar lengths and lie in few shards.

    An epoch shuffles the shards, takes `window` rows at a time, sorts them by length, and deals
    them out as steps in a random order. Every rank gets the same number of batches, and at each
    step all have similar lengths. `ids` defaults to all but the empty prompt's; `rank` and
    `world_size` default to the process group's.
    """

    def __init__(
        self,
        cache: Cache,
        batch_size: int,
        *,
        ids: Iterable[str | int] | None = None,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        window: int = 16_384,
        drop_last: bool = False,
    ) -> None:
        rank, world_size = place_among_ranks(batch_size, rank, world_size)
        self._cache = cache
        if ids is None:
            self._rows = np.arange(int("" in cache), len(cache))  # "" sorts first
        else:
            self._rows = _positions(cache, [str(id) for id in ids])
        self._seed, self._rank, self._world_size = seed, rank, world_size
        self._step_rows, self._drop_last = batch_size * world_size, drop_last
        self._window = max(window // self._step_rows, 1) * self._step_rows
        self._epoch = self._start = 0

    def set_epoch(self, epoch: int, start: int = 0) -> None:
        """Choose the order. `start` skips that many batches, to resume within an epoch."""
        self._epoch, self._start = epoch, start

    def __len__(self) -> int:
        whole, rest = divmod(len(self._rows), self._step_rows)
        return max(whole + bool(rest and not self._drop_last) - self._start, 0)

    def __iter__(self) -> Iterator[list[str]]:
        ids = self._cache._columns["id"].chunk(0)
        for step in self._steps()[self._start :]:
            # Only a last step with fewer rows than ranks repeats any.
            rows = np.resize(step, max(len(step), self._world_size))
            yield [ids[row].as_py() for row in rows[self._rank :: self._world_size].tolist()]

    def _steps(self) -> list[NDArray[np.int64]]:
        # The one generator whose stream NumPy promises never to change.
        random = np.random.RandomState([self._seed % 2**32, self._epoch])
        rows, lengths = random.permutation(self._rows), self._cache.lengths
        shards = np.unique(self._cache._numbers("unit"), return_inverse=True)[1]
        turns = random.permutation(int(shards.max(initial=0)) + 1)
        rows = rows[np.argsort(turns[shards[rows]], kind="stable")]
        if self._drop_last:
            rows = rows[: len(rows) - len(rows) % self._step_rows]
        steps = []
        for start in range(0, len(rows), self._window):
            near = rows[start : start + self._window]
            near = near[np.argsort(lengths[near], kind="stable")]
            firsts = random.permutation(np.arange(0, len(near), self._step_rows))
            steps += [near[first : first + self._step_rows] for first in firsts]
        return steps


def place_among_ranks(batch_size: int, rank: int | None, world_size: int | None) -> tuple[int, int]:
    """The rank and the world size, by default the process group's."""
    grouped = dist.is_available() and dist.is_initialized()
    if world_size is None:
        world_size = dist.get_world_size() if grouped else 1
    if rank is None:
        rank = dist.get_rank() if grouped else 0 if world_size == 1 else -1
    if batch_size < 1 or not 0 <= rank < world_size:
        raise ValueError("Give a batch_size of 1 or more, and a rank from 0 to world_size - 1.")
    return rank, world_size


def _positions(cache: Cache, ids: list[str]) -> NDArray[np.int64]:
    import pyarrow.compute as pc

    found = pc.index_in(pa.array(ids, pa.large_string()), cache._columns["id"]).to_pylist()
    if None in found:
        raise KeyError(ids[found.index(None)])
    return np.unique(np.array(found, np.int64))
