"""Rows of a plan, decoded in threads a bounded way ahead of the model."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from threading import Event
from typing import Generic, TypeVar

from tensorkiln.compute.lanes import stop_if_abandoned
from tensorkiln.core.errors import KilnError
from tensorkiln.core.files.members import Readable
from tensorkiln.core.fingerprint import Digests
from tensorkiln.core.ranks import local_world_size, usable_cores
from tensorkiln.media.errors import UnreadableError
from tensorkiln.sources.media.location import file_of, holding_content, is_archived, shown
from tensorkiln.store.format.rows import Row
from tensorkiln.store.pipeline import BadInput

Decoded = TypeVar("Decoded")
Reader = Callable[[Readable, Sequence[Row], Event | None], Sequence[Decoded]]
"""A file and its rows -> the model's input for each."""

_MAX_THREADS = 16
_POLL_SECONDS = 0.2


def decode(
    rows: Sequence[Row], read: Reader[Decoded], stop: Event | None = None
) -> Sequence[Decoded] | BadInput:
    """The rows of one file, such as a picture's mirrored copy and other sizes, share a decoding."""
    try:
        with holding_content(rows[0].source, rows[0].key, Digests()) as file:
            return read(file, rows, stop)
    except UnreadableError as error:
        return BadInput(f"{error} ({shown(rows[0].source)})")


def decode_again(row: Row, read: Reader[Decoded]) -> Decoded:
    """For a check."""
    if isinstance(decoded := decode([row], read), BadInput):
        raise KilnError(f"{row.id}: {decoded.reason}. Run again.")
    return decoded[0]


class Decoding(Generic[Decoded]):
    """Begins at once, and keeps ahead by a file for each thread, or by so many tokens if more.

    Files are taken in the order of `rank`, and an archive's members as they lie.
    """

    def __init__(
        self,
        rows: Sequence[Row],
        read: Reader[Decoded],
        tokens_ahead: int,
        rank: Callable[[Row], list[int]],
    ) -> None:
        self.rows, self._read, self._tokens_ahead = rows, read, tokens_ahead
        self._threads = min(_MAX_THREADS, max(1, usable_cores() // local_world_size()))
        self._stop, self._pool = Event(), ThreadPoolExecutor(self._threads)
        files: dict[tuple[str, str], list[Row]] = {}
        for row in sorted(rows, key=lambda r: ([] if is_archived(r.source) else rank(r), r.source)):
            files.setdefault(file_of(row), []).append(row)
        self._left = deque(files.values())
        self._queue: deque[tuple[list[Row], Future[Sequence[Decoded] | BadInput]]] = deque()
        self._queued_tokens = 0
        self._fill()

    def __iter__(self) -> Iterator[tuple[Row, Decoded | BadInput]]:
        while self._queue:
            rows, future = self._queue.popleft()
            self._queued_tokens -= sum(row.length for row in rows)
            while not wait([future], _POLL_SECONDS).done:  # a long video takes minutes
                stop_if_abandoned()
            found = future.result()
            for number, row in enumerate(rows):
                yield row, found if isinstance(found, BadInput) else found[number]
            self._fill()

    def close(self) -> None:
        self._stop.set()
        # No waiting: a thread may need room that the next shard holds until it is closed too.
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _fill(self) -> None:
        while self._left and (
            len(self._queue) <= self._threads or self._queued_tokens <= self._tokens_ahead
        ):
            rows = self._left.popleft()
            self._queue.append((rows, self._pool.submit(decode, rows, self._read, self._stop)))
            self._queued_tokens += sum(row.length for row in rows)
