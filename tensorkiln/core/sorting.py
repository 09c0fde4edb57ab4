"""Sorting more items than fit in memory."""

import heapq
import os
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterator
from typing import IO, Any, Generic, TypeVar

from tensorkiln.core.errors import KilnError

Item = TypeVar("Item")

RUN_BYTES = 48 << 20
_BATCH_BYTES = 64 << 10
_BYTES_AN_ITEM = 500


class Sorter(Generic[Item]):
    """Add items, then iterate any number of times. Equal ones keep their order.

    Sorted runs go to a temporary file that has no name, so a kill leaves nothing.
    """

    def __init__(self, key: Callable[[Item], Any]) -> None:
        self._key = key
        self._held: list[tuple[Item, int]] = []
        self._count = self._bytes = 0
        self._file: IO[bytes] | None = None
        self._runs: list[tuple[int, int]] = []

    def add(self, item: Item, text_bytes: int = 0) -> None:
        self._held.append((item, text_bytes + _BYTES_AN_ITEM))
        self._count += 1
        self._bytes += text_bytes + _BYTES_AN_ITEM
        if self._bytes >= RUN_BYTES:
            self._spill()

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Item]:
        if not self._runs:
            return iter(sorted((item for item, _ in self._held), key=self._key))
        self._spill()
        return heapq.merge(*(self._run(*run) for run in self._runs), key=self._key)

    def _spill(self) -> None:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            start, batch, room = self._file.tell(), [], _BATCH_BYTES
            self._held.sort(key=lambda pair: self._key(pair[0]))
            for left, (item, size) in enumerate(self._held, 1 - len(self._held)):
                batch.append(item)
                if (room := room - size) <= 0 or not left:
                    data = pickle.dumps(batch, pickle.HIGHEST_PROTOCOL)
                    self._file.writelines([len(data).to_bytes(8), data])
                    batch, room = [], _BATCH_BYTES
            self._file.flush()
        except OSError as error:
            raise KilnError(
                f"Rows could not be sorted in {tempfile.gettempdir()}: {error.strerror}. Set "
                "TMPDIR to a folder with more room, and run again."
            ) from error
        self._runs.append((start, self._file.tell()))
        self._held, self._bytes = [], 0

    def _run(self, start: int, end: int) -> Iterator[Item]:
        assert self._file
        while start < end:
            size = int.from_bytes(os.pread(self._file.fileno(), 8, start))
            yield from pickle.loads(os.pread(self._file.fileno(), size, start + 8))
            start += 8 + size
