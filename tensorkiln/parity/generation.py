"""Greedy and sampled generation, with the cache and without it."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from tensorkiln.core.checks import Check
from tensorkiln.core.wording import counted
from tensorkiln.parity.decoder import (
    Decoder,
    largest_difference,
    largest_magnitude,
)
from tensorkiln.parity.settings import ParitySettings


@dataclass(frozen=True)
class Generation:
    ids: list[int]
    """The prompt, then the new tokens."""
    tokens: list[str]
    stop: Literal["eos", "context"]
    cached_positions: int
    """The last token is never fed back, so this is one less than there are ids."""


def choose(logits: Tensor, temperature: float, top_k: int, generator: torch.Generator) -> int:
    if temperature == 0:
        return int(logits.argmax())
    best, ids = logits.nan_to_num().double().topk(top_k)
    # Subtracting the best logit first keeps a tiny temperature from overflowing.
    chances = ((best - best[0]) / temperature).softmax(dim=-1)
    return int(ids[torch.multinomial(chances, 1, generator=generator)])


def generate(
    decoder: Decoder, prompt: list[int], context: int, settings: ParitySettings
) -> tuple[Generation, list[Tensor]]:
    """With the cache. Also returns the logits from which each new token was chosen."""
    generator = torch.Generator().manual_seed(settings.seed)
    prefix = len(prompt) if decoder.has_prefix else 0
    ids, rows, cache, fed = list(prompt), [], None, 0
    while True:
        logits, cache = decoder.step(ids[fed:], cache, prefix)
        fed = len(ids)
        rows.append(logits[-1].clone())
        ids.append(choose(rows[-1], settings.temperature, settings.top_k, generator))
        if ids[-1] in decoder.eos_ids:
            return Generation(ids, decoder.tokens(ids), "eos", fed), rows
        if len(ids) > context:
            return Generation(ids, decoder.tokens(ids), "context", fed), rows


def generate_both_ways(
    name: str, decoder: Decoder, prompt: list[int], context: int, settings: ParitySettings
) -> tuple[Generation, Check]:
    cached, cached_rows = generate(decoder, prompt, context, settings)
    # Until the tokens part, one pass over them has the logits of every step without the cache.
    prefix = len(prompt) if decoder.has_prefix else 0
    full_rows = decoder.full(cached.ids[:-1], prefix)[len(prompt) - 1 :]
    generator = torch.Generator().manual_seed(settings.seed)
    chosen = (choose(row, settings.temperature, settings.top_k, generator) for row in full_rows)
    pairs = enumerate(chosen, start=len(prompt))
    parting = next((position for position, token in pairs if token != cached.ids[position]), None)

    steps = len(full_rows) if parting is None else parting - len(prompt) + 1
    expected = full_rows[:steps]
    error = largest_difference(torch.stack(cached_rows[:steps]), expected)
    limit = decoder.tolerance(largest_magnitude(expected))
    if parting is None:
        detail = f"{counted(steps, 'tokens')}, the same without the cache; stopped on {cached.stop}"
        return cached, Check(name, error <= limit, detail, error, limit)
    only_rounding = error <= limit
    detail = f"cached and uncached tokens part at position {parting}"
    if only_rounding:
        detail += ", where rounding tipped a near tie"
    return cached, Check(name, False, detail, error, limit, blocking=not only_rounding)
