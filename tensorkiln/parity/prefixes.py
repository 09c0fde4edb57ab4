"""Cached against full logits at every prefix, and the two wrong controls."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tensorkiln.core.progress import progress
from tensorkiln.parity.decoder import (
    CacheLayer,
    Decoder,
    Runner,
    in_turn,
    largest_difference,
    largest_magnitude,
)

CHUNK_SIZES = (1, 2, 5)


@dataclass(frozen=True)
class Comparison:
    prefix_checks: int
    maximum_logit_error: float
    error_by_chunk_size: dict[str, float]
    tolerance: float
    wrong_position_error: float | None
    """None, like the next, where the fault changes nothing in this model."""
    wrong_layer_cache_error: float | None


def chunks(length: int, prefix: int, size: int) -> list[tuple[int, int]]:
    """The steps that decode a sequence. A prefix attends both ways, so it comes in one piece."""
    return list(pairwise([0, *range(prefix or size, length, size), length]))


def compare(decoder: Decoder, length: int, seed: int, run: Runner = in_turn) -> Comparison:
    generator = torch.Generator().manual_seed(seed)
    sequences = []
    for tokens, prefix_share in ((length, 0.25), (length // 2 + 1, 0.5), (min(length, 4), 0)):
        ids = torch.randint(decoder.vocabulary_size, (tokens,), generator=generator).tolist()
        sequences.append((ids, int(tokens * prefix_share) if decoder.has_prefix else 0))

    with progress("Comparing logits", len(sequences), "sequences") as advance:

        def both_ways(ids: list[int], prefix: int) -> list[Tensor]:
            cached = (partial(_cached, decoder, ids, prefix, size) for size in CHUNK_SIZES)
            logits = run([partial(_uncached, decoder, ids, prefix, run), *cached])
            advance(1)
            return logits

        first = partial(_cached, decoder, *sequences[0])
        faults = partial(first, at_position_zero=True), partial(first, from_first_layer=True)
        works: list[partial[Any]] = [
            *faults,
            *(partial(both_ways, *sequence) for sequence in sequences),
        ]
        wrong_position, wrong_layer, *compared = run(works)
    expected, right = [full for full, *_ in compared], compared[0][1]
    errors = {
        size: max(largest_difference(cached[number], full) for full, *cached in compared)
        for number, size in enumerate(CHUNK_SIZES)
    }
    checks = sum(len(chunks(len(ids), at, size)) for ids, at in sequences for size in CHUNK_SIZES)

    def control(wrong: Tensor) -> float | None:
        return None if torch.equal(wrong, right) else largest_difference(wrong, expected[0])

    return Comparison(
        prefix_checks=checks,
        maximum_logit_error=max(errors.values()),
        error_by_chunk_size={str(size): error for size, error in errors.items()},
        tolerance=decoder.tolerance(max(map(largest_magnitude, expected))),
        wrong_position_error=control(wrong_position),
        wrong_layer_cache_error=control(wrong_layer),
    )


def _uncached(decoder: Decoder, ids: list[int], prefix: int, run: Runner) -> Tensor:
    """Each token's logits, from a full pass that ends at that token."""

    def last(start: int, end: int) -> Tensor:
        return decoder.full(ids[:end], prefix)[start:].clone()

    return torch.cat(run([partial(last, *step) for step in chunks(len(ids), prefix, 1)]))


def _cached(
    decoder: Decoder,
    ids: list[int],
    prefix: int,
    size: int = 1,
    *,
    at_position_zero: bool = False,
    from_first_layer: bool = False,
) -> Tensor:
    rows, cache = [], None
    for start, end in chunks(len(ids), prefix, size):
        logits, cache = decoder.step(
            ids[start:end], cache, prefix, at_position_zero=at_position_zero
        )
        rows.append(logits)
        if from_first_layer:
            _copy_first_layer(decoder.layers(cache))
    return torch.cat(rows)


def _copy_first_layer(layers: list[CacheLayer]) -> None:
    """In a hybrid model, each layer gets the cache of the first layer of its own kind."""
    first: dict[object, Tensor] = {}
    for layer in layers:
        for name, tensor in layer.tensors.items():
            tensor.copy_(first.setdefault((name, tensor.shape), tensor))
