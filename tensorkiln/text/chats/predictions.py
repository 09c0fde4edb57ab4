"""Holding stored log-probabilities against those of the whole language model."""

import inspect

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tensorkiln.core.checks import Check

_ROWS = 32
# The head works row by row, and the states have their own check at full length.
_MOST_TOKENS = 1024
_LIMIT = 0.005
# In half precision the limit follows the plain pass's own error, on this many tokens of a row.
_NOISE_FACTOR, _NOISE_TOKENS = 4.0, 64


@torch.inference_mode()
def check_predictions(
    id: str, tensors: dict[str, Tensor], exact: PreTrainedModel, rounded: PreTrainedModel
) -> Check:
    """On a few tokens, whose full logits take little room. The models may be one."""
    ids, options = tensors["token_ids"][:_MOST_TOKENS], {"logits_to_keep": _ROWS}
    if "logits_to_keep" not in inspect.signature(exact.forward).parameters:
        ids, options = ids[:_ROWS], {}
    rows = slice(max(0, len(ids) - _ROWS), len(ids))

    def logprobs(model: PreTrainedModel) -> Tensor:
        logits: Tensor = model(ids[None].to(model.device), use_cache=False, **options).logits
        return logits[0].float().log_softmax(-1).cpu()

    expected, limit = logprobs(exact), _LIMIT
    if rounded is not exact:
        likeliest = expected.topk(min(_NOISE_TOKENS, expected.shape[-1])).indices
        noise = (logprobs(rounded) - expected).gather(-1, likeliest).abs().max()
        limit += _NOISE_FACTOR * float(noise)
    values, tokens = tensors["top_logprobs"][rows], tensors["top_token_ids"][rows]
    # Near ties may fall either way, so the ids are judged by the values that they have.
    wanted = torch.stack([expected.gather(-1, tokens), expected.topk(values.shape[-1]).values])
    error = float((wanted - values).abs().max().nan_to_num(torch.inf))
    detail = f"the log-probabilities of {id!r} against the plain forward pass"
    passed = error <= limit
    return Check("agrees_with_plain_pass", passed, detail, error, limit, [] if passed else [id])
