"""Attention over a pack, in the form in which transformers calls flash attention."""

from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from tensorkiln.compute.devices import has_flash_attention
from tensorkiln.text.forward.context import CURRENT, Context

# torch 2.11 takes grouped heads without being told, and has no such argument.
_GROUPED_HEADS: dict[str, Any] = (
    {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}
)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_bias: Tensor | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """`[1, heads, new rows, width]` -> `[1, new rows, heads, width]`"""
    context = CURRENT.get()
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if causal and module in context.directions:  # a prefix keeps one set of keys for each
        raise NotImplementedError("a layer of it attends more than once")
    context.directions[module] = causal
    unknown = attention_mask is not None or options.get("s_aux") is not None
    if unknown or (position_bias is not None and causal):
        raise NotImplementedError("its attention has sinks, or a mask of its own")
    query, key = query[0], context.with_prefix(module, "key", key[0])
    value = context.with_prefix(module, "value", value[0])
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    window = sliding_window if sliding_window and sliding_window < context.longest else None

    usual = position_bias is None and not softcap and key.shape[-1] == value.shape[-1]
    if usual and has_flash_attention(query, query.shape[-1]):
        mixed = _by_sequences(context, query, key, value, scale, window, causal)
    elif causal:
        mixed = _by_blocks(context, query, key, value, scale, window, softcap)
    else:
        mixed = _by_runs(context, query, key, value, scale, window, softcap, position_bias)
    return mixed[None], None


def _by_sequences(
    context: Context,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    causal: bool,
) -> Tensor:
    """A sequence's new rows are its last, so only keys and values have to be gathered."""
    sequences, reach = context.sequences, window - 1 if window else -1
    mixed = varlen_attn(
        query.transpose(0, 1),
        key.transpose(0, 1)[sequences.rows],
        value.transpose(0, 1)[sequences.rows],
        sequences.new_starts,
        sequences.starts,
        context.longest,
        context.longest,
        scale=scale,
        window_size=(reach, 0 if causal else reach),
        **_GROUPED_HEADS,
    )
    assert isinstance(mixed, Tensor)
    return mixed


def _by_blocks(
    context: Context,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    if window not in context.masks:
        context.masks[window] = masks = []
        for _, seen, sees in context.blocks:
            if window:
                positions = context.positions[seen]
                sees = sees & (positions[-len(sees) :, None] - positions < window)
            masks.append(_additive(sees, query.dtype))
    mixed = value.new_empty(query.shape[1], len(query), value.shape[-1])
    for (rows, seen, _), mask in zip(context.blocks, context.masks[window], strict=True):
        keys, values = key.index_select(1, seen)[None], value.index_select(1, seen)[None]
        block = _attention(query[None, :, rows], keys, values, mask, scale, softcap)
        mixed[rows] = block[0].transpose(0, 1)
    return mixed


def _by_runs(
    context: Context,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    bias: Tensor | None,
) -> Tensor:
    """For a model that looks both ways. `bias` is that of the longest sequence."""
    if window:
        places = torch.arange(context.longest, device=query.device)
        near = _additive((places[:, None] - places).abs() < window, query.dtype)
        bias = near if bias is None else bias + near
    mixed, start = value.new_empty(query.shape[1], len(query), value.shape[-1]), 0
    for count, length in context.runs:
        rows = slice(start, start := start + count * length)
        queries, keys, values = (
            one[:, rows].unflatten(1, (count, length)).transpose(0, 1)
            for one in (query, key, value)
        )
        mask = None if bias is None else bias[..., :length, :length]
        run = _attention(queries, keys, values, mask, scale, softcap).transpose(1, 2)
        mixed[rows].view(run.shape).copy_(run)
    return mixed


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    softcap: float | None,
) -> Tensor:
    group = query.shape[1] // key.shape[1]
    if group > 1 and (softcap or not query.is_cpu):  # a GPU's masked kernel takes no groups
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    if not softcap:
        grouped = query.shape[1] > key.shape[1]
        return scaled_dot_product_attention(
            query, key, value, mask, scale=scale, enable_gqa=grouped
        )
    scores = (query @ key.mT * (scale / softcap)).tanh_().mul_(softcap)
    scores = scores if mask is None else scores.add_(mask)
    return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value


def _additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
