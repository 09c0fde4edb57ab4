"""Several forward passes at once on a CPU, each on its own cores.

One pass spread over all cores waits for the slowest of them after each of its thousands of
operations. Passes side by side never wait for each other.
"""

import ctypes
import platform
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from itertools import islice
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

# glibc's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD (at its largest).
_MALLOC_OPTIONS = {-1: 512 << 20, -2: 64 << 20, -3: 32 << 20}

_lane = threading.local()
_libraries = cache(ThreadpoolController)


def lane_count(device: torch.device) -> int:
    return torch.get_num_threads() if device.type == "cpu" else 1


def in_lanes(
    work: Callable[[Item], Result], items: Sequence[Item], device: torch.device
) -> Iterator[Result]:
    """Like `map`. Close it when leaving early: that stops the lanes and returns their cores."""
    if device.type != "cpu" or not items:
        yield from map(work, items)
        return
    _keep_freed_memory()
    threads, abandoned = torch.get_num_threads(), threading.Event()
    lanes = min(threads, len(items))

    def enter() -> None:
        _lane.abandoned = abandoned
        torch.get_num_threads()  # a thread's first use of torch resets its count
        torch.set_num_threads(threads // lanes)

    with _libraries().limit(limits=1, user_api="blas"):
        pool = ThreadPoolExecutor(lanes, initializer=enter)
        try:
            yield from pool.map(work, items)
        finally:
            abandoned.set()
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(threads)


def drain_in_lanes(
    work: Callable[[Item], None], items: Generator[Item], lanes: int, device: torch.device
) -> None:
    """For items that are made on the way: each lane takes the next as it becomes free."""
    taking = threading.Lock()

    def take() -> list[Item]:
        with taking:
            return list(islice(items, 1))

    def run(_: int) -> None:
        try:
            while taken := take():
                work(taken.pop())
        finally:
            with taking:  # after a failure, the other lanes end too
                items.close()

    list(in_lanes(run, range(lanes), device))


@contextmanager
def one_core() -> Iterator[None]:
    """As in a lane."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with _libraries().limit(limits=1, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(threads)


def stop_if_abandoned() -> None:
    """Long work calls this now and then, so that Ctrl-C does not wait for its end."""
    if hasattr(_lane, "abandoned") and _lane.abandoned.is_set():
        raise CancelledError


@cache
def _keep_freed_memory() -> None:
    """By default each layer's tensors go back to the kernel, and are faulted in again."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)
