"""Attention over a prefix tree, at a cost that grows with its size and not with the square.

A block of neighbouring tokens sees only itself and its ancestors, so it gets only their keys.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from tensorkiln.compute.devices import to_device
from tensorkiln.text.batching import Numbers, tree_blocks

_NAME = "tensorkiln_tree"
_BLOCK_TOKENS = {"cpu": 64, "cuda": 1024}
_fused = AttentionInterface()["sdpa"]


def allow_trees(model: PreTrainedModel) -> None:
    """The model's other batches get torch's fused attention, as before."""
    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])
    model.set_attn_implementation(_NAME)


def tree_inputs(
    depths: Numbers, ends: Numbers, offset: int, device: torch.device
) -> dict[str, Any]:
    """The model's arguments for a tree that continues `offset` cached tokens."""
    blocks = [
        (
            to_device(np.concatenate([np.arange(offset), seen + offset]), device),
            to_device(np.pad(sees, ((0, 0), (offset, 0)), constant_values=True), device),
        )
        for seen, sees in tree_blocks(ends, _BLOCK_TOKENS[device.type])
    ]
    return {
        "tree": blocks,
        "position_ids": to_device(depths + offset, device)[None],
        # Given a mask of four dimensions, the model does not build its own square one.
        "attention_mask": torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device),
    }


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    tree: list[tuple[Tensor, Tensor]] | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if tree is None:
        return _fused(module, query, key, value, attention_mask, **options)[0], None
    outputs = []
    queries = query.split([len(sees) for _, sees in tree], dim=2)
    for block, (seen, sees) in zip(queries, tree, strict=True):
        keys, values = key.index_select(2, seen), value.index_select(2, seen)
        outputs.append(_fused(module, block, keys, values, sees[None, None], **options)[0])
    return torch.cat(outputs, dim=1), None
