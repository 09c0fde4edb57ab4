"""How far a fast result is from the plain forward pass, and how far it may be."""

import math

import torch

from tensorkiln.core.checks import Check

# Rounding to bfloat16 moves a token by at most 0.39%. A pass in bfloat16 is itself up to 5% from
# one in float32, so two honest ones can be twice that apart.
_STORE_LIMITS = {torch.float32: 0.001, torch.float16: 0.001, torch.bfloat16: 0.005}
_COMPUTE_LIMITS = {torch.float32: 0.001, torch.float16: 0.03, torch.bfloat16: 0.15}


def limit_for(compute: torch.dtype, store: torch.dtype) -> float:
    return max(_COMPUTE_LIMITS[compute], _STORE_LIMITS[store])


def token_error(result: torch.Tensor, reference: torch.Tensor) -> float:
    """The largest relative error of any token. Infinite for a wrong shape or a NaN."""
    if result.shape != reference.shape:
        return math.inf
    if not result.numel():
        return 0.0
    result, reference = result.cpu().float(), reference.cpu().float()
    errors = (result - reference).norm(dim=-1) / reference.norm(dim=-1).clamp(min=1e-12)
    return float(errors.nan_to_num(nan=math.inf, posinf=math.inf).max())


def agreement(id: str, result: torch.Tensor, reference: torch.Tensor, limit: float) -> Check:
    error = token_error(result, reference)
    passed = error <= limit
    detail = f"{id!r} against the plain forward pass"
    return Check("agrees_with_plain_pass", passed, detail, error, limit, [] if passed else [id])
