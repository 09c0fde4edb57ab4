"""Results that a GPU is still working on, so that more work can be queued behind them."""

from collections.abc import Callable, Sequence
from threading import Lock
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def when_ready(device: torch.device, finish: Callable[[], list[T]]) -> Sequence[T]:
    """What `finish` gives once the work queued so far is done. On a GPU, the first use waits.

    There `finish` runs once, in the thread of that use, and must queue nothing on the GPU.
    """
    return _Queued(device, finish) if device.type == "cuda" else finish()


class _Queued(Sequence[T]):
    def __init__(self, device: torch.device, finish: Callable[[], list[T]]) -> None:
        self._device, self._lock = device, Lock()
        self._results: list[T] | Callable[[], list[T]] = finish
        with torch.cuda.device(device):
            self._event = torch.cuda.Event(blocking=True)  # its waiter sleeps, and does not spin
            self._event.record()

    def __len__(self) -> int:
        return len(self._wait())

    def __getitem__(self, index: Any) -> Any:
        return self._wait()[index]

    def _wait(self) -> list[T]:
        with self._lock:
            if callable(self._results):
                with torch.cuda.device(self._device):  # a new thread starts on GPU 0
                    self._event.synchronize()
                self._results = self._results()
            return self._results
