"""From a bucket, an epoch's tensors are asked for many steps before they are read."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from threading import Lock
from typing import Self

from tensorkiln.core.s3.client import CONNECTIONS
from tensorkiln.store.read.cache import Cache
from tensorkiln.training.read.assembly import Choice, ask_ahead

Step = tuple[list[str], list[Choice]]

_WINDOW_BYTES, _WINDOW_SAMPLES = 128 << 20, 2048


class Fetcher:
    """It keeps one window of steps ahead. Within a window, neighbours share a request."""

    def __init__(
        self,
        caches: Mapping[str, Cache],
        choose: Callable[[int], Step],
        steps: int,
        batch_size: int,
    ) -> None:
        self._choose, self._steps, self._pool = choose, steps, ThreadPoolExecutor(CONNECTIONS)
        self._remote = {n: one._with_ahead(self._pool) for n, one in caches.items() if one._remote}
        self.caches = {**caches, **self._remote}
        sample = sum(cache._row_bytes() for cache in self._remote.values())
        self._window = max(1, min(_WINDOW_SAMPLES, _WINDOW_BYTES // (sample + 1)) // batch_size)
        self._chosen: dict[int, Step] = {}
        self._next, self._lock = 0, Lock()

    def take(self, step: int) -> Step:
        if not self._remote:
            return self._choose(step)
        with self._lock:
            while self._next < min(self._steps, step + self._window + 1):
                numbers = range(self._next, min(self._steps, self._next + self._window))
                self._chosen |= {number: self._choose(number) for number in numbers}
                ask_ahead(self._remote, [one for n in numbers for one in self._chosen[n][1]])
                self._next = numbers.stop
            return self._chosen.pop(step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
