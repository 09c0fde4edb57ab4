"""How far a fast result is from the plain forward pass, and how far it may be."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tensorkiln.core.checks import Check

# Rounding to bfloat16 moves a token by at most 0.39%.
_STORE_LIMITS = {torch.float32: 0.001, torch.float16: 0.001, torch.bfloat16: 0.005}
# Honest passes of SmolLM2 and flan-t5 stay within 1.7 times each other's noise.
_NOISE_FACTOR = 2.0
# Some noise strikes any token now and then, as when a router picks another expert.
_WORST_NOISE_FACTOR = 1.25
_DRAWS = 8


class Deviation(NamedTuple):
    error: float
    limit: float

    @property
    def ratio(self) -> float:
        return self.error / self.limit


class Expected:
    """The plain pass in float32, and how far from it an honest result can be.

    `rounded` is for a model in half precision. It gives the plain pass in that type, with its input
    `dithered` by the number of the draw. How far that moves each token is the token's noise.
    """

    def __init__(
        self, exact: Tensor, limit: float, rounded: Callable[[int], Tensor] | None = None
    ) -> None:
        self.exact, self._limit, self._rounded = exact, limit, rounded
        self._noise = [_token_errors(rounded(0), exact)] if rounded and exact.numel() else []

    def is_finite(self) -> bool:
        return all(one.isfinite().all() for one in (self.exact, *self._noise))

    def widest_limit(self) -> float:
        return float(self._limits()[0].max())

    def deviation(self, result: Tensor) -> Deviation:
        """Of the token that is furthest past its limit, or of their mean if that is further."""
        if result.shape != self.exact.shape or not result.numel():
            return Deviation(token_error(result, self.exact), self.widest_limit())
        errors = _token_errors(result, self.exact)
        while True:
            limits, mean_limit = self._limits()
            worst = (errors / limits).argmax()
            found = max(
                Deviation(float(errors[worst]), float(limits.expand_as(errors)[worst])),
                Deviation(float(errors.mean()), mean_limit),
                key=lambda one: one.ratio,
            )
            if found.ratio <= 1 or not self._rounded or len(self._noise) == _DRAWS:
                return found
            # One draw may have been a lucky one, and a false alarm would stop a long run.
            self._noise.append(_token_errors(self._rounded(len(self._noise)), self.exact))

    def _limits(self) -> tuple[Tensor, float]:
        if not self._noise:
            return torch.tensor([self._limit], dtype=torch.float64), self._limit
        draws = torch.stack(self._noise).nan_to_num(posinf=0.0)  # an overflow excuses nothing
        mean = _NOISE_FACTOR * float(draws.mean(1).max())
        least = max(mean, _WORST_NOISE_FACTOR * float(draws.max()))
        tokens = (_NOISE_FACTOR * draws.amax(0)).clamp(min=least)
        return (tokens**2 + self._limit**2).sqrt(), math.hypot(mean, self._limit)


def limit_for(store: torch.dtype) -> float:
    """For a pass in float32, once it is stored in this type."""
    return _STORE_LIMITS[store]


def dithered(inputs: Tensor, draw: int, dtype: torch.dtype) -> Tensor:
    """Moved by less than rounding to `dtype` moves them, so that all later roundings fall anew."""
    if not draw:
        return inputs
    noise = torch.randn(inputs.shape, generator=torch.Generator().manual_seed(draw))
    return (inputs * (1 + noise.to(inputs.device) * torch.finfo(dtype).eps / 8)).to(inputs.dtype)


def token_error(result: Tensor, reference: Tensor) -> float:
    """The largest relative error of any token. Infinite for a wrong shape or a NaN."""
    if result.shape != reference.shape:
        return math.inf
    return float(_token_errors(result, reference).max()) if result.numel() else 0.0


def agreement(id: str, result: Tensor, expected: Expected) -> Check:
    error, limit = expected.deviation(result)
    passed = error <= limit
    detail = f"{id!r} against the plain forward pass"
    return Check("agrees_with_plain_pass", passed, detail, error, limit, [] if passed else [id])


def _token_errors(result: Tensor, reference: Tensor) -> Tensor:
    result, reference = result.cpu().float(), reference.cpu().float()
    errors: Tensor = (result - reference).norm(dim=-1) / reference.norm(dim=-1).clamp(min=1e-12)
    return errors.nan_to_num(nan=math.inf, posinf=math.inf).flatten()
