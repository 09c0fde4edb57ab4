"""Rows of a plan -> pictures, decoded in threads a bounded way ahead of the model."""

from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from threading import Event

from tensorkiln.compute.lanes import stop_if_abandoned
from tensorkiln.core.fingerprint import Digests
from tensorkiln.core.ranks import local_world_size, usable_cores
from tensorkiln.store.rows import Refusal, Row
from tensorkiln.vision.media import Media, holding_content
from tensorkiln.vision.patches import Picture, to_patches
from tensorkiln.vision.preprocessing import Preprocessing, UnreadableError

Decoded = list[Picture] | Refusal

_MAX_THREADS = 16
_POLL_SECONDS = 0.2


def media_of(row: Row) -> Media:
    return Media.model_validate_json(row.info or "")


def decode(row: Row, preprocessing: Preprocessing, stop: Event | None = None) -> Decoded:
    path, media = Path(row.source), media_of(row)
    try:
        with holding_content(path, row.key, Digests()):
            frames = media.decode(path, preprocessing, stop)
    except UnreadableError as error:
        return Refusal(f"{error} ({path})")
    steps, grid = to_patches(frames, preprocessing), (1, *media.grid_thw[1:])
    return [Picture(row.key, step, patches, grid) for step, patches in enumerate(steps)]


def decoded_ahead(
    rows: Sequence[Row], preprocessing: Preprocessing, patches_ahead: int
) -> Generator[tuple[Row, Decoded]]:
    """In order. Ahead by a file for each thread, or by so many patches where that is more."""
    threads = min(_MAX_THREADS, max(1, usable_cores() // local_world_size()))
    queue: deque[tuple[Row, Future[Decoded]]] = deque()
    queued_tokens, tokens_ahead = 0, patches_ahead // preprocessing.merge_size**2
    stop, pool = Event(), ThreadPoolExecutor(threads)

    def oldest() -> tuple[Row, Decoded]:
        row, future = queue.popleft()
        while not wait([future], _POLL_SECONDS).done:  # a long video takes minutes
            stop_if_abandoned()
        return row, future.result()

    try:
        for row in rows:
            queue.append((row, pool.submit(decode, row, preprocessing, stop)))
            queued_tokens += row.length
            while len(queue) > threads and queued_tokens > tokens_ahead:
                queued_tokens -= queue[0][0].length
                yield oldest()
        while queue:
            yield oldest()
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
