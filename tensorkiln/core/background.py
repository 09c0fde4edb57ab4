"""A thread or a child process that lasts as long as a `with` block."""

import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any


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
