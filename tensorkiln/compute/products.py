"""Faster linear layers on a CPU, where torch's default library can be far from the best."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


class FastProducts:
    def __init__(self, model: nn.Module) -> None:
        pass

    @contextmanager
    def applied(self) -> Iterator[None]:
        yield
