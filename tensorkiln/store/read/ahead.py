"""Tensors from a bucket, asked for before they are read, with neighbours in one request."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from threading import Lock
from typing import NamedTuple

from tensorkiln.storage.interface import Bytes, File

# A request takes about as long as a megabyte does, and costs more.
_WIDEST_GAP, _LARGEST_REQUEST = 256 << 10, 8 << 20


class Span(NamedTuple):
    file: str
    offset: int
    size: int


class Ahead:
    """Each span is given out as often as it was asked for, and then forgotten."""

    def __init__(self, open: Callable[[str], File], pool: Executor) -> None:
        self._open, self._pool, self._lock = open, pool, Lock()
        self._asked: dict[Span, tuple[Future[Bytes], int]] = {}
        self._uses = Counter[Span]()

    def __contains__(self, span: Span) -> bool:
        return span in self._asked

    def ask(self, spans: Iterable[Span]) -> None:
        """Those that come first are fetched first."""
        with self._lock:
            turns: dict[Span, int] = {}
            for span in spans:
                self._uses[span] += 1
                if span not in self._asked:
                    turns.setdefault(span, len(turns))
            for group in sorted(
                joined(turns), key=lambda group: min(map(turns.__getitem__, group))
            ):
                start, end = group[0].offset, max(span.offset + span.size for span in group)
                future = self._pool.submit(self._open(group[0].file).part, start, end - start)
                self._asked |= dict.fromkeys(group, (future, start))

    def take(self, span: Span) -> memoryview | None:
        """Short where the file ends, and None if it was not asked for."""
        with self._lock:
            if not (found := self._asked.get(span)):
                return None
            self._uses[span] -= 1
            if not self._uses[span]:
                del self._asked[span], self._uses[span]
        start = span.offset - found[1]
        return memoryview(found[0].result())[start : start + span.size]


def joined(spans: Iterable[Span]) -> Iterator[list[Span]]:
    group: list[Span] = []
    for span in sorted(spans):
        if group and not (
            span.file == group[0].file
            and span.offset - group[-1].offset - group[-1].size <= _WIDEST_GAP
            and span.offset + span.size - group[0].offset <= _LARGEST_REQUEST
        ):
            yield group
            group = []
        group.append(span)
    if group:
        yield group
