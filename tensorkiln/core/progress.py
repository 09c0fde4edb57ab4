"""Progress and warnings: a bar on a terminal, otherwise a log line now and then."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

from tensorkiln.core.ranks import rank
from tensorkiln.core.threads import in_order
from tensorkiln.core.wording import counted

log = logging.getLogger("tensorkiln")

Advance = Callable[[int], None]
Item = TypeVar("Item")
Result = TypeVar("Result")
_SECONDS_BETWEEN_LINES = 10
_THREADS, _FILES_AT_ONCE = 8, 256
_STEPS = {"rows": 10_000, "shards": 20}


@contextmanager
def forwarding_log(emit: Callable[[int, str], object]) -> Iterator[None]:
    """Hand the level and text of each of our log lines to `emit`."""

    class Forwarder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            emit(record.levelno, record.getMessage())

    handler = Forwarder()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(handler)


@contextmanager
def each_line_once() -> Iterator[None]:
    """For work that reads the same sources several times."""
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in said
        said.add(record.getMessage())
        return new

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


@contextmanager
def progress(title: str, total: int, unit: str) -> Iterator[Advance]:
    """Yield a function that counts finished work towards `total`. A first 0 starts the clock."""
    started = last_line = time.monotonic()
    done = 0

    def summary() -> str:
        rate = done / max(time.monotonic() - started, 1e-9)
        count = f"{done:,} of {counted(total, unit)}"
        if not 0 < done < total:
            return count
        left = timedelta(seconds=round((total - done) / rate))
        return f"{count}, {rate:,.{1 if rate > 1 else 3}f}/s, {left} left"

    def add(count: int) -> None:
        nonlocal done, started
        done += count
        if not done:  # loading is over, and would spoil the rate
            started = time.monotonic()

    def log_line(count: int) -> None:
        nonlocal last_line
        add(count)
        if count and time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            log.info("%s: %s", title, summary())

    # Several ranks would draw over each other's bars.
    if not sys.stderr.isatty() or rank():
        yield log_line
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[summary]}", markup=False),
    )
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task(title, total=total, summary=summary())

        def move_bar(count: int) -> None:
            add(count)
            bar.update(task, completed=done, summary=summary())

        yield move_bar


def tracked(title: str, items: Iterable[Item], total: int, unit: str = "rows") -> Iterator[Item]:
    """Progress through quick work on each item, which shows only where there are very many."""
    step = _STEPS[unit]
    if total <= step:
        yield from items
        return
    with progress(title, total, unit) as advance:
        for done, item in enumerate(items, 1):
            yield item
            if not done % step:
                advance(step)


def in_threads(
    work: Callable[[Item], Result], items: Iterable[Item], title: str, total: int
) -> Iterator[Result]:
    """Like `map`, for work on files: on a cluster's file system most of it is waiting."""
    with progress(title, total, "files") as advance:
        for result in in_order(work, items, _THREADS, ahead=_FILES_AT_ONCE):
            advance(1)
            yield result
