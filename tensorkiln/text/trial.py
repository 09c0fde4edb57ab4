"""Before the first shard, a way of batching has to match the plain forward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import groupby

from torch import Tensor

from tensorkiln.compute.agreement import token_error
from tensorkiln.core.progress import log
from tensorkiln.text.architectures import PATHS
from tensorkiln.text.batching import shared_prefix

_CONTROL_TOKENS = 12
_BRANCH_TOKENS = 4


@dataclass(frozen=True)
class Verdict:
    path: str
    limit: float
    error: float | None = None
    control_error: float | None = None


def choose_path(
    fastest: str,
    sequences: list[list[int]],
    fast: Callable[[str, list[list[int]]], list[Tensor]],
    plain: Callable[[list[int]], Tensor],
    limit: float,
) -> Verdict:
    """The first path, from `fastest` down, that matches on these sequences."""
    sequences = sorted(sequences, key=lambda ids: len(_without_pads(ids)))
    if fastest == "plain" or not sequences or len(_without_pads(sequences[-1])) < 2:
        return Verdict("plain", limit)
    sequences = [*sequences, branch(sequences)]
    reference = cache(lambda: [plain(ids) for ids in sequences])
    if not all(states.isfinite().all() for states in reference()):
        return Verdict("plain", limit)  # the shard's own check names the ids

    control = control_error(sequences[-2], plain)
    if control <= limit:
        log.warning(
            "A wrong context moves these states by only %.2g, within the limit of %.2g, so "
            "batching cannot be proven right. Encoding one prompt at a time; --compute-dtype "
            "float32 has a tighter limit.",
            control,
            limit,
        )
        return Verdict("plain", limit, control_error=control)

    for path in PATHS[PATHS.index(fastest) : -1]:
        try:
            error = max(map(token_error, fast(path, sequences), reference()))
            fault = f"differs from the plain forward pass by {error:.2g} (limit {limit:.2g})"
        except (
            RuntimeError,
            ValueError,
            TypeError,
            IndexError,
            AttributeError,
            KeyError,
        ) as raised:
            error, fault = float("inf"), f"does not run on this model ({raised})"
        if error <= limit:
            return Verdict(path, limit, error, control)
        log.warning(
            "The %s path %s. Falling back to %s.", path, fault, PATHS[PATHS.index(path) + 1]
        )
    return Verdict("plain", limit, control_error=control)


def control_error(ids: list[int], plain: Callable[[list[int]], Tensor]) -> float:
    """The mistake that a fast path would make: the right tokens, after the wrong context."""
    ending = _without_pads(ids)[-_CONTROL_TOKENS:]
    half = len(ending) // 2
    misled = [abs(token - 1) for token in ending[:half]] + ending[half:]
    kept = slice(half - len(ending), None)
    return token_error(plain(misled)[kept], plain(ending)[kept])


def branch(sequences: list[list[int]]) -> list[int]:
    """A short sequence that leaves the first midway, so that there is a fork and padding."""
    alone = len(sequences) == 1  # and so all of it is shared
    fork = len(sequences[0]) // 2 if alone else len(shared_prefix(sequences)) + _BRANCH_TOKENS
    trunk = sequences[0][:fork]
    return (trunk + _without_pads(sequences[-1])[::-1][:_BRANCH_TOKENS])[: len(sequences[-1])]


def _without_pads(ids: list[int]) -> list[int]:
    """Masked pads go, and a run of unmasked ones becomes one."""
    return [token for token, _ in groupby(ids) if token >= 0]
