"""Before the first shard, a way of batching has to match the plain forward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby, pairwise

from torch import Tensor

from tensorkiln.compute.agreement import token_error
from tensorkiln.core.errors import KilnError
from tensorkiln.core.progress import log
from tensorkiln.core.wording import first_line
from tensorkiln.text.forward.batching import shared_prefix
from tensorkiln.text.reference import ReferenceModel

# From fastest to safest.
PATHS = ("packed", "padded", "plain")
_CONTROL_TOKENS = 12
_BRANCH_TOKENS = 4
# A CPU's packs are smaller, and there the filling would take seconds.
_LARGEST_UNFILLED_PACK = 2048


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
    reference: ReferenceModel,
) -> Verdict:
    """The first path, from `fastest` down, that matches on these sequences."""
    sequences = sorted(sequences, key=lambda ids: len(_without_pads(ids)))
    if fastest == "plain" or not sequences or len(_without_pads(sequences[-1])) < 2:
        return Verdict("plain", reference.limit)
    sequences = [*sequences, branch(sequences)]
    expected = list(map(reference.expected, sequences))
    if not all(one.is_finite() for one in expected):
        return Verdict("plain", reference.limit)  # the shard's own check names the ids

    control = control_error(sequences[-2], reference.exact)
    if control <= (limit := max(one.widest_limit() for one in expected)):
        log.warning(
            "A wrong context moves these states by only %.2g, within the limit of %.2g, so "
            "batching cannot be checked. Encoding one prompt at a time; --compute-dtype "
            "float32 has a tighter limit.",
            control,
            limit,
        )
        return Verdict("plain", limit, control_error=control)

    for path, slower in pairwise(PATHS[PATHS.index(fastest) :]):
        try:
            results = zip(expected, fast(path, sequences), strict=True)
        except KilnError:
            raise
        except (RuntimeError, ValueError, IndexError) as raised:  # the model's, or the device's
            fault = f"does not run on this model ({first_line(raised)})"
        except Exception as raised:
            raise KilnError(
                f"The {path} path should suit this model, but it raised "
                f"{type(raised).__name__}: {first_line(raised)}. That is a fault in "
                f"tensorkiln. Until it is fixed, use --fast-path {slower}."
            ) from raised
        else:
            deviations = (one.deviation(states) for one, states in results)
            worst = max(deviations, key=lambda one: one.ratio)
            if worst.ratio <= 1:
                return Verdict(path, worst.limit, worst.error, control)
            fault = "differs from the plain forward pass by {:.2g} (limit {:.2g})".format(*worst)
        log.warning("The %s path %s. Falling back to %s.", path, fault, slower)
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


def filler(sequences: list[list[int]], budget: int) -> list[list[int]]:
    """Made-up sequences that come first in a pack, and push these far into a large one.

    A layer that goes by a row's place, and not by its position, may go wrong only that far in.
    """
    if budget <= _LARGEST_UNFILLED_PACK:
        return []
    common, longest = shared_prefix(sequences), max(sequences, key=len)
    count = (budget - sum(map(len, sequences))) // len(longest)
    openings = ([*common, 0, number % 64, number // 64 % 64] for number in range(count))
    return [(one + longest[len(one) :])[: len(longest)] for one in openings]


def _without_pads(ids: list[int]) -> list[int]:
    """Masked pads go, and a run of unmasked ones becomes one."""
    return [token for token, _ in groupby(ids) if token >= 0]
