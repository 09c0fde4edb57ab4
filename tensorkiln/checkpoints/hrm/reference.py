"""The trainer's forward pass, over the trainer's names and settings: the gate's reference.

It repeats on purpose what the adapter derives (the layer count, the embedding scale), so that
a mistake there cannot cancel out here.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import linear, silu

from tensorkiln.checkpoints.hrm.settings import RunSettings


def forward(
    run: RunSettings, weight: Callable[[str], Tensor], ids: Tensor, prefixes: list[int]
) -> Tensor:
    """Logits [batch, tokens, vocabulary] for `ids` [batch, tokens]."""
    head_width = run.hidden_size // run.num_heads
    positions = torch.arange(ids.shape[1])

    visible = positions[None, :] <= positions[:, None]
    if run.attn_type == "prefixlm":
        visible = visible | (positions < torch.tensor(prefixes)[:, None, None, None])

    assert run.rope_theta is not None
    angles = positions[:, None] * run.rope_theta ** (-torch.arange(0, head_width, 2) / head_width)
    cos, sin = angles.cos(), angles.sin()

    def rotate(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

    def norm(x: Tensor) -> Tensor:
        return x / (x.square().mean(dim=-1, keepdim=True) + run.norm_eps).sqrt()

    def attention(x: Tensor, layer: str) -> Tensor:
        gate, *blocks = linear(x, weight(f"{layer}.attn.gqkv_proj.weight")).chunk(4, dim=-1)
        q, k, v = (block.unflatten(-1, (-1, head_width)).transpose(1, 2) for block in blocks)
        scores = rotate(q) @ rotate(k).transpose(2, 3) / math.sqrt(head_width)
        attended = scores.masked_fill(~visible, -math.inf).softmax(dim=-1) @ v
        gated = gate.sigmoid() * attended.transpose(1, 2).flatten(2)
        return linear(gated, weight(f"{layer}.attn.o_proj.weight"))

    def mlp(x: Tensor, layer: str) -> Tensor:
        gate, up = linear(x, weight(f"{layer}.mlp.gate_up_proj.weight")).chunk(2, dim=-1)
        return linear(silu(gate) * up, weight(f"{layer}.mlp.down_proj.weight"))

    def stack(x: Tensor, level: str) -> Tensor:
        for number in range(run.n_layers // (2 if run.half_layers else 1)):
            layer = f"model.{level}_level.core.layers.{number}"
            x = x + attention(norm(x), layer)
            x = x + mlp(norm(x), layer)
        return norm(x)

    embedding_std = {
        "fixed_normal": run.init_std or 0.02,
        "lecun_normal": run.hidden_size**-0.5,
        "megatron": run.init_std or run.hidden_size**-0.5,
    }[run.init_type]
    high = weight("embed_tokens.embedding_weight")[ids] / embedding_std
    low = weight("model.zL_init")
    for _ in range(run.H_cycles):
        for _ in range(run.L_cycles):
            low = stack(low + high, "L")
        high = stack(high + low, "H")
    return linear(high, weight("lm_head.weight"))
