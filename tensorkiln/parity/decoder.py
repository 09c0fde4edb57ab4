"""What the checks need from a language model. They run one sequence at a time."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class CacheLayer(NamedTuple):
    tensors: dict[str, Tensor]
    """The cache's own tensors, not copies. `keys` and `values` grow; any others are states."""
    most_positions: int | None = None
    """What a sliding window keeps."""


class Decoder(Protocol):
    """The first `prefix` tokens of a sequence all see each other; 0 for a causal model."""

    vocabulary_size: int
    context_limit: int | None
    eos_ids: Collection[int]
    has_prefix: bool

    def full(self, ids: list[int], prefix: int) -> Tensor:
        """Logits [tokens, vocabulary], with no cache."""

    def step(
        self, ids: list[int], cache: Any, prefix: int, *, at_position_zero: bool = False
    ) -> tuple[Tensor, Any]:
        """Logits for the new `ids`, and the longer cache. The first step's cache is None."""

    def layers(self, cache: Any) -> list[CacheLayer]: ...

    def tolerance(self, logit_scale: float) -> float: ...

    def encode(self, prompt: str | None) -> list[int]:
        """The prompt's ids; for None, those of a prompt that suits the model."""

    def tokens(self, ids: list[int]) -> list[str]: ...


Runner = Callable[[Sequence[Callable[[], Any]]], list[Any]]
"""Gives the results of works that do not depend on each other, however it interleaves them."""


def in_turn(works: Sequence[Callable[[], Any]]) -> list[Any]:
    return [work() for work in works]


def largest_difference(left: Tensor, right: Tensor) -> float:
    """NaN and infinity count as the largest float32, which fails every limit and is valid JSON."""
    worst = torch.finfo(torch.float32).max
    return (left.float() - right.float()).abs().nan_to_num(worst, worst).max().item()


def largest_magnitude(logits: Tensor) -> float:
    return logits.float().abs().nan_to_num(0, 0).max().item()
