"""A bound on the pixels that all threads of this process hold at full size."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Condition

from tensorkiln.media.errors import MAX_SOURCE_PIXELS

_LARGE_PIXELS = 16_000_000

_changed = Condition()
_held = 0


@contextmanager
def room_for(pixels: int) -> Iterator[None]:
    """Waits until these pixels and those being decoded are no more than one file may have."""
    global _held
    with _changed:
        _changed.wait_for(lambda: not _held or _held + pixels <= MAX_SOURCE_PIXELS)
        _held += pixels
    try:
        _return_freed_memory(pixels)
        yield
    finally:
        _return_freed_memory(pixels)
        with _changed:
            _held -= pixels
            _changed.notify_all()


def _return_freed_memory(pixels: int) -> None:
    """glibc keeps what a thread has freed for that thread, so large pictures would add up."""
    if pixels > _LARGE_PIXELS and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
