"""Reading from a bucket, where tensors are asked for ahead and may be kept on a local disk."""

import copy
from collections.abc import Iterable
from concurrent.futures import Executor
from typing import Self

from tensorkiln.store.format.folder import Folder
from tensorkiln.store.format.rows import Row, checksum
from tensorkiln.store.read.ahead import Ahead, Span
from tensorkiln.store.read.bare import Found
from tensorkiln.store.read.shards import ShardReader


class BucketReader(ShardReader):
    _advice = f"{ShardReader._advice} If gc has taken this version, tag the next one that you read."

    def __init__(self, folder: Folder, *, verify: bool) -> None:
        # A local copy is shared with readers that verify.
        super().__init__(folder, verify=verify or folder.copies is not None)
        self._copies = folder.copies
        self._ahead: Ahead | None = None

    def with_ahead(self, pool: Executor) -> Self:
        """A reader of the same files that can be `ask`ed."""
        reader = copy.copy(self)
        reader._ahead = Ahead(self._open, pool)
        return reader

    def ask(self, wanted: Iterable[tuple[Found, int]]) -> None:
        """Start to fetch these tensors, each given as a row and its number in that row."""
        spans = []
        for (row, kinds), number in wanted:
            kind, (offset, expected) = kinds[number], row.places[number]
            span = Span(row.file, offset, kind.stored_bytes(kind.shape_of(row)))
            if not (self._copies and self._copies.has(_key(expected, span.size))):
                spans.append(span)
        if self._ahead:
            self._ahead.ask(spans)

    def _fill(self, buffer: memoryview, row: Row, number: int) -> None:
        offset, expected = row.places[number]
        copies, key = self._copies if row.key else None, _key(expected, len(buffer))
        asked = self._ahead and Span(row.file, offset, len(buffer)) in self._ahead
        kept = copies.get(key) if copies and not asked else None
        if kept is not None and checksum(kept) == expected:
            buffer[:] = kept
            return
        super()._fill(buffer, row, number)
        if copies:
            copies.put(key, buffer)

    def _load(self, file: str, offset: int, buffer: memoryview) -> int:
        fetched = self._ahead.take(Span(file, offset, len(buffer))) if self._ahead else None
        if fetched is None:
            return super()._load(file, offset, buffer)
        buffer[: len(fetched)] = fetched
        return len(fetched)


def _key(expected: int, size: int) -> str:
    """By content, so that versions and caches share a copy."""
    return f"{expected} {size}"
