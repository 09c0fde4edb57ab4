"""Work in a thread or a child process."""

import signal
import subprocess
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
_unclaimed: dict[Hashable, Future[Any]] = {}


def result_within(seconds: float, key: Hashable, work: Callable[..., T], *given: Any) -> T | None:
    """None if it takes longer. It goes on then, and the next call with this key waits for it."""
    mine: Future[T] = Future()

    def run() -> None:
        try:
            mine.set_result(work(*given))
        except Exception as error:
            mine.set_exception(error)

    if (future := _unclaimed.setdefault(key, mine)) is mine:
        threading.Thread(target=run, daemon=True).start()  # a pool's thread would delay an exit
    if not wait([future], seconds).done:
        return None
    _unclaimed.pop(key, None)
    result: T = future.result()
    return result


@contextmanager
def in_thread(work: Callable[[threading.Event], None]) -> Iterator[None]:
    """`work` gets an event that is set when the block ends, and is then waited for."""
    ended = threading.Event()
    thread = threading.Thread(target=work, args=[ended], daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


@contextmanager
def child_process(
    command: list[str],
    output: Path,
    *,
    stop_signal: signal.Signals,
    stop_seconds: float,
    **options: Any,
) -> Iterator[subprocess.Popen[bytes]]:
    """At the end it is asked to stop, and killed if it does not. `options` go to `Popen`."""
    with output.open("wb") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, **options)
    try:
        yield process
    finally:
        process.send_signal(stop_signal)
        try:
            process.wait(stop_seconds)
        except subprocess.TimeoutExpired:
            process.kill()
